"""Who goes on from a text: the model in this process, or a server. Both get the same tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gsqflow.evaluation.server import BadReply, Client
from gsqflow.evaluation.server_checks import accepts
from gsqflow.models.generation import continue_prompts

Progress = Callable[[float], None]  # is told what share of the work is done


def part_of(progress: Progress, start: float, stop: float) -> Progress:
    return lambda share: progress(start + share * (stop - start))


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    limit: int  # of tokens
    seed: int


@dataclass(frozen=True)
class Written:
    text: str  # with the template's marks
    is_cut: bool  # by the limit


class LocalWriter:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer

    def write(
        self, requests: Sequence[Request], temperature: float, ends: list[int], progress: Progress
    ) -> list[Written | BadReply]:
        groups, written = list(_of_like_length(requests)), dict[int, Written]()
        for done, group in enumerate(groups):
            rows = continue_prompts(
                self._model,
                [requests[number].prompt for number in group],
                [requests[number].limit for number in group],
                ends,
                temperature,
                [requests[number].seed for number in group],
                part_of(progress, done / len(groups), (done + 1) / len(groups)),
            )
            for number, row in zip(group, rows, strict=True):
                written[number] = self._decoded(requests[number], row)
        return [written[number] for number in range(len(requests))]

    def _decoded(self, request: Request, row: list[int]) -> Written:
        # Behind the prompt's last token, since some tokenizers drop a text's leading space.
        decode, before = self._tokenizer.decode, request.prompt[-1:]
        last, text = decode(before), decode(before + row)
        text = text.removeprefix(last) if text.startswith(last) else decode(row)
        return Written(text, len(row) == request.limit)


def _of_like_length(requests: Sequence[Request]) -> Iterator[list[int]]:
    """Group the requests' numbers, since a batch reads its longer prompts a token at a time."""
    group: list[int] = []
    for number in sorted(range(len(requests)), key=lambda n: len(requests[n].prompt)):
        first = requests[group[0] if group else number]
        if len(requests[number].prompt) > len(first.prompt) + 2 * first.limit:
            yield group
            group = []
        group.append(number)
    yield from [group] if group else []


class ServerWriter:
    """Asks /completions, which needs none of a server's templates, parsers or flags for tools."""

    def __init__(self, client: Client, marks: Sequence[str]) -> None:
        self._client = client
        self._extensions = {
            # Sample as the local model does, whatever the server's defaults are.
            **{"top_k": -1, "min_p": 0},
            # Keep the marks in the reply, in vLLM and then in llama-server.
            **{"skip_special_tokens": False, "spaces_between_special_tokens": False},
            "preserved_tokens": list(marks),
        }
        if not accepts(client, self._extensions):  # it takes only OpenAI's own fields
            self._extensions = {}

    def write(
        self, requests: Sequence[Request], temperature: float, ends: list[int], progress: Progress
    ) -> list[Written | BadReply]:
        options = self._extensions and self._extensions | {"stop_token_ids": ends}
        options = options | {"temperature": temperature, "top_p": 1}
        bodies = [
            options | {"prompt": each.prompt, "max_tokens": each.limit, "seed": each.seed % 2**31}
            for each in requests
        ]
        return [
            choice
            if isinstance(choice, BadReply)
            else Written(choice["text"], choice.get("finish_reason") == "length")
            for choice in self._client.choices(bodies, progress)
        ]


Writer = LocalWriter | ServerWriter
