"""The distillation loss. Logits are far wider than hidden states, so they are taken in chunks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import mse_loss, nll_loss

from gsqflow.config.distill import Losses
from gsqflow.models.block_model import BlockModel
from gsqflow.portions import PROFILES

NO_LABEL = -100  # which torch's `nll_loss` leaves out


class DistillationLoss:
    def __init__(self, student: BlockModel, teacher: BlockModel, weights: Losses) -> None:
        """Both models must hold their heads."""
        self._student, self._teacher, self._weights = student, teacher, weights

    def __call__(
        self, outputs: Sequence[Tensor], targets: Sequence[Tensor], tokens: Tensor
    ) -> Tensor:
        """Return the mean over tokens, given the student's and the teacher's layers' outputs."""
        last = outputs[-1]
        loss, gradient = self._by_logits(last.detach(), targets[-1] if targets else None, tokens)
        # A term that is zero and has that gradient, so that no chunk's logits are kept.
        loss = loss + ((last - last.detach()) * gradient).sum()
        if self._weights.hidden:
            errors = (mse_loss(*pair) for pair in zip(outputs, targets, strict=True))
            loss = loss + self._weights.hidden * sum(errors)
        return loss

    def _by_logits(
        self, hidden: Tensor, target: Tensor | None, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the losses of the logits, and their gradient by `hidden`."""
        weights, rows = self._weights, hidden.flatten(0, 1)
        labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=NO_LABEL).flatten()
        total, gradient = hidden.new_zeros(()), torch.zeros_like(rows)
        vocabulary = self._student.config.vocab_size
        size = max(1, PROFILES[hidden.device.type].distilled_logits // vocabulary)
        if not (weights.kl or weights.next_token):
            return total, gradient.view_as(hidden)
        for start in range(0, len(rows), size):
            part, loss = slice(start, start + size), hidden.new_zeros(())
            leaf = rows[part].requires_grad_()
            actual = _log_probabilities(self._student, leaf)
            if weights.kl:
                assert target is not None
                with torch.no_grad():
                    expected = _log_probabilities(self._teacher, target.flatten(0, 1)[part])
                    probabilities = expected.exp()
                loss = loss + weights.kl / len(rows) * ((expected - actual) * probabilities).sum()
            if weights.next_token:
                summed = nll_loss(actual, labels[part], ignore_index=NO_LABEL, reduction="sum")
                loss = loss + weights.next_token / tokens[:, 1:].numel() * summed
            if loss.requires_grad:
                (gradient[part],) = torch.autograd.grad(loss, leaf)
            total += loss.detach()
        return total, gradient.view_as(hidden)


def _log_probabilities(model: BlockModel, rows: Tensor) -> Tensor:
    return model.logits(rows.unsqueeze(0))[0].float().log_softmax(-1)
