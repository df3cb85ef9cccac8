"""The Modelfile, from which `ollama create` takes a release's GGUF file."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment

from gsqflow.gguf.header import Header
from gsqflow.json_values import read_json_object

MODELFILE = "Modelfile"
# Ollama's names for the sampling defaults that a file's header holds.
PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}
CHAT_TEMPLATE = "tokenizer.chat_template"
CONTENT = "\ue000"  # a private-use character, which no template alters
DATE = "\ue001"  # another, for today's date
UNTRANSLATED = "# The chat template couldn't be translated. Unless Ollama knows it, add a TEMPLATE."


def modelfile(files: Mapping[str, Header], projectors: Sequence[str], model: Path) -> str:
    """Return a Modelfile that takes the last of `files`, which go from small to large."""
    *smaller, largest = files
    header = files[largest]
    lines = [f"# In this folder: ollama create NAME -f {MODELFILE}"]
    lines += ["# For a smaller file, take its line in place of the next FROM."] if smaller else []
    lines += [*(f"# FROM ./{name}" for name in smaller), f"FROM ./{largest}"]
    lines += [f"FROM ./{name}" for name in projectors[:1]]
    if source := header.values.get(CHAT_TEMPLATE):
        template = go_template(source, _special_tokens(header, model))
        lines.append(f'TEMPLATE """{template}"""' if template else UNTRANSLATED)
    for key, parameter in PARAMETERS.items():
        if isinstance(value := header.values.get(f"general.sampling.{key}"), int | float):
            lines.append(f"PARAMETER {parameter} {value:g}")
    return "\n".join(lines) + "\n"


def go_template(source: str, tokens: Mapping[str, str]) -> str | None:
    """Translate a Jinja chat template, which Ollama doesn't run, by what it puts around messages.

    That covers a system prompt and turns of text, but no tools.
    """
    one, three = (_around(source, tokens, ["user", *n * ["assistant", "user"]]) for n in (0, 2))
    if not one or not three:
        return None
    opening, after_user, after_assistant, *_, ending = three
    if [opening, ending] != one or three[3:5] != [after_user, after_assistant]:
        return None
    system = _around(source, tokens, ["system", "user"])
    if not system or system[-1] != ending:  # it knows no such role, so the user's turn takes it
        system = [opening, "\n\n"]

    def text(piece: str) -> str:
        parts = piece.split(DATE)
        quoted = ("{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in parts)
        return "{{ currentDate }}".join(quoted) if piece else ""

    lines = [
        "{{ if .System }}" + text(system[0]) + "{{ .System }}" + text(system[1]),
        "{{- else }}" + text(opening) + "{{ end }}",
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        "{{- if $last }}" + text(ending) + "{{ else }}" + text(after_user) + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        "{{- if not $last }}" + text(after_assistant) + "{{ end }}",
        "{{- end }}{{ end }}",
    ]
    return "\n".join(lines)


def _around(source: str, tokens: Mapping[str, str], roles: list[str]) -> list[str] | None:
    """Return what the template writes before, between and after messages of these roles."""
    # As transformers sets it up.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.globals["strftime_now"] = lambda _format: DATE
    messages = [{"role": role, "content": CONTENT} for role in roles]
    try:
        template = jinja.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))
        written = template.render(messages=messages, add_generation_prompt=True, **tokens)
    except Exception:  # a template is a program, and refuses a conversation by failing
        return None
    pieces = written.split(CONTENT)
    return pieces if len(pieces) == len(roles) + 1 else None


def _special_tokens(header: Header, model: Path) -> dict[str, str]:
    """Return the special tokens by role, without a start token that Ollama adds itself."""
    tokens = {}
    for path in (model / "special_tokens_map.json", model / "tokenizer_config.json"):
        for name, value in (read_json_object(path) if path.is_file() else {}).items():
            token = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(token, str):
                tokens[name] = token
    return tokens | ({"bos_token": ""} if header.values.get("tokenizer.ggml.add_bos_token") else {})
