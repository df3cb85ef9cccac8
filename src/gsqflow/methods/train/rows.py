"""From examples to tokens, and from rows of tokens to a padded batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.questions import PLAIN_PROMPT
from gsqflow.evaluation.replies import question_tokens
from gsqflow.methods.train.examples import Example
from gsqflow.models.reasoning import Reasoning
from gsqflow.text.turns import Turns
from gsqflow.text.windows import Window

NO_LABEL = -100  # which torch's cross entropy leaves out
ENCODED_AT_ONCE = 1024


@dataclass(frozen=True)
class Row:
    tokens: list[int]
    labels: list[int]  # each token itself, if the loss covers it
    reply_at: int = 0  # a batch's rows are lined up here, and so are their latents

    @property
    def labelled(self) -> int:
        """The number of labels that count. Nothing predicts the first token."""
        return len(self.labels) - 1 - self.labels[1:].count(NO_LABEL)

    def padded(self, length: int) -> np.ndarray:
        """Return the tokens and the labels, as they are stored."""
        gap = length - len(self.tokens)
        return np.array([self.tokens + [0] * gap, self.labels + [NO_LABEL] * gap], np.int32)

    def trimmed(self) -> "Row":
        """Drop what follows the last label, since it can't affect the loss."""
        end = 1 + max(place for place, label in enumerate(self.labels) if label != NO_LABEL)
        return Row(self.tokens[:end], self.labels[:end], self.reply_at)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    labels: Tensor
    mask: Tensor

    @classmethod
    def of(cls, rows: Sequence[Row], device: torch.device) -> "Batch":
        reply_at = max(row.reply_at for row in rows)
        length = reply_at + max(len(row.tokens) - row.reply_at for row in rows)
        tokens, mask = (np.zeros((len(rows), length), np.int64) for _ in range(2))
        labels = np.full_like(tokens, NO_LABEL)
        for number, row in enumerate(rows):
            start = reply_at - row.reply_at
            place = number, slice(start, start + len(row.tokens))
            tokens[place], mask[place] = row.tokens, 1
            labels[number, start + 1 : start + len(row.tokens)] = row.labels[1:]
        return cls(*(torch.from_numpy(each).to(device) for each in (tokens, labels, mask)))

    def inputs(self) -> dict[str, Tensor]:
        """Return the model's arguments, in which padding is hidden and takes no positions."""
        if self.mask.all():
            return {"input_ids": self.tokens}
        positions = (self.mask.cumsum(1) - 1).clamp_min(0)
        return {"input_ids": self.tokens, "attention_mask": self.mask, "position_ids": positions}


@dataclass(frozen=True)
class Encoder:
    """Writes examples as a model that reasons so sees them."""

    tokenizer: Any
    reasoning: Reasoning

    def prompts(self, questions: Sequence[str]) -> list[list[int]]:
        """Return each question's tokens with the latents after them."""
        if self.tokenizer.chat_template:
            asked = [question_tokens(self.tokenizer, question) for question in questions]
        else:
            asked = self._encoded([PLAIN_PROMPT.format(question) for question in questions], True)
        return [[*tokens, *self.reasoning.thoughts] for tokens in asked]

    def rows(self, examples: Sequence[Example]) -> list[Row]:
        end, space = self._end, "" if self.tokenizer.chat_template else " "
        texts = [space + example.reply(self.reasoning.dropped_steps) for example in examples]
        prompts = self.prompts([example.question for example in examples])
        return [
            Row([*prompt, *reply, end], [*[NO_LABEL] * len(prompt), *reply, end], len(prompt))
            for prompt, reply in zip(prompts, self._encoded(texts, False), strict=True)
        ]

    @cached_property
    def _end(self) -> int:
        """The token that ends an answer, which under a template may not be that of a text."""
        of_turn = Turns(self.tokenizer).end_token() if self.tokenizer.chat_template else None
        if (end := self.tokenizer.eos_token_id if of_turn is None else of_turn) is None:
            raise GsqflowError("The tokenizer has no end token, with which an answer could end.")
        return end

    def _encoded(self, texts: list[str], with_start: bool) -> list[list[int]]:
        options = {"return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, add_special_tokens=with_start, **options).input_ids


def answered_within(examples: Iterable[Example], encoder: Encoder, length: int) -> list[Example]:
    """Return the examples whose answers begin within `length` tokens."""
    kept, remaining = list[Example](), iter(examples)
    while some := list(islice(remaining, ENCODED_AT_ONCE)):
        prompts = encoder.prompts([example.question for example in some])
        kept += (each for each, prompt in zip(some, prompts, strict=True) if len(prompt) < length)
    return kept


def example_windows(examples: Sequence[Example], encoder: Encoder, length: int) -> Iterator[Window]:
    """Yield windows without end, each opened by one example, of which only the reply is scored.

    Further examples fill a window up. They get no latents, which would each take another pass.
    """
    written = Encoder(encoder.tokenizer, Reasoning())
    fillers = cycle(reversed(examples))
    for number in count():
        (row,) = encoder.rows([examples[number % len(examples)]])
        tokens = list(row.tokens)
        while len(tokens) < length:
            tokens += written.rows([next(fillers)])[0].tokens
        unscored = np.ones(length, bool)
        unscored[row.reply_at : len(row.tokens)] = False
        yield Window(np.array(tokens[:length], np.int32), unscored=unscored)
