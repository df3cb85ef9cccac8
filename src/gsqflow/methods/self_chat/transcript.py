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
    return cut_windows(passages, tokenizer, length, aligned=True)


class Transcript:
    """Each batch follows from those before it, so a resumed one has the same bytes."""

    def __init__(self, tokenizer: Any, windows: int, length: int) -> None:
        self._tokenizer, self._length, self.steps = tokenizer, length, windows
        self.lines: list[str] = []  # of JSON
        self.steps_done = 0  # the windows that they fill
        self._begun = 0
        self._used = 0  # the lines in those windows

    def write(
        self, dialogue: Dialogue, prompts: Sequence[str], most: int, seed: int, watcher: Supervisor
    ) -> None:
        """`most` conversations go in a batch. They begin with the `prompts`, if there are any."""
        watcher.resume(self)
        while (missing := self.steps - self.steps_done) > 0:
            each = (self._begun + 1) / (self.steps_done + 1)  # conversations for a window
            count = min(most, max(LEAST_BATCH, math.ceil(each * missing)))
            numbers = range(self._begun, self._begun + count)
            if not (written := dialogue.write([_begin(n, prompts, seed) for n in numbers])):
                raise GsqflowError(
                    "The model's chat template refuses what the model writes. Name a "
                    "`self_chat.server`, which parses that, or another `source`."
                )
            self.lines += [json.dumps(each.record(), ensure_ascii=False) for each in written]
            unused = iter(self.lines[self._used :])
            for _ in windows_of(unused, self._tokenizer, self._length):
                self.steps_done += 1
                self._used = len(self.lines) - length_hint(unused)
            self._begun += count
            watcher.report(min(self.steps_done, self.steps), self.steps)
            watcher.after_step(self)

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
    own = derive_seed(seed, number)
    if prompts:
        return Conversation(Start("given", ""), own, prompts[number % len(prompts)])
    return Conversation(start_of(number, own), own)
