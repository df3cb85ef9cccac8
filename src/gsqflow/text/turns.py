"""Where the parts of a conversation lie, once its chat template has written it."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gsqflow.models.sources.tokenizer import end_tokens
from gsqflow.text.chat import marks_of, render_chat
from gsqflow.text.marks import ASKED, FIRST
from gsqflow.text.messages import Message


class Turns:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.marks = marks = marks_of(tokenizer)
        self.are_marked = bool(marks.opening.strip())  # or else no answer can be found
        openings = [re.escape(marks.opening)]
        # After a tool's result, DeepSeek, Gemma 4 and Mistral write on without opening an answer.
        if marks.after_result.strip() and not marks.after_result.endswith(marks.opening):
            further = f"(?!{re.escape(marks.next_result)})" if marks.next_result else ""
            openings.append(re.escape(marks.after_result) + further)
        ends = [re.escape(tokenizer.decode([token])) for token in end_tokens(tokenizer)]
        ends += [f"(?={re.escape(marks.after_answer)})", r"\Z"]
        self._answer = re.compile(f"(?:{'|'.join(openings)})(.*?(?:{'|'.join(ends)}))", re.DOTALL)

    def answer_spans(self, conversation: str) -> list[tuple[int, int]]:
        """Return where the assistant's words lie, with its reasoning and each end token."""
        spans = (match.span(1) for match in self._answer.finditer(conversation))
        return [(start, stop) for start, stop in spans if start < stop and self.are_marked]

    def lead_in(self, conversation: str) -> tuple[int, int]:
        """Return where the user's first words begin, and where the first answer does."""
        answer = self._answer.search(conversation) if self.are_marked else None
        end, mark = answer.start(1) if answer else 0, self.marks.before_user
        found = conversation.rfind(mark, 0, end) if mark.strip() else -1
        return found + len(mark) if found >= 0 else 0, end

    def end_token(self) -> int | None:
        """Return the token with which the template ends an answer, if there is one."""
        tokens = self._tokenizer(self.marks.after_answer, add_special_tokens=False).input_ids
        ends = end_tokens(self._tokenizer)
        return next((token for token in tokens if token in ends), None)

    def before_message(self, earlier: list[Message], tools: list[Any] | None) -> str:
        """Return the text up to where the user's next message begins."""
        text = render_chat(self._tokenizer, [*earlier, *ASKED], {"tools": tools})
        return text.rpartition(FIRST)[0]

    def as_message(self, prompt: str, written: str) -> Message:
        """Split what the model wrote after `prompt` into its reasoning and its answer."""
        marks = self.marks.reasoning
        # Some templates open the reasoning themselves.
        leads = filter(str.strip, (self.marks.opening, self.marks.after_result))
        whole = min((prompt.rpartition(lead)[2] for lead in leads), key=len, default="") + written
        if not whole.lstrip().startswith(marks.opens.strip()):
            return {"role": "assistant", "content": written.removeprefix(marks.before_words)}
        thought = whole.lstrip().removeprefix(marks.opens.strip())
        reasoning, _, content = thought.partition(marks.closes.strip())
        content = content.lstrip().removeprefix(marks.before_words)
        return {"role": "assistant", "reasoning": reasoning.strip(), "content": content}


def lazy_turns(tokenizer: Any) -> Callable[[], Turns]:
    """Make them on demand, since plain text needs no chat template."""
    return cache(partial(Turns, tokenizer))
