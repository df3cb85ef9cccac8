"""The model card of an export, and the parts that a release's card shares with it."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from gsqflow.config.yaml_files import front_matter
from gsqflow.export.paths import EXPORT_FOLDERS, GGUF_FILE
from gsqflow.models.sources.model_files import MODEL_CARD, matching
from gsqflow.planning.graph.methods import method_of
from gsqflow.planning.resolve.spec import Spec
from gsqflow.report import facts
from gsqflow.report.recipe import local_sources, recipe_of
from gsqflow.store.worklist import Worklist

LICENCE_KEYS = ("license", "license_name", "license_link")
TRAINED = {
    "pretrained": "trained further and then ",
    "random": "trained from random weights and then ",
}
STOCK = """from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("""
OURS = """import gsqflow

model = gsqflow.load("""


def card_of(work: Worklist, export: str) -> str:
    """Return the card of one export format. It names no path and no local file."""
    recipe = recipe_of(work.plan.config, local_sources(work.plan.spec))
    sections = [
        *opening([work], hub_metadata(work)),
        "## Figures",
        table([("", "original", "quantized"), *facts.quality_rows(work, export)]),
        escaped(facts.measured_on(work, public=True) or "It hasn't been scored yet."),
        "## Loading",
        loading(work, export),
        "## Recipe",
        recipe_note([work]),
        fenced("yaml", recipe),
    ]
    return "\n\n".join(sections) + "\n\n"


def hub_metadata(work: Worklist, tags: Sequence[str] = ()) -> dict[str, Any]:
    spec = work.plan.spec
    header = _licence(spec) | {"pipeline_tag": "text-generation"}
    if languages := front_matter(spec.model.folder / MODEL_CARD).get("language"):
        header["language"] = languages
    header["tags"] = ["gsqflow", "quantized", *tags]
    train = spec.config.train
    if spec.model.revision and not (train and train.init == "random"):
        relation = "finetune" if train else "quantized"
        header |= {"base_model": spec.model_name, "base_model_relation": relation}
    return header


def opening(works: Sequence[Worklist], header: dict[str, Any]) -> list[str]:
    """Return the sections that say what the model is, given runs on one base model."""
    spec, name = works[0].plan.spec, escaped(works[0].plan.spec.model_name)
    commit = f" at commit {spec.model.revision}" if spec.model.revision else ""
    trained = TRAINED[spec.config.train.init] if spec.config.train else ""
    return [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {name}, quantized",
        f"This is {name}{commit}, {trained}{', or '.join(dict.fromkeys(map(_made, works)))}.",
        _terms(spec, _licence(spec)),
    ]


def _made(work: Worklist) -> str:
    credit = method_of(work.plan.config).credit
    if facts.is_a_copy(work):
        return "in a quantized file that gsqflow didn't improve, and left as it was"
    if work.plan.config.init_gguf:
        return f"in a quantized file that gsqflow refined with {credit}"
    if not work.plan.layers:
        return "written by gsqflow with its layers unquantized"
    return f"quantized by gsqflow with {credit}"


def recipe_note(works: Sequence[Worklist]) -> str:
    has_overrides = any(work.plan.config.layers for work in works)
    overrides = " Some layers had settings of their own." if has_overrides else ""
    return f"Settings that the recipe leaves out had gsqflow's defaults.{overrides}"


def table(rows: Sequence[facts.Row]) -> str:
    heading, *lines = ("| " + " | ".join(map(escaped, row)) + " |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


def fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"


def escaped(value: str) -> str:
    """Keep text from being read as Markdown or HTML. An underscore within a word is safe."""
    special = r"([\\`*\[\]<>|#&~]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9]))"
    return re.sub(special, r"\\\1", " ".join(value.split()))


def _licence(spec: Spec) -> dict[str, Any]:
    """Return what the base model's own card states."""
    values = front_matter(spec.model.folder / MODEL_CARD)
    return {key: values[key] for key in LICENCE_KEYS if key in values}


def _terms(spec: Spec, licence: dict[str, Any]) -> str:
    if stated := licence.get("license_name") or licence.get("license"):
        return f"It is under the base model's licence, {escaped(str(stated))}."
    if files := matching(spec.model.folder, ["LICENSE*"]):
        return f"It is under the base model's licence: see its {escaped(files[0].name)}."
    return "The base model's files state no licence. Find out its terms before you share this."


def loading(work: Worklist, export: str, subfolder: str = "") -> str:
    thinks = work.plan.spec.model.shape.latents
    if export == "gguf" and thinks:
        return "This model answers after latent thoughts, which llama.cpp can't give it."
    if export == "gguf":
        return fenced("sh", f"llama-cli --model {GGUF_FILE}\n")
    stock = work.finished[work.plan.jobs["export"]].metrics.get("stock_loader", {})
    misread = stock.get(EXPORT_FOLDERS["hf"], {}).get("problem")
    if thinks:
        note, code = "This model answers after latent thoughts, so load it with gsqflow.", OURS
    elif export == "dense":
        note, code = "These weights are dequantized, and so as large as the original's.", STOCK
    elif misread or not method_of(work.plan.config).stock_loaders_read_it:
        note, code = "Stock transformers doesn't read this export, so load it with gsqflow.", OURS
    else:
        note, code = "This needs the compressed-tensors package.", STOCK
    code += f'"PATH/{subfolder}")' if subfolder else '"PATH")'
    code += (
        "  # once it is downloaded\n" if subfolder else "  # this folder, or its name on the hub\n"
    )
    return f"{note}\n\n{fenced('python', code)}"
