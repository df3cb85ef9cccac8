"""Taking a batch of conversations through their turns."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.log import logger
from gsqflow.methods.self_chat.subjects import TOOLS, Start, Tool
from gsqflow.methods.self_chat.writers import Request, Writer
from gsqflow.seeds import derive_seed
from gsqflow.text.chat import Message, apply_template, render_chat
from gsqflow.text.turns import ASKED, Turns

PROMPT_TOKENS = 64
LEAST_ANSWER_TOKENS = 16  # even behind a prompt that fills the window
LEAST_ROOM = 96  # the tokens that a window must have left for a second turn
_WHOLE_SENTENCES = re.compile(r".*[.?!\u3002\uff1f]", re.DOTALL)


@dataclass
class Conversation:
    start: Start
    seed: int
    given: str | None = None  # the user's first message, if the model doesn't write it
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    is_cut: bool = False

    def record(self) -> dict[str, Any]:
        further = {"tools": self.tools, "cut": self.is_cut}
        record = {"subject": self.start.subject, "messages": self.messages}
        return record | {name: value for name, value in further.items() if value}


class Dialogue:
    def __init__(self, writer: Writer, tokenizer: Any, length: int) -> None:
        """Hold conversations that stop where they fill a window of `length` tokens."""
        self._writer, self._tokenizer, self._length = writer, tokenizer, length
        self._turns = Turns(tokenizer)
        offered = apply_template(tokenizer, ASKED, [TOOLS[0].definition])
        self._takes_tools = TOOLS[0].name in offered

    def write(self, batch: Sequence[Conversation]) -> list[Conversation]:
        """Take conversations through their turns, and return those that the template accepts."""
        for chat in batch:
            if chat.start.tool:
                self._offer(chat, chat.start.tool)
            if chat.given:
                chat.messages.append({"role": "user", "content": chat.given})
        self._ask([chat for chat in batch if not chat.given], lambda start: start.opening)
        self._answer(batch)
        accepted = [chat for chat in batch if self._room(chat) is not None]
        going = [
            chat for chat in accepted if not chat.is_cut and (self._room(chat) or 0) >= LEAST_ROOM
        ]
        asking = [chat for chat in going if chat.start.follow_up]
        self._ask(asking, lambda start: start.follow_up or "")
        self._answer([*asking, *filter(self._return_result, going)])
        return [chat for chat in accepted if self._room(chat) is not None]

    def _offer(self, conversation: Conversation, tool: Tool) -> None:
        if self._takes_tools:
            conversation.tools = [tool.definition]
            return
        text = 'To use this tool, reply with {"name": ..., "arguments": {...}} in JSON:\n'
        offer = text + json.dumps(tool.definition["function"])
        conversation.messages.append({"role": "system", "content": offer})

    def _ask(self, batch: Sequence[Conversation], opening: Callable[[Start], str]) -> None:
        requests = []
        for chat in batch:
            text = self._turns.before_message(chat.messages, chat.tools) + opening(chat.start)
            requests.append(_request(chat, text, PROMPT_TOKENS))
        for chat, (text, ended) in zip(batch, self._writer.texts(requests), strict=True):
            whole = None if ended else _WHOLE_SENTENCES.match(text)
            content = opening(chat.start) + (whole[0] if whole else text)
            chat.messages.append({"role": "user", "content": content.strip()})

    def _answer(self, batch: Sequence[Conversation]) -> None:
        requests = []
        for chat in batch:
            text = apply_template(
                self._tokenizer, chat.messages, chat.tools, add_generation_prompt=True
            )
            limit = max(LEAST_ANSWER_TOKENS, self._length - self._tokens(text))
            requests.append(_request(chat, text, limit))
        for chat, (message, ended) in zip(batch, self._writer.answers(requests), strict=True):
            chat.messages.append(message)
            chat.is_cut = not ended

    def _return_result(self, conversation: Conversation) -> bool:
        """Give the tool's result if the answer called it, and say whether it was given."""
        tool, answer = conversation.start.tool, conversation.messages[-1]
        calls = answer.get("tool_calls", [])
        if not tool or not (calls or tool.name in answer["content"]):
            return False
        result = {"role": "tool" if self._takes_tools else "user"}
        result |= {"tool_call_id": calls[0]["id"]} if calls and "id" in calls[0] else {}
        messages = [*conversation.messages, result | {"content": json.dumps(tool.result)}]
        try:
            apply_template(self._tokenizer, messages, conversation.tools)
        except GsqflowError:  # some templates take a result only behind a call that they wrote
            return False
        conversation.messages = messages
        return True

    def _room(self, conversation: Conversation) -> int | None:
        """Return the tokens left in the window, or None if the template refuses the text."""
        try:
            text = render_chat(self._tokenizer, conversation.messages, conversation.record())
        except GsqflowError as error:
            logger.info("A conversation is left out, since %s", error)
            return None
        return self._length - self._tokens(text)

    def _tokens(self, text: str) -> int:
        return len(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def _request(conversation: Conversation, text: str, limit: int) -> Request:
    seed = derive_seed(conversation.seed, len(conversation.messages))
    return Request(text, limit, seed, list(conversation.messages), conversation.tools)
