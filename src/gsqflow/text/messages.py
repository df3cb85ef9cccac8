"""Messages and tool calls, from the forms that data sets have to the one that templates take."""

import json
import re
from contextlib import suppress
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.json_values import parse_json

Message = dict[str, Any]

NO_TEMPLATE = "this is a conversation, but the model has no chat template. Use plain text for it."
SHAREGPT_FIELDS = {"from": "role", "value": "content"}
ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("observation", "function"), "tool"),
}
# Each template looks for reasoning under one of these names, and data sets use them all.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_INLINE_REASONING = re.compile(
    r"\s*(?:<think>|\[THINK\]|<\|begin_of_thought\|>)(.*?)"
    r"(?:</think>|\[/THINK\]|<\|end_of_thought\|>)\s*",
    re.DOTALL,
)
_SOLUTION_MARKS = re.compile(r"^<\|begin_of_solution\|>\s*|\s*<\|end_of_solution\|>\s*$")


def parsed_message(turn: Any) -> Message:
    """Return a message with `role` and `content`, and any `reasoning` and `tool_calls`."""
    # Tables give every message each field that any has, as a null.
    fields = turn.items() if isinstance(turn, dict) else ()
    given: Message = {
        SHAREGPT_FIELDS.get(key) or key: value for key, value in fields if value is not None
    }
    if given.get("role") == "function_call" and "content" in given:
        with suppress(GsqflowError):  # a call that isn't JSON stays as it was written
            given |= {"tool_calls": functions(given["content"], "value"), "content": ""}
    given = _with_tool_calls(given)
    role, content = given.get("role"), given.get("content", "" if "tool_calls" in given else None)
    reasoning = next(filter(None, [given.pop(name, "") for name in REASONING_FIELDS]), "")
    if isinstance(content, list):
        reasoning, content = reasoning or _joined(content, "thinking"), _joined(content, "text")
    if not role or not isinstance(role, str) or not isinstance(content, str):
        raise GsqflowError(
            'a message needs "role" and "content", or "from" and "value"; '
            f"got {json.dumps(turn, default=str)[:60]}."
        )
    role = ROLES.get(role.lower(), role.lower())
    if role == "assistant" and (inline := _INLINE_REASONING.match(content)):
        reasoning, content = inline[1], _SOLUTION_MARKS.sub("", content[inline.end() :])
    if reasoning := str(reasoning).strip():
        given["reasoning"] = reasoning
    return given | {"role": role, "content": content}


def _joined(blocks: list[Any], kind: str) -> str:
    """Join the blocks of one kind. Mistral's `thinking` holds blocks of text in its turn."""
    whole = ({"text": block} if isinstance(block, str) else block for block in blocks)
    parts = (block.get(kind) for block in whole if isinstance(block, dict))
    texts = (_joined(part, "text") if isinstance(part, list) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _with_tool_calls(message: Message) -> Message:
    """Put any calls under `tool_calls`. Templates test whether that is there, so never empty."""
    rest = {k: v for k, v in message.items() if k not in ("tool_calls", "function_call")}
    calls = functions(message.get("tool_calls") or message.get("function_call"), "tool_calls")
    return rest | ({"tool_calls": calls} if calls else {})


def with_calls_as(form: type | None, message: Message) -> Message:
    """Give any calls' arguments as a `dict` or a `str`. Without a form, calls join the words."""
    if not (calls := functions(message.get("tool_calls"), "tool_calls")):
        return message
    calls = [
        {"type": "function"} | call | {"function": _with_arguments(form, call["function"])}
        for call in calls
    ]
    if form:
        return message | {"tool_calls": calls, "content": message.get("content") or ""}
    lines = [message.get("content"), *(_json(call["function"]) for call in calls)]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, lines))}


def _with_arguments(form: type | None, function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if form is str and not isinstance(arguments, str):
        arguments = _json(arguments)
    elif form is not str and isinstance(arguments, str):
        with suppress(ValueError):  # a model's malformed call stays as it was written
            arguments = parse_json(arguments)
    return function | {"arguments": arguments}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def with_plain_ids(messages: list[Message]) -> list[Message]:
    """Give each call and its result an id of nine letters and digits, as Mistral demands."""
    renamed, count = [], 0
    waiting: dict[str, Any] = {}  # each new id of the last calls, with the old one
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = {f"call{count + n:05}": call.get("id") for n, call in enumerate(calls)}
            count += len(calls)
            calls = [call | {"id": new} for call, new in zip(calls, waiting, strict=True)]
            renamed.append(message | {"tool_calls": calls})
        elif message["role"] == "tool" and waiting:
            named = (new for new, old in waiting.items() if old == message.get("tool_call_id"))
            del waiting[new := next(named, next(iter(waiting)))]
            renamed.append(message | {"tool_call_id": new})
        else:
            renamed.append(message)
    return renamed


def functions(value: Any, field: str) -> list[dict[str, Any]]:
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
