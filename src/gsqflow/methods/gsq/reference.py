"""The Gumbel step in plain autograd: the algorithm without any of the speed.

Each weight has a logit for each of a few candidate codes. A step draws Gumbel noise, blends the
candidates by a softmax into a soft code, and lets Lion move the logits and the scales against the
gradient of a loss. The temperature falls from step to step, and in the end the largest logit wins.

The tests hold every hand-written gradient to this one, and no run uses it. To try an idea in a
real run, change it here, have trainer.py make a `ReferenceLinear` in place of a `TrainedLinear`,
and set `cuda.kernels: plain`. lion-pytorch comes with the `dev` extra.
"""

from dataclasses import replace
from functools import reduce

import torch
from lion_pytorch import Lion
from torch import Tensor

from gsqflow.formats.grid import Candidates
from gsqflow.formats.weight import QuantizedWeight, storable_scales
from gsqflow.methods.gsq.logits import initial_logits
from gsqflow.methods.gsq.sampler import WEIGHT_DECAY
from gsqflow.methods.gsq.step import Step
from gsqflow.methods.gsq.trained_linear import BIAS_STEP, Engine, LinearInit
from gsqflow.training.lion import BETAS, LEAST_FRACTION


def soft_codes(
    logits: Tensor, candidates: Tensor, noise: Tensor, kappa: float, tau: float
) -> Tensor:
    """Return flat codes: the mean of the candidates under Gumbel-Softmax probabilities.

    `logits` and `noise` are `[candidates, vectors]`, and `candidates` adds the vectors' size as a
    last dimension. Outside a codebook, each weight is a vector of size one.
    """
    probabilities = torch.softmax((kappa * logits + noise) / tau, dim=0)
    return (probabilities.unsqueeze(-1) * candidates).sum(0).flatten()


class ReferenceLinear:
    """One matrix in training, with the methods that a trainer calls on a `TrainedLinear`."""

    def __init__(
        self, initial: QuantizedWeight, linear: LinearInit, engine: Engine, first: int = 0
    ) -> None:
        assert not engine.fused and engine.process_group.size == 1, "one process, without kernels"
        self.initial, self.linear = initial, linear

        # A code is the product of its factors. It has one, unless it is a mask times a sign.
        factors = initial_logits(
            initial.codes, linear.unrounded, linear.grid, linear.prior, slice(None)
        )
        self.logits = [factor.values.requires_grad_() for factor in factors]
        self.candidates = [_as_table(factor.candidates, factor.values) for factor in factors]

        # Lion's steps all have one size, so a scale moves in units of its initial magnitude.
        self.initial_scales = initial.scales.float()
        self.unit = self.initial_scales.abs() if linear.relative else 1.0
        self.scale_change = torch.zeros_like(self.initial_scales, requires_grad=True)
        # So does a group's bias, in a format that has one.
        self.shift = torch.zeros_like(self.initial_scales, requires_grad=linear.biases)
        self.shift_unit = BIAS_STEP * self.unit if linear.relative else 1.0

        groups = [
            {"params": self.logits, "weight_decay": WEIGHT_DECAY},
            {"params": [self.scale_change, self.shift], "weight_decay": 0.0},
        ]
        self.optimizer = Lion(groups, betas=BETAS)

    def sample(self, step: Step) -> Tensor:
        """Draw soft weights, which autograd can trace back to the logits and the scales."""
        factors = [
            soft_codes(logits, candidates, step.noise.draw(logits.shape), step.kappa, step.tau)
            for logits, candidates in zip(self.logits, self.candidates, strict=True)
        ]
        self.weights = self._quantized(factors, self._scales()).dequantize()
        return self.weights

    def accumulate(self, gradient: Tensor, step: Step) -> None:
        """Backpropagate the gradient of a loss by the last draw's weights."""
        self.weights.backward(gradient)

    def apply(self, step: Step) -> None:
        """Take one step of Lion on all that has been backpropagated."""
        logits, scales = self.optimizer.param_groups
        logits["lr"] = step.lr_fraction * self.linear.logit_lr
        scales["lr"] = step.lr_fraction * self.linear.scale_lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        if not self.linear.signed:  # the scales must stay positive
            self.scale_change.data.clamp_(
                min=(LEAST_FRACTION - 1) * self.initial_scales / self.unit
            )

    @torch.no_grad()
    def result(self) -> QuantizedWeight:
        """Return the candidates with the largest logits, and the scales as they are stored."""
        factors = [
            candidates.take_along_dim(logits.argmax(0).view(1, -1, 1), 0).flatten().to(torch.int8)
            for logits, candidates in zip(self.logits, self.candidates, strict=True)
        ]
        result = self._quantized(
            factors, storable_scales(self._scales(), self.initial.scales.dtype)
        )
        if result.min_scales is None:
            return result
        return replace(result, min_scales=storable_scales(result.min_scales, result.scales.dtype))

    def _scales(self) -> Tensor:
        return self.initial_scales + self.unit * self.scale_change

    def _quantized(self, factors: list[Tensor], scales: Tensor) -> QuantizedWeight:
        codes = reduce(torch.mul, factors).view(self.initial.shape)
        weight = replace(self.initial, codes=codes, scales=scales)
        if weight.min_scales is None:
            return weight
        # A GGUF block's minimums grow and shrink with its scale.
        grown = weight.min_scales * (scales / self.initial_scales)
        return replace(weight, min_scales=grown - self.shift_unit * self.shift)

    # The rest is only what a trainer needs besides.

    def update(self, gradient: Tensor, step: Step, lr_fraction: float | Tensor) -> None:
        self.accumulate(gradient, step)
        self.apply(step)

    def reduce_scatter(self, gradient: Tensor) -> Tensor:
        return gradient

    def state(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds: the parameters and their momenta."""
        state: dict[str, Tensor] = {}
        for number, parameter in enumerate([*self.logits, self.scale_change, self.shift]):
            momentum = self.optimizer.state[parameter].setdefault(
                "exp_avg", torch.zeros_like(parameter)
            )
            state |= {f"parameter_{number}": parameter, f"momentum_{number}": momentum}
        return state


def _as_table(candidates: Candidates, logits: Tensor) -> Tensor:
    """Spell out every candidate's codes, as `[candidates, vectors, size]`."""
    places = torch.zeros_like(logits[0], dtype=torch.long)
    table = torch.stack([candidates.pick(places + number) for number in range(len(candidates))])
    return table.view(*logits.shape, -1)
