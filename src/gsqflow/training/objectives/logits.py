"""The last layer's error: the KL that it leaves behind the quantized head."""

import torch
from torch import Tensor

from gsqflow.models.block_model import BlockModel
from gsqflow.models.likely_tokens import logits_for, slices


class LogitError:
    """The mean KL among the tokens for which both models hold the rows of their heads."""

    def __init__(self, quantized: BlockModel, original: BlockModel) -> None:
        self._quantized, self._original = quantized, original

    def __call__(self, outputs: Tensor, targets: Tensor, *_shares: Tensor) -> Tensor:
        """The KL itself says how much each token matters, so it takes no shares."""
        total = outputs.new_zeros(())
        for output, target in zip(slices(outputs), slices(targets), strict=True):
            with torch.no_grad():
                expected = logits_for(self._original, target).float().log_softmax(-1)
            # Going back through each slice at once frees its logits before the next are made.
            leaf = output.detach().requires_grad_(output.requires_grad)
            logits = logits_for(self._quantized, leaf)
            actual, probabilities = logits.detach().float().log_softmax(-1), expected.exp()
            total = total + expected.sub_(actual).mul_(probabilities).sum()
            if output.requires_grad:
                grad_logits = actual.exp_().sub_(probabilities).to(logits.dtype)
                (gradient,) = torch.autograd.grad(logits, leaf, grad_logits)
                # This adds nothing to the value, and has the slice's gradient.
                total = total + ((output - output.detach()) * gradient).sum()
        return total / outputs.shape[:2].numel()
