"""Writing conversations, a batch at a time, until they fill enough windows."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.methods.self_chat.dialogue import Conversation, Dialogue
from gsqflow.methods.self_chat.subjects import Start, start_of
from gsqflow.seeds import derive_seed
from gsqflow.text.chat import render_chat
from gsqflow.text.documents import record_passages
from gsqflow.text.windows import Window, cut_windows
from gsqflow.training.runtime import Supervisor

LEAST_BATCH = 8  # fewer would take about as long
WHOLE = 1 << 30  # characters in a passage, so that no conversation is split


def windows_of(lines: Iterable[str], tokenizer: Any, length: int) -> Iterator[Window]:
    """Cut the lines of a transcript in their order, which is random already."""
    records = ((f"conversation {n}", json.loads(line)) for n, line in enumerate(lines, 1))
    passages = record_passages(records, "messages", partial(render_chat, tokenizer), WHOLE)
    return cut_windows(passages, tokenizer, length)


class Transcript:
    """The conversations so far. A batch follows from those before it, so resuming is exact."""

    def __init__(self, tokenizer: Any, windows: int, length: int) -> None:
        self._tokenizer, self._length, self.steps = tokenizer, length, windows
        self.lines: list[str] = []  # of JSON
        self.steps_done = 0  # the windows that they fill
        self._begun = 0
        self._used = 0  # the lines in those windows

    def write(
        self,
        dialogue: Dialogue,
        prompts: Sequence[str],
        batch_size: int,
        seed: int,
        supervisor: Supervisor,
    ) -> None:
        """Fill the windows with conversations, which begin with the `prompts` if there are any."""
        supervisor.resume(self)
        while (missing := self.steps - self.steps_done) > 0:
            per_window = (self._begun + 1) / (self.steps_done + 1)
            count = min(batch_size, max(LEAST_BATCH, math.ceil(per_window * missing)))
            numbers = range(self._begun, self._begun + count)
            if not (written := dialogue.write([_begin(n, prompts, seed) for n in numbers])):
                raise GsqflowError(
                    "The model's chat template refuses what the model writes. Name a "
                    "`self_chat.server`, which parses that, or another `source`."
                )
            self.lines += [json.dumps(chat.record(), ensure_ascii=False) for chat in written]
            unused = iter(self.lines[self._used :])
            for _ in windows_of(unused, self._tokenizer, self._length):
                self.steps_done += 1
                self._used = len(self.lines) - length_hint(unused)
            self._begun += count
            supervisor.report(min(self.steps_done, self.steps), self.steps)
            supervisor.after_step(self)

    @property
    def data(self) -> bytes:
        return "".join(f"{line}\n" for line in self.lines).encode(errors="replace")

    def gather(self) -> dict[str, Tensor]:
        lines = torch.from_numpy(np.frombuffer(self.data, np.uint8).copy())
        counts = {"steps_done": self.steps_done, "begun": self._begun, "used": self._used}
        return {"lines": lines} | {name: torch.tensor(count) for name, count in counts.items()}

    def own_parts(self) -> dict[str, Tensor]:
        return {}

    def restore(self, saved: Mapping[str, Tensor], parts: Sequence[Mapping[str, Tensor]]) -> None:
        self.lines = lines_of(saved["lines"].numpy().tobytes())
        self.steps_done, self._begun = int(saved["steps_done"]), int(saved["begun"])
        self._used = int(saved["used"])


def lines_of(data: bytes) -> list[str]:
    return [line.decode() for line in data.splitlines()]


def _begin(number: int, prompts: Sequence[str], seed: int) -> Conversation:
    seed = derive_seed(seed, number)
    if prompts:
        return Conversation(Start("given", ""), seed, prompts[number % len(prompts)])
    return Conversation(start_of(number, seed), seed)
