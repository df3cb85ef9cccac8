"""Triton kernels for the Gumbel relaxation: one samples weights, and one trains their logits.

Noise is a function of the step's seed and a weight's number, so the second kernel draws it
again, and neither noise nor logit gradients are ever stored. Nothing is added atomically.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from gsqflow.formats.grid import Spaced
from gsqflow.methods.gsq.sampler import WEIGHT_DECAY, GumbelCodes
from gsqflow.methods.gsq.step import Step
from gsqflow.training.lion import BETAS

WEIGHTS_PER_PROGRAM = 512
LONGEST_SEGMENT = 128
_PHILOX_ROUNDS = tl.constexpr(7)  # the fewest that pass the BigCrush tests
_FIFTH_NUMBERS = tl.constexpr(1 << 60)  # far from those of any weight
_LN2 = tl.constexpr(math.log(2))
# Neither AMD's cards nor the interpreter have `fast_log2f`.
_HAS_FAST_LOG = tl.constexpr(not (torch.version.hip or triton.knobs.runtime.interpret))


@triton.jit
def tile(program, count, SEGMENT: tl.constexpr, SEGMENTS: tl.constexpr):
    """Return a program's segments, which each lie within one group, and their weights."""
    segments = program.to(tl.int64) * SEGMENTS + tl.arange(0, SEGMENTS)
    index = segments[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    return segments, index, index < count


@triton.jit
def _log2(values):
    """Use the GPU's approximation, as exact logarithms would nearly double the instructions."""
    if _HAS_FAST_LOG:
        return libdevice.fast_log2f(values)
    else:
        return tl.log2(values)


@triton.jit
def _gumbel(word):
    # 23 bits are the most for which float32 keeps the uniform value strictly below 1.
    uniform = ((word.to(tl.uint32, bitcast=True) >> 9).to(tl.float32) + 0.5) * 2.0**-23
    # The least true value is restored, since the approximation could give zero there.
    return -_log2(tl.maximum(-_log2(uniform) * _LN2, 2.0**-24)) * _LN2


@triton.jit
def gumbel_noise(seed, number):
    first, second, third, fourth = tl.randint4x(seed, number, _PHILOX_ROUNDS)
    return _gumbel(first), _gumbel(second), _gumbel(third), _gumbel(fourth)


@triton.jit
def fifth_noise(seed, number, CANDIDATES: tl.constexpr):
    if CANDIDATES > 4:
        return _gumbel(tl.randint(seed, number + _FIFTH_NUMBERS, _PHILOX_ROUNDS))
    else:
        return tl.zeros(number.shape, tl.float32)


@triton.jit
def load_logit(logits, index, inside, count, CANDIDATE: tl.constexpr, CANDIDATES: tl.constexpr):
    if CANDIDATE < CANDIDATES:
        plane = tl.full((), CANDIDATE, tl.int64) * count
        logit = tl.load(logits + plane + index, inside, 0.0).to(tl.float32)
    else:
        logit = tl.full(index.shape, float("-inf"), tl.float32)
    return logit


@triton.jit
def softmax(a, b, c, d, e, tau, CANDIDATES: tl.constexpr):
    """Return up to five probabilities, and the mean place among the candidates under them."""
    top = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
    if CANDIDATES > 4:
        top = tl.maximum(top, e)
    inverse_tau = 1.0 / (tau * _LN2)
    a, b = tl.exp2((a - top) * inverse_tau), tl.exp2((b - top) * inverse_tau)
    c, d = tl.exp2((c - top) * inverse_tau), tl.exp2((d - top) * inverse_tau)
    total = a + b + c + d
    if CANDIDATES > 4:
        e = tl.exp2((e - top) * inverse_tau)
        total += e
    normalizer = 1.0 / total
    place = b * normalizer + 2 * (c * normalizer) + 3 * (d * normalizer)
    if CANDIDATES > 4:
        place += 4 * (e * normalizer)
    return a * normalizer, b * normalizer, c * normalizer, d * normalizer, e * normalizer, place


@triton.jit
def _code(
    origins, index, inside, place, LOW: tl.constexpr, SPACING: tl.constexpr, SHIFTED: tl.constexpr
):
    """Return the soft code at a fractional `place` among the candidates."""
    code = LOW + SPACING * place
    if SHIFTED:
        code += tl.load(origins + index, inside, 0).to(tl.float32)
    return code


@triton.jit
def sample_kernel(
    weights, logits, origins, scales, values, seed, first, count, segments_per_group,
    CANDIDATES: tl.constexpr, LOW: tl.constexpr, SPACING: tl.constexpr, SHIFTED: tl.constexpr,
    SEGMENT: tl.constexpr, SEGMENTS: tl.constexpr,
):  # fmt: skip
    segments, index, inside = tile(tl.program_id(0), count, SEGMENT, SEGMENTS)
    kappa, tau = tl.load(values), tl.load(values + 1)
    n0, n1, n2, n3 = gumbel_noise(tl.load(seed), index + first)
    n4 = fifth_noise(tl.load(seed), index + first, CANDIDATES)
    place = softmax(
        n0 + kappa * load_logit(logits, index, inside, count, 0, CANDIDATES),
        n1 + kappa * load_logit(logits, index, inside, count, 1, CANDIDATES),
        n2 + kappa * load_logit(logits, index, inside, count, 2, CANDIDATES),
        n3 + kappa * load_logit(logits, index, inside, count, 3, CANDIDATES),
        n4 + kappa * load_logit(logits, index, inside, count, 4, CANDIDATES),
        tau,
        CANDIDATES,
    )[5]
    code = _code(origins, index, inside, place, LOW, SPACING, SHIFTED)
    scale = tl.load(scales + segments // segments_per_group, segments * SEGMENT < count, 0.0)
    tl.store(weights + index, code * scale[:, None], inside)


@triton.jit
def lion_update(
    logits, momenta, index, inside, count, logit, gradient, noise, lr,
    BETA1: tl.constexpr, BETA2: tl.constexpr, DECAY: tl.constexpr,
    CANDIDATE: tl.constexpr, CANDIDATES: tl.constexpr,
):  # fmt: skip
    if CANDIDATE < CANDIDATES:
        place = tl.full((), CANDIDATE, tl.int64) * count + index
        momentum = tl.load(momenta + place, inside, 0.0).to(tl.float32)
        if BETA1 is None:  # no step is taken, and `momenta` are sums of gradients
            tl.store(momenta + place, momentum + gradient, inside)
        else:
            blend = BETA1 * momentum + (1 - BETA1) * gradient
            step = tl.where(blend > 0, lr, tl.where(blend < 0, -lr, 0.0))
            logit = logit * (1 - lr * DECAY) - step
            if logits.dtype.element_ty == tl.bfloat16:  # as `round_stochastically` does
                dither = (noise.to(tl.int32, bitcast=True) * -1640531535 >> 16) & 0xFFFF
                bits = (logit.to(tl.int32, bitcast=True) + dither) & -0x10000
                logit = bits.to(tl.float32, bitcast=True)
            tl.store(logits + place, logit, inside)
            tl.store(momenta + place, BETA2 * momentum + (1 - BETA2) * gradient, inside)


@triton.jit
def update_kernel(
    sums, gradients, momenta, lr,
    logits, origins, scales, values, seed, first, count, segments_per_group,
    CANDIDATES: tl.constexpr, LOW: tl.constexpr, SPACING: tl.constexpr, SHIFTED: tl.constexpr,
    SEGMENT: tl.constexpr, SEGMENTS: tl.constexpr,
    BETA1: tl.constexpr, BETA2: tl.constexpr, DECAY: tl.constexpr,
):  # fmt: skip
    segments, index, inside = tile(tl.program_id(0), count, SEGMENT, SEGMENTS)
    kappa, tau, lr = tl.load(values), tl.load(values + 1), lr * tl.load(values + 2)
    n0, n1, n2, n3 = gumbel_noise(tl.load(seed), index + first)
    l0 = load_logit(logits, index, inside, count, 0, CANDIDATES)
    l1 = load_logit(logits, index, inside, count, 1, CANDIDATES)
    l2 = load_logit(logits, index, inside, count, 2, CANDIDATES)
    l3 = load_logit(logits, index, inside, count, 3, CANDIDATES)
    l4 = load_logit(logits, index, inside, count, 4, CANDIDATES)
    n4 = fifth_noise(tl.load(seed), index + first, CANDIDATES)
    p0, p1, p2, p3, p4, place = softmax(
        n0 + kappa * l0, n1 + kappa * l1, n2 + kappa * l2, n3 + kappa * l3, n4 + kappa * l4,
        tau, CANDIDATES,
    )  # fmt: skip

    gradient = tl.load(gradients + index, inside, 0.0).to(tl.float32)
    code = _code(origins, index, inside, place, LOW, SPACING, SHIFTED)
    used = segments * SEGMENT < count
    tl.store(sums + segments, tl.sum(code * gradient, 1), used)

    scale = tl.load(scales + segments // segments_per_group, used, 0.0)
    gain = gradient * (scale * (SPACING * kappa / tau))[:, None]
    g0, g1 = gain * p0 * -place, gain * p1 * (1 - place)
    g2, g3, g4 = gain * p2 * (2 - place), gain * p3 * (3 - place), gain * p4 * (4 - place)
    lion_update(
        logits, momenta, index, inside, count, l0, g0, n0, lr, BETA1, BETA2, DECAY, 0, CANDIDATES
    )
    lion_update(
        logits, momenta, index, inside, count, l1, g1, n1, lr, BETA1, BETA2, DECAY, 1, CANDIDATES
    )
    lion_update(
        logits, momenta, index, inside, count, l2, g2, n2, lr, BETA1, BETA2, DECAY, 2, CANDIDATES
    )
    lion_update(
        logits, momenta, index, inside, count, l3, g3, n3, lr, BETA1, BETA2, DECAY, 3, CANDIDATES
    )
    lion_update(
        logits, momenta, index, inside, count, l4, g4, n4, lr, BETA1, BETA2, DECAY, 4, CANDIDATES
    )


class FusedCodes(GumbelCodes):
    """Evenly spaced candidates in the two kernels, which keep nothing between them."""

    _sample_kernel, _update_kernel = sample_kernel, update_kernel

    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        weights = self.logits.new_empty(len(scales), self._place.group_size, dtype=dtype)
        self._launch(self._sample_kernel, [weights], scales, step)
        return weights

    def update(self, gradient: Tensor, scales: Tensor, step: Step, lr: float) -> Tensor:
        return self._backward(gradient, self.momentum, scales, step, lr, *BETAS, WEIGHT_DECAY)

    def accumulate(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        return self._backward(gradient, self._sums, scales, step, 0.0, None, None, None)

    def _backward(
        self, gradient: Tensor, momenta: Tensor, scales: Tensor, step: Step, lr: float, *lion: Any
    ) -> Tensor:
        """Return the scales' gradient. `lion` holds the last three arguments of the kernel."""
        sums = scales.new_empty(len(scales), self._place.group_size // self._segment)
        leading = [sums, gradient.contiguous(), momenta, lr]
        self._launch(self._update_kernel, leading, scales, step, *lion)
        return sums.sum(1) if sums.shape[1] > 1 else sums[:, 0]

    @property
    def _segment(self) -> int:
        """The weights over which the kernel itself adds up a scale's gradient."""
        return math.gcd(self._place.group_size, LONGEST_SEGMENT)

    def _launch(
        self, kernel: Any, leading: list[Any], scales: Tensor, step: Step, *lion: Any
    ) -> None:
        assert isinstance(self._candidates, Spaced)
        choices, origins = self._candidates.choices, self._candidates.origins
        place, segment, shifted = self._place, self._segment, origins is not None
        if count := self.logits.shape[1]:
            kernel[(triton.cdiv(count, WEIGHTS_PER_PROGRAM),)](
                *leading,
                *(self.logits, origins if shifted else self.logits, scales, step.values, step.seed),
                *(place.first + place.start, count, place.group_size // segment),
                *(len(choices), choices.start, choices.step, shifted),
                *(segment, WEIGHTS_PER_PROGRAM // segment, *lion),
            )
