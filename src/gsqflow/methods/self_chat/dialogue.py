"""Taking a batch of conversations through their turns."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.methods.self_chat.calls import CALL_ID, CallReader
from gsqflow.methods.self_chat.subjects import TOOLS, Start, Tool
from gsqflow.methods.self_chat.writers import Progress, Request, Writer, Written, part_of
from gsqflow.models.sources.tokenizer import end_tokens
from gsqflow.seeds import derive_seed
from gsqflow.text.chat import apply_template, render_chat
from gsqflow.text.marks import ASKED
from gsqflow.text.messages import Message
from gsqflow.text.turns import Turns
from gsqflow.text.windows import window_tokens

PROMPT_TOKENS = 64
# Prompts should vary, and answers should be as people sample them.
PROMPT_TEMPERATURE, ANSWER_TEMPERATURE = 1.0, 0.7
LEAST_ANSWER_TOKENS = 16  # even behind a prompt that fills the window
# The tokens that a window must have left for a second turn. With fewer, only a few conversations
# would go on, in a batch that takes long for little text.
LEAST_ROOM = 192
_WHOLE_SENTENCES = re.compile(r".*[.?!\u3002\uff1f]", re.DOTALL)


@dataclass
class Conversation:
    start: Start
    seed: int
    given: str | None = None  # the user's first message, if the model doesn't write it
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    is_cut: bool = False
    fault: str | None = None  # why it is left out

    def record(self) -> dict[str, Any]:
        further = {"tools": self.tools, "cut": self.is_cut}
        record = {"subject": self.start.subject, "messages": self.messages}
        return record | {name: value for name, value in further.items() if value}


def mark_tokens(tokenizer: Any) -> dict[str, int]:
    """Return the tokens that give a conversation its structure, and are no words."""
    template = str(tokenizer.chat_template)
    return {
        token.content: number
        for number, token in tokenizer.added_tokens_decoder.items()
        if token.special or (token.content.strip() and token.content in template)
    }


class Dialogue:
    def __init__(self, tokenizer: Any, length: int) -> None:
        """Hold conversations that stop where they fill a window of `length` tokens."""
        self._tokenizer, self._length = tokenizer, length
        self._turns = Turns(tokenizer)
        self._calls = CallReader(tokenizer, self._turns)
        try:
            offered = apply_template(tokenizer, ASKED, [TOOLS[0].definition])
        except GsqflowError:  # the template refuses tools
            offered = ""
        self._takes_tools = TOOLS[0].name in offered
        self._answer_ends = {tokenizer.decode([token]): token for token in end_tokens(tokenizer)}
        # Under many templates no end token follows a user's message, but only the answer's mark.
        self._message_ends = mark_tokens(tokenizer) | self._answer_ends

    def lead_in(self, conversation: Conversation) -> int:
        """Return the most tokens that precede a new conversation's first answer."""
        self._open(conversation)
        if conversation.given:
            return len(self._tokens(self._rendered(conversation, add_generation_prompt=True)))
        return len(self._tokens(self._before_message(conversation))) + PROMPT_TOKENS

    def write(self, writer: Writer, batch: Sequence[Conversation], progress: Progress) -> None:
        """Take new conversations through their turns. Each that goes wrong gets its `fault`."""
        between = partial(part_of, progress)  # rough shares of the time
        for chat in batch:
            self._open(chat)
        self._ask(writer, [chat for chat in batch if not chat.given], between(0, 0.1))
        self._answer(writer, batch, between(0.1, 0.65))
        going = [
            chat
            for chat, text in self._texts(batch, self._rendered)
            if not chat.is_cut and self._room(text) >= LEAST_ROOM
        ]
        asking = [chat for chat in going if chat.start.follow_up]
        self._ask(writer, asking, between(0.65, 0.7))
        self._answer(writer, [*asking, *filter(self._return_result, going)], between(0.7, 1))
        self._texts(going, self._rendered)  # the template must take the last answers too

    def _open(self, conversation: Conversation) -> None:
        if (tool := conversation.start.tool) and self._takes_tools:
            conversation.tools = [tool.definition]
        elif tool:
            conversation.messages.append({"role": "system", "content": _offer(tool)})
        if conversation.given:
            conversation.messages.append({"role": "user", "content": conversation.given})

    def _ask(self, writer: Writer, batch: Sequence[Conversation], progress: Progress) -> None:
        prompts = self._texts(batch, self._before_message)
        requests = [self._request(chat, text, PROMPT_TOKENS) for chat, text in prompts]
        ends, marks = self._message_ends, self._turns.marks
        replies = writer.write(requests, PROMPT_TEMPERATURE, list(ends.values()), progress)
        for chat, _, written in _usable(prompts, replies, [*ends, marks.after_user]):
            whole = _WHOLE_SENTENCES.match(written.text) if written.is_cut else None
            content = _opening(chat) + (whole[0] if whole else written.text)
            chat.messages.append({"role": "user", "content": content.strip()})

    def _answer(self, writer: Writer, batch: Sequence[Conversation], progress: Progress) -> None:
        prompts = self._texts(batch, lambda chat: self._rendered(chat, add_generation_prompt=True))
        requests = [
            self._request(chat, text, max(LEAST_ANSWER_TOKENS, self._room(text)))
            for chat, text in prompts
        ]
        ends, marks = self._answer_ends, self._turns.marks
        replies = writer.write(requests, ANSWER_TEMPERATURE, list(ends.values()), progress)
        for chat, prompt, written in _usable(prompts, replies, [*ends, marks.after_answer]):
            answer = self._turns.as_message(prompt, written.text)
            if not answer["content"].strip() and not (written.is_cut and answer.get("reasoning")):
                chat.fault = "the model's answer is empty"
            if chat.tools and chat.start.tool:
                answer = self._calls.with_call(answer, chat.start.tool)
            chat.messages.append(answer)
            chat.is_cut = written.is_cut

    def _return_result(self, conversation: Conversation) -> bool:
        """Give the tool's result if the answer called it, and say whether it was given."""
        tool, answer = conversation.start.tool, conversation.messages[-1]
        if not tool:
            return False
        # Where the template has no form for a call, it stays among the answer's words.
        is_formless = not (self._takes_tools and self._calls.has_form)
        if "tool_calls" in answer:
            result = {"role": "tool", "tool_call_id": CALL_ID, "name": tool.name}
        elif is_formless and tool.name in answer["content"]:
            result = {"role": "tool" if self._takes_tools else "user"}
        else:
            return False
        conversation.messages.append(result | {"content": json.dumps(tool.result)})
        return True

    def _texts(
        self, batch: Sequence[Conversation], render: Callable[[Conversation], str]
    ) -> list[tuple[Conversation, str]]:
        """Return each sound conversation with its text. The template's refusal is a fault."""
        texts = []
        for chat in (chat for chat in batch if not chat.fault):
            try:
                texts.append((chat, render(chat)))
            except GsqflowError as error:
                chat.fault = str(error)
        return texts

    def _rendered(self, chat: Conversation, **options: Any) -> str:
        return render_chat(self._tokenizer, chat.messages, chat.record(), **options)

    def _before_message(self, chat: Conversation) -> str:
        return self._turns.before_message(chat.messages, chat.tools) + _opening(chat)

    def _request(self, chat: Conversation, text: str, limit: int) -> Request:
        return Request(self._tokens(text), limit, derive_seed(chat.seed, len(chat.messages)))

    def _room(self, text: str) -> int:
        return self._length - window_tokens(text, self._tokenizer, self._turns, self._length)

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _usable(
    prompts: Sequence[tuple[Conversation, str]],
    replies: Sequence[Written | GsqflowError],
    ends: Sequence[str],
) -> Iterator[tuple[Conversation, str, Written]]:
    """Yield the replies up to the first of `ends`, at which not every server stops."""
    for (chat, prompt), reply in zip(prompts, replies, strict=True):
        if isinstance(reply, GsqflowError):
            chat.fault = str(reply)
        elif places := [reply.text.find(end) for end in ends if end.strip() and end in reply.text]:
            yield chat, prompt, Written(reply.text[: min(places)], is_cut=False)
        else:
            yield chat, prompt, reply


def _opening(chat: Conversation) -> str:
    """Return the first words of the user's next message."""
    is_first = all(message["role"] == "system" for message in chat.messages)
    return chat.start.opening if is_first else chat.start.follow_up or ""


def _offer(tool: Tool) -> str:
    text = 'To use this tool, reply with {"name": ..., "arguments": {...}} in JSON:\n'
    return text + json.dumps(tool.definition["function"])
