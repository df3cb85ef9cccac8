"""A chat template's own marks, found by giving it messages whose words are placeholders."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.text.messages import REASONING_FIELDS, Message, with_calls_as

Render = Callable[..., str]  # applies the template to messages, tools and options

# Private-use characters, which no template alters.
FIRST, ANSWER, SECOND, THOUGHT, RESULT, OTHER = map(chr, range(0xE010, 0xE016))
ASKED: list[Message] = [{"role": "user", "content": FIRST}]
THINKING = {"enable_thinking": True, "thinking": True}  # options that switch reasoning on

_ANSWERED: Message = {"role": "assistant", "content": ANSWER}
_AGAIN: Message = {"role": "user", "content": SECOND}
_NAME, _ID = "probed_tool", "probed001"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS},
    }
]
# Texts are compared piece by piece, or `<think>` and `</think>` would share their first character.
_PIECE = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
_THINK = re.compile(r"(?:<think>(?P<inside>\s*))?(?:</think>(?P<after>\s*))?\Z")


@dataclass(frozen=True)
class ReasoningMarks:
    """How a template writes reasoning, at the start of an answer."""

    opens: str
    closes: str
    before_words: str  # what follows it, unless a tool call does
    empty: tuple[str, ...]  # what the template writes there without any, the longest first

    def put_before(self, answer: str, reasoning: str) -> str:
        """Return the answer, as the template wrote it without reasoning, with that reasoning."""
        written = self.opens + reasoning + self.closes
        for empty in self.empty:
            if answer.startswith(empty):
                return written + self.before_words + answer.removeprefix(empty)
        return written + answer


@dataclass(frozen=True)
class Marks:
    before_user: str  # what opens a user's message
    after_user: str  # from the user's last word to where the model begins to write
    opening: str  # the end of that, without what only ends the user's message
    after_answer: str  # from an answer's last word to the user's next
    after_result: str  # from a tool's result to where the model writes on
    next_result: str  # what follows that instead, if there is a further result
    reasoning: ReasoningMarks


def find_marks(render: Render) -> Marks:
    again = render([*ASKED, _ANSWERED, _AGAIN])
    ended, prompted = (
        render(ASKED, add_generation_prompt=add).partition(FIRST)[2] for add in (False, True)
    )
    # What lies between the user's words and the answer's: in an earlier turn, and in the last.
    leads = [
        _between(text, FIRST, ANSWER)
        for text in (again, *(_tried(render, [*ASKED, _ANSWERED], **on) for on in ({}, THINKING)))
        if ANSWER in text
    ] or [""]
    after_user = _shared_start(*leads, *([prompted] if prompted != ended else []))
    after_user, reasoning = _find_reasoning(render, after_user, leads)
    opening = after_user.removeprefix(_shared_start(ended, after_user))
    after_answer = _between(again, ANSWER, SECOND)
    with_system = _tried(render, [{"role": "system", "content": OTHER}, *ASKED]) or again
    before_first = (text.partition(FIRST)[0] for text in (again, with_system))
    after_result, next_result = _find_result_marks(render, after_user, leads)
    return Marks(
        before_user=_shared_end(after_answer, *before_first),
        after_user=after_user,
        opening=opening if opening.strip() else after_user,
        after_answer=after_answer,
        after_result=after_result,
        next_result=next_result,
        reasoning=reasoning,
    )


def _find_result_marks(render: Render, after_user: str, leads: list[str]) -> tuple[str, str]:
    results = [{"role": "tool", "tool_call_id": _ID, "content": text} for text in (RESULT, OTHER)]
    once, twice = (
        _tried(render, [*ASKED, _call(), *results[:count], _ANSWERED], _TOOLS, **THINKING)
        for count in (1, 2)
    )
    after = _between(once, RESULT, ANSWER).rpartition(_ID)[2] if ANSWER in once else ""
    for lead in sorted(leads, key=len, reverse=True):
        after = after.removesuffix(lead.removeprefix(after_user))
    further = _between(twice, RESULT, OTHER).partition(after)[2] if after else ""
    return after, _first_piece(further)


def _find_reasoning(
    render: Render, after_user: str, leads: list[str]
) -> tuple[str, ReasoningMarks]:
    """Return `after_user` without any mark of reasoning, and those marks."""
    fields = dict.fromkeys(REASONING_FIELDS, THOUGHT)
    blocks = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    # Ministral takes reasoning as a block of the content, and Gemma 4 only before a tool call.
    forms = (_ANSWERED, fields), (_ANSWERED, {"content": blocks}), (_call(), fields)
    for plain, thought in forms:
        without, text = (
            _tried(render, [*ASKED, message], **THINKING).partition(FIRST)[2]
            for message in (plain, plain | thought)
        )
        before, found, after = text.partition(THOUGHT)
        if not found or '"type"' in before:  # or else it has printed the blocks as JSON
            continue
        after_user = _before_think(_shared_start(after_user, before))
        opens = before.removeprefix(after_user)
        if plain is _ANSWERED:
            after = after.partition(ANSWER)[0]
        else:
            after = after.removesuffix(_shared_end(after, without)) or _first_piece(after)
        break
    else:  # the template has no field for it, and at most an empty block
        block = _THINK.search(leads[0])
        assert block
        after_user, is_closed = _before_think(after_user), block["after"] is not None
        edge = "" if is_closed and not block["inside"] else "\n"
        opens = f"{leads[0][len(after_user) : block.start()]}<think>{edge}"
        after = f"{edge}</think>" + (block["after"] if is_closed else "\n\n")
    empty = {lead.removeprefix(after_user) for lead in leads}
    # gpt-oss opens a channel for the words, and another for a call.
    closes = after.removesuffix(min(empty, key=len))
    closes = closes if closes.strip() else after
    longest_first = tuple(sorted({*empty, opens + after}, key=len, reverse=True))
    return after_user, ReasoningMarks(opens, closes, after.removeprefix(closes), longest_first)


def _before_think(text: str) -> str:
    return re.split("</?think>", text)[0]


def find_call_form(render: Render) -> type | None:
    """Return the type in which a template takes a call's arguments, or None if it drops calls."""
    texts = {
        form: _tried(render, [*ASKED, with_calls_as(form, _call(OTHER))], _TOOLS)
        for form in (dict, str)
    }
    # A template that prints an object as it is gives Python's notation, which escapes the value.
    taken = (form for form, text in texts.items() if OTHER in text)
    # One that refuses every call is left to give its reason.
    return next(taken, None if any(texts.values()) else dict)


def _call(value: str = "value") -> Message:
    function = {"name": _NAME, "arguments": {"key": value}}
    calls = [{"type": "function", "id": _ID, "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _tried(render: Render, *arguments: Any, **options: Any) -> str:
    try:
        return render(*arguments, **options)
    except GsqflowError:  # the template lacks that feature
        return ""


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _first_piece(text: str) -> str:
    return "".join(_PIECE.findall(text)[:1])


def _shared_start(*texts: str) -> str:
    return "".join(_shared([_PIECE.findall(text) for text in texts]))


def _shared_end(*texts: str) -> str:
    return "".join(_shared([_PIECE.findall(text)[::-1] for text in texts])[::-1])


def _shared(lists: list[list[str]]) -> list[str]:
    columns = takewhile(lambda pieces: len(set(pieces)) == 1, zip(*lists, strict=False))
    return [pieces[0] for pieces in columns]
