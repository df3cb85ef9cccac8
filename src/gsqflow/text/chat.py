"""Conversations as the model meets them: through its chat template, with reasoning and tools."""

import re
from datetime import date
from functools import lru_cache, partial
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.text.marks import THINKING, Marks, find_call_form, find_marks
from gsqflow.text.messages import (
    NO_TEMPLATE,
    REASONING_FIELDS,
    Message,
    functions,
    parsed_message,
    with_calls_as,
    with_plain_ids,
)

TODAY = date(2025, 1, 1)  # for templates that state it, or the tokens would change every day
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Private-use characters, which no template alters.
_NO_WORDS, _SLOT = "\ue002", re.compile(r"\ue000(\d+)\ue001")


def render_chat(tokenizer: Any, turns: list[Any], record: dict[str, Any], **options: Any) -> str:
    """Write a conversation in any of the forms that are read, with its `system` and `tools`."""
    if not tokenizer.chat_template:
        raise GsqflowError(NO_TEMPLATE)
    messages = [parsed_message(turn) for turn in turns]
    if not messages:
        return ""
    system = record.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = functions(record.get("tools") or record.get("functions"), "tools") or None
    if any("reasoning" in message for message in messages):
        return _with_reasoning(tokenizer, messages, tools, THINKING | options)
    return apply_template(tokenizer, messages, tools, **options)


def render_in_known_marks(tokenizer: Any, turns: list[Any], record: dict[str, Any]) -> str:
    """Do as `render_chat` does, but leave out reasoning if the model has no marks for it."""
    if tokenizer.chat_template and not _has_reasoning_marks(tokenizer):
        turns = [_without_reasoning(parsed_message(turn)) for turn in turns]
    return render_chat(tokenizer, turns, record)


def _has_reasoning_marks(tokenizer: Any) -> bool:
    """`<think>` stands in where a template has none, so only a mention shows that it is known."""
    if "</think>" not in marks_of(tokenizer).reasoning.closes:
        return True
    return "think>" in str(tokenizer.chat_template) or "</think>" in tokenizer.added_tokens_encoder


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_FIELDS}


def _with_reasoning(
    tokenizer: Any, messages: list[Message], tools: list[Any] | None, options: dict[str, Any]
) -> str:
    """Write each answer's reasoning in the template's marks.

    Most templates drop that of earlier turns, and some drop all. Yet the model computes on those
    tokens as it writes them. So the template gets none, and a slot at the end of the message
    before shows where it belongs.
    """
    marks, reasonings = marks_of(tokenizer), {}
    slotted = [message.copy() for message in messages]
    for number, message in enumerate(slotted):
        reasoning = message.pop("reasoning", None)
        if not reasoning or not number or message["role"] != "assistant":
            continue
        reasonings[number], before = reasoning, slotted[number - 1]
        words = before["content"].rstrip()  # which a template may trim, as it would without a slot
        before["content"] = f"{words}\ue000{number}\ue001{before['content'][len(words) :]}"
        if not message["content"] and "tool_calls" not in message:  # some refuse an empty answer
            message["content"] = _NO_WORDS
    text, *rest = _SLOT.split(apply_template(tokenizer, slotted, tools, **options))
    for number, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
        is_result = number in reasonings and messages[number - 1]["role"] == "tool"
        lead = marks.after_result if is_result and marks.after_result else marks.after_user
        # Where no answer opens as usual, the reasoning has no place that the model would know.
        if number in reasonings and (found := re.match(rf"\s*?{re.escape(lead)}", following)):
            answer = following[found.end() :]
            text += found[0] + marks.reasoning.put_before(answer, reasonings[number])
        else:
            text += following
    return text.replace(_NO_WORDS, "")


def apply_template(
    tokenizer: Any, messages: list[Message], tools: list[Any] | None = None, **options: Any
) -> str:
    """Apply the template, with tool calls and the system prompt in a form that it takes."""
    if any(message.get("tool_calls") for message in messages):
        form = _call_form(tokenizer, str(tokenizer.chat_template))
        messages = [with_calls_as(form, message) for message in messages]
    try:
        return _applied(tokenizer, messages, tools, **options)
    except GsqflowError:
        if (renamed := with_plain_ids(messages)) != messages:
            return apply_template(tokenizer, renamed, tools, **options)
        if [message["role"] for message in messages[:2]] != ["system", "user"]:
            raise
    system, first, *rest = messages  # some templates know no system role
    joined = first | {"content": f"{system['content']}\n\n{first['content']}"}
    return _applied(tokenizer, [joined, *rest], tools, **options)


def _applied(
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
        raise GsqflowError(
            f"the model's chat template refuses this conversation: {error}"
        ) from error


def marks_of(tokenizer: Any) -> Marks:
    return _marks(tokenizer, str(tokenizer.chat_template))


# The template is part of these caches' keys, since a tokenizer may be given another.
@lru_cache(maxsize=1)
def _marks(tokenizer: Any, _template: str) -> Marks:
    return find_marks(partial(apply_template, tokenizer))


@lru_cache(maxsize=1)
def _call_form(tokenizer: Any, _template: str) -> type | None:
    return find_call_form(partial(_applied, tokenizer))
