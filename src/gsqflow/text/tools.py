"""Tool definitions and calls, from the forms of data sets into the one that templates take."""

from contextlib import suppress
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.json_values import parse_json


def tool_definitions(record: dict[str, Any]) -> list[Any] | None:
    return _functions(record.get("tools") or record.get("functions"), "tools") or None


def with_tool_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Put any calls under `tool_calls`. Templates test whether that is there, so never empty."""
    rest = {k: v for k, v in message.items() if k not in ("tool_calls", "function_call")}
    calls = _functions(message.get("tool_calls") or message.get("function_call"), "tool_calls")
    return rest | ({"tool_calls": calls} if calls else {})


def with_arguments_parsed(message: dict[str, Any]) -> dict[str, Any]:
    """Parse the calls' arguments, which OpenAI's format holds as JSON text."""
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(_parsed, message["tool_calls"]))}


def _parsed(call: dict[str, Any]) -> dict[str, Any]:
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
