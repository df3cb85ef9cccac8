"""A Jinja chat template in the syntax of Go, which is all that an older Ollama runs."""

import json
import re
from collections.abc import Mapping

from jinja2.sandbox import ImmutableSandboxedEnvironment

CONTENT = "\ue000"  # a private-use character, which no template alters
DATE = "\ue001"  # another, for today's date


def go_template(source: str, tokens: Mapping[str, str], added_start: str = "") -> str | None:
    """Translate a template by what it puts around messages, if it treats all turns alike.

    That covers a system prompt and turns of text, but neither thinking nor tools.
    `added_start` is a token that Ollama puts before every prompt by itself.
    """
    one, three = (around(source, tokens, ["user", *n * ["assistant", "user"]]) for n in (0, 2))
    if not one or not three:
        return None
    opening, after_user, after_assistant, *_, ending = three
    if [opening, ending] != one or three[3:5] != [after_user, after_assistant]:
        return None
    system = around(source, tokens, ["system", "user", "assistant", "user"])
    if not system:  # it knows no such role, so the user's turn takes it
        system = [opening, "\n\n"]
    elif system[2:] != [after_user, after_assistant, ending]:
        return None
    opening, system[0] = (text.removeprefix(added_start) for text in (opening, system[0]))
    lines = [
        "{{ if .System }}" + _text(system[0]) + "{{ .System }}" + _text(system[1]),
        "{{- else }}" + _text(opening) + "{{ end }}",
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        "{{- if $last }}" + _text(ending) + "{{ else }}" + _text(after_user) + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        "{{- if not $last }}" + _text(after_assistant) + "{{ end }}",
        "{{- end }}{{ end }}",
    ]
    return "\n".join(lines)


def around(source: str, tokens: Mapping[str, str], roles: list[str]) -> list[str] | None:
    """Return what the template writes before, between and after messages of these roles."""
    # As transformers sets it up.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.globals["strftime_now"] = lambda _format: DATE
    messages = [{"role": role, "content": CONTENT} for role in roles]
    try:
        template = jinja.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))
        asks = roles[-1] == "user"
        written = template.render(messages=messages, add_generation_prompt=asks, **tokens)
    except Exception:  # a template is a program, and refuses a conversation by failing
        return None
    pieces = written.split(CONTENT)
    return pieces if len(pieces) == len(roles) + 1 else None


def _text(piece: str) -> str:
    quoted = ("{{ " + _quoted(part) + " }}" for part in piece.split(DATE))
    return "{{ currentDate }}".join(quoted) if piece else ""


def _quoted(text: str) -> str:
    """Escape all that isn't printable, which Ollama drops from a Modelfile."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
