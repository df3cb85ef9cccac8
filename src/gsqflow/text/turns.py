"""Where a chat template puts answers and reasoning, found by giving it marked messages."""

import re
from itertools import takewhile
from typing import Any

from gsqflow.models.sources.tokenizer import end_tokens
from gsqflow.text.chat import REASONING_FIELDS, Message, apply_template

# Private-use characters, which no template alters.
FIRST, ANSWER, SECOND, THOUGHT = "\ue010", "\ue011", "\ue012", "\ue013"
NOWHERE = "\ue014"  # the opening of an answer, under a template that has none
ASKED: list[Message] = [{"role": "user", "content": FIRST}]


class Turns:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        answered = [*ASKED, {"role": "assistant", "content": ANSWER}]
        again = apply_template(tokenizer, [*answered, {"role": "user", "content": SECOND}])
        self._opening = self._find_opening(_between(again, FIRST, ANSWER))
        ends = [re.escape(tokenizer.decode([token])) for token in end_tokens(tokenizer)]
        self._closing = _between(again, ANSWER, SECOND)
        ends += [f"(?={re.escape(self._closing)})", r"\Z"]
        self._answer = re.compile(f"{re.escape(self._opening)}(.*?(?:{'|'.join(ends)}))", re.DOTALL)

    def answer_spans(self, conversation: str) -> list[tuple[int, int]]:
        """Return where the assistant's words lie, with its reasoning and each end token."""
        return [match.span(1) for match in self._answer.finditer(conversation)]

    def end_token(self) -> int | None:
        """Return the token with which the template ends an answer, if there is one."""
        tokens = self._tokenizer(self._closing, add_special_tokens=False).input_ids
        ends = end_tokens(self._tokenizer)
        return next((token for token in tokens if token in ends), None)

    def before_message(self, earlier: list[Message], tools: list[Any] | None) -> str:
        """Return the text up to where the user's next message begins."""
        return apply_template(self._tokenizer, [*earlier, *ASKED], tools).rpartition(FIRST)[0]

    def as_message(self, prompt: str, written: str) -> Message:
        """Split what the model wrote after `prompt` into its reasoning and its answer."""
        opens, closes = self._reasoning_marks()
        # Some templates open the reasoning themselves.
        whole = (prompt.rpartition(self._opening)[2] + written).lstrip()
        if not closes or not whole.startswith(opens):
            return {"role": "assistant", "content": written}
        reasoning, _, content = whole.removeprefix(opens).partition(closes)
        return {"role": "assistant", "reasoning": reasoning.strip(), "content": content.lstrip()}

    def _find_opening(self, after_user: str) -> str:
        """Return what precedes every answer, without what only ends the user's message."""
        ended, prompted = (
            apply_template(self._tokenizer, ASKED, add_generation_prompt=add).partition(FIRST)[2]
            for add in (False, True)
        )
        shared = after_user if prompted == ended else _shared_start(prompted, after_user)
        opening = shared.removeprefix(_shared_start(ended, shared))
        return (opening if opening.strip() else shared) or NOWHERE

    def _reasoning_marks(self) -> tuple[str, str]:
        """Return what opens and what closes reasoning, by the template or else as is usual."""
        thought = {"role": "assistant", "content": ANSWER} | dict.fromkeys(
            REASONING_FIELDS, THOUGHT
        )
        text = apply_template(self._tokenizer, [*ASKED, thought])
        opens = _between(text, FIRST, THOUGHT).partition(self._opening)[2].strip()
        if THOUGHT not in text or not opens:
            return "<think>", "</think>"
        return opens, _between(text, THOUGHT, ANSWER).strip()


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _shared_start(first: str, second: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return "".join(character for character, _ in pairs)
