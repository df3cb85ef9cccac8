"""Writing conversations, a batch at a time, until they fill enough windows."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.log import logger
from gsqflow.methods.self_chat.dialogue import Conversation, Dialogue
from gsqflow.methods.self_chat.subjects import Start, start_of
from gsqflow.methods.self_chat.writers import Writer
from gsqflow.seeds import derive_seed
from gsqflow.text.chat import render_chat
from gsqflow.text.documents import record_passages
from gsqflow.text.windows import Window, cut_windows
from gsqflow.training.runtime import Supervisor

LEAST_BATCH = 8  # fewer would take about as long
FIRST_GUESS = 1.75  # conversations in a window. Spare ones cost less than a second batch
MOST_LOST = 0.75  # of LEAST_BATCH conversations or more
PARTS = 1000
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
        writer: Writer,
        prompts: Sequence[str],
        batch_size: int,
        seed: int,
        supervisor: Supervisor,
    ) -> None:
        """Fill the windows with conversations, which begin with the `prompts` if there are any."""
        supervisor.resume(self)
        losses, progress = _Losses(), _Progress(supervisor, self.steps)
        while (missing := self.steps - self.steps_done) > 0:
            per_window = (self._begun + FIRST_GUESS) / (self.steps_done + 1)
            count = min(batch_size, max(LEAST_BATCH, math.ceil(per_window * missing)))
            batch = [begin(self._begun + number, prompts, seed) for number in range(count)]
            # No conversation fills more than one window, and most fill about half of one.
            expected = min(missing, count / max(per_window, 2))
            dialogue.write(writer, batch, partial(progress.show, self.steps_done, expected))
            losses.note(batch)
            records = (chat.record() for chat in batch if not chat.fault)
            self.lines += [json.dumps(record, ensure_ascii=False) for record in records]
            unused = iter(self.lines[self._used :])
            for _ in windows_of(unused, self._tokenizer, self._length):
                self.steps_done += 1
                self._used = len(self.lines) - length_hint(unused)
            self._begun += count
            supervisor.after_step(self)
        if lost := self._begun - len(self.lines):
            logger.warning("%d of %d conversations failed, and were replaced.", lost, self._begun)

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


class _Losses:
    """Gives up once nearly all of the latest conversations have failed."""

    def __init__(self) -> None:
        self._latest: list[Conversation] = []

    def note(self, batch: Sequence[Conversation]) -> None:
        for chat in batch:
            if chat.fault:
                logger.info("A conversation on %s is left out: %s", chat.start.subject, chat.fault)
        self._latest += batch
        if (count := len(self._latest)) < LEAST_BATCH:
            return
        faults = Counter(chat.fault for chat in self._latest if chat.fault)
        self._latest = []
        if faults.total() > MOST_LOST * count:
            raise GsqflowError(
                f"`self_chat` gets nowhere: {faults.total()} of {count} conversations failed. "
                f"The commonest cause: {faults.most_common(1)[0][0]}"
            )


class _Progress:
    """Counts in parts of a window, since one batch can take many minutes."""

    def __init__(self, supervisor: Supervisor, windows: int) -> None:
        self._report, self._total, self._shown = supervisor.report, PARTS * windows, 0

    def show(self, filled: int, expected: float, share: float) -> None:
        """`share` is done of a batch that is `expected` to fill so many further windows."""
        self._shown = max(self._shown, int(PARTS * (filled + share * expected)))
        self._report(self._shown, self._total)


def lines_of(data: bytes) -> list[str]:
    return [line.decode() for line in data.splitlines()]


def begin(number: int, prompts: Sequence[str], seed: int) -> Conversation:
    seed = derive_seed(seed, number)
    if prompts:
        return Conversation(Start("given", ""), seed, prompts[number % len(prompts)])
    return Conversation(start_of(number, seed), seed)
