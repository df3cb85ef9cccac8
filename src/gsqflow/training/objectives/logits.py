"""The last layer's error: the KL that it leaves behind the quantized head."""

import torch
from torch import Tensor

from gsqflow.device import block_precision
from gsqflow.models.block_model import BlockModel
from gsqflow.portions import PROFILES


def positions_per_slice(model: BlockModel) -> int:
    return max(1, PROFILES[model.device.type].layer_logits // int(model.config.vocab_size))


class LogitError:
    """The mean KL, from one slice's logits at a time. Both models must hold their heads."""

    def __init__(self, quantized: BlockModel, original: BlockModel) -> None:
        self._quantized, self._original = quantized, original

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        hidden, total = outputs.flatten(0, 1), outputs.new_zeros(())
        size = positions_per_slice(self._original)
        slices = hidden.split(size), targets.flatten(0, 1).split(size)
        for output, target in zip(*slices, strict=True):
            leaf = output.detach().requires_grad_(output.requires_grad)
            with block_precision(output.device):
                logits = self._quantized.logits(leaf[None])
                with torch.no_grad():
                    expected = self._original.logits(target[None].float())
            expected = expected.float().log_softmax(-1)
            actual, probabilities = logits.detach().float().log_softmax(-1), expected.exp()
            total = total + expected.sub_(actual).mul_(probabilities).sum()
            if output.requires_grad:
                grad_logits = actual.exp_().sub_(probabilities).to(logits.dtype)
                (gradient,) = torch.autograd.grad(logits, leaf, grad_logits)
                # This adds nothing to the value, and has the slice's gradient.
                total = total + ((output - output.detach()) * gradient).sum()
        return total / len(hidden)
