"""What Ollama needs to run a release: a Modelfile, and `template` and `params` for the hub.

An older Ollama knows only Go templates. A newer one runs the file's own Jinja template, unless it
has a Go template that offers as much by way of tools and thinking.
"""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from gsqflow.export.declarations import GGUF
from gsqflow.gguf.header import Header, decoded
from gsqflow.json_values import read_json_object
from gsqflow.models.sources.model_files import CONFIG, GENERATION_CONFIG
from gsqflow.report import weights
from gsqflow.report.go_template import around, go_template
from gsqflow.report.release_files import Offer, model_stem

MODELFILE, TOKENS = "Modelfile", "tokenizer.ggml.tokens"
# 0.30 brought Jinja, split files and llama.cpp's own loader, and this took Jinja to /api/generate.
NEWER = "0.30.11"
OLDER_ARCHITECTURES = ("llama", "qwen3")  # which ran in 0.24
REFUSED_TYPES, NEWER_TYPES = {"Q2_0", "TQ1_0", "TQ2_0"}, {"Q1_0"}  # as of 0.33
LONGEST_NAME = 80  # of a model or a tag
# Ollama's names for the sampling defaults that a file's header holds.
PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}
# Either word within a mark, a variable or a field. In a sentence of a system prompt it is neither.
THINKING = re.compile(
    r"""([<\[|/_.'"]|\b(if|set|not) )(think|reasoning)|(think(ing)?|reasoning)[_>|\]]""",
    re.IGNORECASE,
)
RAW_TEXT = "{{ .Prompt }}"
# This fails with its message. Without it, an older Ollama would send the model bare text.
TOO_OLD = '{{ template "This model needs Ollama ' + NEWER + ' or later" . }}'


@dataclass(frozen=True)
class Setup:
    offers: list[Offer]  # the files that Ollama loads, from the smallest to the largest
    projector: str | None
    template: str | None  # in Go
    parameters: dict[str, Any]
    needs_newer: bool
    runs_from_hub: bool

    def files(self) -> dict[str, str]:
        """Return them by their names in a release."""
        files = {MODELFILE: self._modelfile(), "params": json.dumps(self.parameters) + "\n"}
        return files | ({"template": self.template} if self.template else {})

    def commands(self) -> list[str]:
        name = model_stem(self.offers[0].work).lower()[:LONGEST_NAME]
        commands = [f"ollama create {name} -f {MODELFILE} && ollama run {name}"]
        # The hub serves Ollama no split file.
        tags = [o.path for o in self.offers if not o.parts and len(o.path) <= LONGEST_NAME]
        if tags and self.runs_from_hub:
            address = f"hf.co/{self.offers[0].repo}:{tags[-1]}"
            commands.append(f"ollama run {address}  # or straight from the hub")
        return commands

    def _modelfile(self) -> str:
        *smaller, largest = self.offers
        lines = [f"# In this folder: ollama create NAME -f {MODELFILE}"]
        if self.needs_newer:
            lines.append(f"REQUIRES {NEWER}")
        for offer in smaller:
            lines += ["# For a smaller file, take in place of the FROM below:"]
            lines += [f"# FROM ./{name}" for name in offer.parts or [offer.path]]
        if largest.parts:
            lines += [
                "# An older Ollama loads no parts. Join them, and take the whole file instead:",
                f"# llama-gguf-split --merge {largest.entry_point} {largest.stem}.gguf",
            ]
        lines += [f"FROM ./{name}" for name in largest.parts or [largest.path]]
        if self.projector:
            lines.append(f"FROM ./{self.projector}")
        if self.template in (None, TOO_OLD):
            lines.append("# Ollama runs the file's own chat template, with any thinking and tools.")
        if self.template:
            lines.append(f'TEMPLATE """{self.template}"""')
        sampling = dict(self.parameters)
        lines += [f'PARAMETER stop "{stop}"' for stop in sampling.pop("stop")]
        lines += [f"PARAMETER {name} {value}" for name, value in sampling.items()]
        return "\n".join(lines) + "\n"


def setup_of(offers: list[Offer], projector: str | None) -> Setup | None:
    """Return None if Ollama can run none of a release's files."""
    ggufs = [offer for offer in offers if offer.export is GGUF and offer.runs_in_engine]
    if not (loaded := [offer for offer in ggufs if not _types(offer) & REFUSED_TYPES]):
        return None
    header = weights.exported_header(loaded[-1].work)
    source = header.values.get("tokenizer.chat_template", "")
    tokens = _tokens(header.entries[TOKENS])
    architecture, marks = header.values["general.architecture"], marks_of(header)
    thinks = bool(THINKING.search(source))
    # Ollama tells by these words whether a Jinja template offers more than a translation.
    has_tools = "tools" in source or "tool_call" in source
    has_think_tags = "<think>" in source and "</think>" in source
    added = marks["bos_token"] if header.values.get("tokenizer.ggml.add_bos_token") else ""
    translated = RAW_TEXT if not source else None if thinks else go_template(source, marks, added)
    template = translated or (TOO_OLD if has_tools or has_think_tags else None)
    ends = _end_tokens(header, tokens, loaded[-1].work.plan.spec.model.folder)
    return Setup(
        offers=loaded,
        projector=projector,
        template=template,
        parameters={"stop": _stops([*ends, *_turn_end(source, marks)])} | _sampling(header),
        needs_newer=bool(
            not translated
            or has_tools
            or projector
            or architecture not in OLDER_ARCHITECTURES
            or any(offer.parts or _types(offer) & NEWER_TYPES for offer in loaded)
        ),
        # The hub guesses a missing template, and names no parser for other marks of thinking.
        runs_from_hub=bool(template)
        and (has_think_tags or architecture == "gpt-oss" or not thinks),
    )


def _types(offer: Offer) -> set[str]:
    return set(map(weights.type_name, weights.exported_header(offer.work).tensors.values()))


@lru_cache(maxsize=1)
def _tokens(entry: bytes) -> dict[int, str]:
    return dict(enumerate(decoded(entry)))


def marks_of(header: Header) -> dict[str, str]:
    """Return the tokens that a template is given."""
    tokens = _tokens(header.entries[TOKENS])
    return {
        f"{role}_token": tokens.get(header.values.get(f"tokenizer.ggml.{role}_token_id", -1), "")
        for role in ("bos", "eos")
    }


def _end_tokens(header: Header, tokens: dict[int, str], model: Path) -> list[str]:
    """Return the file's and the model's. Ollama's own engine stops at `eos` alone."""
    numbers = [header.values.get(f"tokenizer.ggml.{r}_token_id") for r in ("eos", "eot", "eom")]
    settings = model / (GENERATION_CONFIG if (model / GENERATION_CONFIG).is_file() else CONFIG)
    stated = read_json_object(settings).get("eos_token_id")
    numbers += stated if isinstance(stated, list) else [stated]
    return [tokens[number] for number in numbers if number in tokens]


def _turn_end(source: str, marks: dict[str, str]) -> list[str]:
    """Return the mark behind a last answer, which a fine-tune may not list as an end token."""
    pieces = around(source, marks, ["user", "assistant"]) or [""]
    return re.findall(r"^\s*(<[^<>]+>|\[[^][]+\])", pieces[-1])


def _stops(ends: list[str]) -> list[str]:
    """A Modelfile has no escapes, so a quote or a line break would end the parameter."""
    return [end for end in dict.fromkeys(ends) if end and end.isprintable() and '"' not in end]


def _sampling(header: Header) -> dict[str, float]:
    values = {name: header.values.get(f"general.sampling.{k}") for k, name in PARAMETERS.items()}
    return {name: round(value, 6) for name, value in values.items() if value is not None}
