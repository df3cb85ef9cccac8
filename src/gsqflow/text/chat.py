"""Conversations as the model meets them: through its chat template, with reasoning and tools."""

import json
import re
from contextlib import suppress
from datetime import date
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.json_values import parse_json

Message = dict[str, Any]

TODAY = date(2025, 1, 1)  # for templates that state it, or the tokens would change every day
SHAREGPT_FIELDS = {"from": "role", "value": "content"}
SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"
    ),
    "observation": "tool",
}
# Each template looks for reasoning under one of these names, and data sets use them all.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_INLINE_REASONING = re.compile(
    r"\s*(?:<think>|<\|begin_of_thought\|>)(.*?)(?:</think>|<\|end_of_thought\|>)\s*", re.DOTALL
)
_PLACE = re.compile(
    r"(?:(?:<think>(?P<inside>\s*))?</think>(?P<after>\s*))?(?P<slot>\ue000\d+\ue001)"
)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SOLUTION_MARKS = re.compile(r"^<\|begin_of_solution\|>\s*|\s*<\|end_of_solution\|>\s*$")


def render_chat(tokenizer: Any, turns: list[Any], record: dict[str, Any]) -> str:
    if not tokenizer.chat_template:
        raise GsqflowError(
            "this is a conversation, but the model has no chat template. Use plain text for it."
        )
    messages = [parsed_message(turn) for turn in turns]
    if not messages:
        return ""
    system = record.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _functions(record.get("tools") or record.get("functions"), "tools") or None
    parsed = list(map(_with_arguments_parsed, messages))
    try:
        return _render(tokenizer, parsed, tools)
    except GsqflowError:
        if parsed == messages:
            raise
    # Most templates want a call's arguments as an object, and DeepSeek's want them as text.
    return _render(tokenizer, messages, tools)


def _render(tokenizer: Any, messages: list[Message], tools: list[Any] | None) -> str:
    # Most templates drop the reasoning of earlier turns, and some drop all. Yet the model
    # computes on those tokens as it writes them, so they are put back where a marker lands.
    marked = [
        message | dict.fromkeys(REASONING_FIELDS, _slot(number))
        if "reasoning" in message
        else message
        for number, message in enumerate(messages)
    ]
    probe = apply_template(tokenizer, marked, tools)
    if marked == messages:
        return probe
    dropped = {
        _slot(number): message["reasoning"]
        for number, message in enumerate(messages)
        if "reasoning" in message and _slot(number) not in probe
    }
    slotted = [
        message | {"content": _slot(number) + message["content"]}
        if _slot(number) in dropped
        else message
        for number, message in enumerate(messages)
    ]
    return _PLACE.sub(
        lambda place: _thought(place, dropped), apply_template(tokenizer, slotted, tools)
    )


def _thought(place: re.Match[str], dropped: dict[str, str]) -> str:
    """Put reasoning into the template's empty block, as Kimi's has, or else into a new one."""
    if (reasoning := dropped.get(place["slot"])) is None:
        return place[0]
    if place["after"] is None:
        return f"<think>\n{reasoning}\n</think>\n\n"
    edge = "\n" if place["inside"] else ""
    return f"<think>{edge}{reasoning}{edge}</think>{place['after']}"


def _slot(number: int) -> str:
    return f"\ue000{number}\ue001"  # private-use characters, which no template alters


def apply_template(
    tokenizer: Any, messages: list[Message], tools: list[Any] | None = None, **options: Any
) -> str:
    try:
        template = tokenizer.get_chat_template(tools=tools)
        template = _DATE_CALL.sub(lambda call: repr(TODAY.strftime(call[2])), template)
        return tokenizer.apply_chat_template(
            messages, tools, chat_template=template, tokenize=False, **options
        )
    # A template is a program, and can fail in any way.
    except Exception as error:
        if [message["role"] for message in messages[:2]] == ["system", "user"]:
            system, first, *rest = messages  # some templates know no system role
            joined = first | {"content": f"{system['content']}\n\n{first['content']}"}
            return apply_template(tokenizer, [joined, *rest], tools, **options)
        raise GsqflowError(
            f"the model's chat template refuses this conversation: {error}"
        ) from error


def parsed_message(turn: Any) -> Message:
    # Tables give every message each field that any has, as a null.
    fields = turn.items() if isinstance(turn, dict) else ()
    given: Message = {
        SHAREGPT_FIELDS.get(key) or key: value for key, value in fields if value is not None
    }
    given = _with_tool_calls(given)
    role, content = given.get("role"), given.get("content", "" if "tool_calls" in given else None)
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(part for part in parts if isinstance(part, str))
    if not role or not isinstance(role, str) or not isinstance(content, str):
        raise GsqflowError(
            'a message needs "role" and "content", or "from" and "value"; '
            f"got {json.dumps(turn, default=str)[:60]}."
        )
    role = SHAREGPT_ROLES.get(role.lower(), role.lower())
    reasoning = next(filter(None, [given.pop(name, "") for name in REASONING_FIELDS]), "")
    if role == "assistant" and (inline := _INLINE_REASONING.match(content)):
        reasoning, content = inline[1], _SOLUTION_MARKS.sub("", content[inline.end() :])
    if reasoning := str(reasoning).strip():
        given |= dict.fromkeys(REASONING_FIELDS, reasoning)
    return given | {"role": role, "content": content}


def _with_tool_calls(message: Message) -> Message:
    """Put any calls under `tool_calls`. Templates test whether that is there, so never empty."""
    rest = {k: v for k, v in message.items() if k not in ("tool_calls", "function_call")}
    calls = _functions(message.get("tool_calls") or message.get("function_call"), "tool_calls")
    return rest | ({"tool_calls": calls} if calls else {})


def _with_arguments_parsed(message: Message) -> Message:
    """Parse the calls' arguments, which OpenAI's format holds as JSON text."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(_parsed_call, message["tool_calls"]))}


def _parsed_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if isinstance(function.get("arguments"), str):
        with suppress(ValueError):  # a model's malformed call stays as it was written
            arguments = parse_json(function["arguments"] or "{}")
            return call | {"function": function | {"arguments": arguments}}
    return call


def _functions(value: Any, field: str) -> list[dict[str, Any]]:
    """Return a list of `{"function": ...}`, given that, one entry, bare functions or JSON text."""
    try:
        value = parse_json(value) if value and isinstance(value, str) else value
    except ValueError as error:
        raise GsqflowError(f'"{field}" is not valid JSON ({error}).') from error
    entries = value if isinstance(value, list) else [value] if value else []
    if not all(isinstance(entry, dict) for entry in entries):
        raise GsqflowError(f'"{field}" must be a list of objects.')
    return [
        entry
        if isinstance(entry.get("function"), dict)
        else {"type": "function", "function": entry}
        for entry in entries
    ]
