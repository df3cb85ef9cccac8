"""Who writes the messages: the model in this process, or a server."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from gsqflow.config.evaluation import Server
from gsqflow.evaluation.server import first_choice
from gsqflow.models.generation import continue_prompts
from gsqflow.models.sources.tokenizer import end_tokens
from gsqflow.text.chat import REASONING_FIELDS, Message
from gsqflow.text.turns import Turns

# Prompts should vary, and answers should be as people sample them.
PROMPT_TEMPERATURE, ANSWER_TEMPERATURE = 1.0, 0.7
REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class Request:
    text: str  # to go on from, as the template writes it
    limit: int  # of tokens
    seed: int
    messages: list[Message]  # what that text was made from
    tools: list[Any] | None


class LocalWriter:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer, self._turns = model, tokenizer, Turns(tokenizer)

    def texts(self, requests: Sequence[Request]) -> list[tuple[str, bool]]:
        return self._continued(requests, PROMPT_TEMPERATURE)

    def answers(self, requests: Sequence[Request]) -> list[tuple[Message, bool]]:
        written = zip(requests, self._continued(requests, ANSWER_TEMPERATURE), strict=True)
        return [
            (self._turns.as_message(request.text, text), ended)
            for request, (text, ended) in written
        ]

    def _continued(self, requests: Sequence[Request], temperature: float) -> list[tuple[str, bool]]:
        tokenizer = self._tokenizer
        texts = [request.text for request in requests]
        prompts = [tokenizer(text, add_special_tokens=False).input_ids for text in texts]
        limits = [request.limit for request in requests]
        seeds = [request.seed for request in requests]
        ends = end_tokens(tokenizer)
        rows = continue_prompts(self._model, prompts, limits, ends, temperature, seeds)
        results = []
        for prompt, row, limit in zip(prompts, rows, limits, strict=True):
            # Behind the prompt's last token, since some tokenizers drop a text's leading space.
            last, text = tokenizer.decode(prompt[-1:]), tokenizer.decode(prompt[-1:] + row)
            text = text.removeprefix(last) if text.startswith(last) else tokenizer.decode(row)
            results.append((text, len(row) < limit))
        return results


class ServerWriter:
    def __init__(self, server: Server, tokenizer: Any) -> None:
        self._server, self._start = server, tokenizer.bos_token or ""
        self._adds_start = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]

    def texts(self, requests: Sequence[Request]) -> list[tuple[str, bool]]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            return list(threads.map(self._text, requests))

    def answers(self, requests: Sequence[Request]) -> list[tuple[Message, bool]]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            return list(threads.map(self._answer, requests))

    def _text(self, request: Request) -> tuple[str, bool]:
        prompt = request.text.removeprefix(self._start) if self._adds_start else request.text
        choice = self._ask(request, {"prompt": prompt, "temperature": PROMPT_TEMPERATURE})
        return choice["text"] or "", choice.get("finish_reason") != "length"

    def _answer(self, request: Request) -> tuple[Message, bool]:
        asked = {"messages": request.messages, "temperature": ANSWER_TEMPERATURE}
        choice = self._ask(request, asked | ({"tools": request.tools} if request.tools else {}))
        said = choice["message"]
        reasoning = next(filter(None, map(said.get, REASONING_FIELDS)), None)
        further = {"reasoning": reasoning, "tool_calls": said.get("tool_calls")}
        message = {"role": "assistant", "content": said["content"] or ""}
        message |= {name: value for name, value in further.items() if value}
        return message, choice.get("finish_reason") != "length"

    def _ask(self, request: Request, asked: dict[str, Any]) -> dict[str, Any]:
        sampling = {"max_tokens": request.limit, "seed": request.seed % 2**31}
        return first_choice(self._server, asked | sampling)


# A writer continues texts and answers messages, and says of each whether it ended by itself.
Writer = LocalWriter | ServerWriter
