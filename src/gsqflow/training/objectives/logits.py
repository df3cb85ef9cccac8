"""The last layer's error: the KL that it leaves behind the quantized head."""

import torch
from torch import Tensor

from gsqflow.device import block_precision
from gsqflow.models.block_model import BlockModel
from gsqflow.portions import PROFILES


def positions_per_slice(model: BlockModel) -> int:
    return max(1, PROFILES[model.device.type].layer_logits // int(model.config.vocab_size))


class LogitError:
    """Both models must hold their heads. Only one slice's logits exist at a time."""

    def __init__(self, quantized: BlockModel, original: BlockModel) -> None:
        self._quantized, self._original = quantized, original

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        hidden, total = outputs.flatten(0, 1), outputs.new_zeros(())
        size = positions_per_slice(self._original)
        slices = (each.split(size) for each in (hidden, targets.flatten(0, 1)))
        for own, wanted in zip(*slices, strict=True):
            leaf = own.detach().requires_grad_(own.requires_grad)
            with block_precision(own.device):
                logits = self._quantized.logits(leaf[None])
                with torch.no_grad():
                    expected = self._original.logits(wanted[None].float())
            expected = expected.float().log_softmax(-1)
            actual, chances = logits.detach().float().log_softmax(-1), expected.exp()
            total = total + expected.sub_(actual).mul_(chances).sum()
            if own.requires_grad:
                grad_logits = actual.exp_().sub_(chances).to(logits.dtype)
                (gradient,) = torch.autograd.grad(logits, leaf, grad_logits)
                # This adds nothing to the value, and has the slice's gradient.
                total = total + ((own - own.detach()) * gradient).sum()
        return total / len(hidden)
