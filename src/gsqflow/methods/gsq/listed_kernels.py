"""The kernels of kernels.py for listed candidates, with one logit for each candidate vector."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gsqflow.formats.grid import Listed
from gsqflow.methods.gsq.kernels import (
    WEIGHTS_PER_PROGRAM,
    FusedCodes,
    gumbel_noise,
    lion_update,
    load_logit,
    softmax,
)
from gsqflow.methods.gsq.step import Step


@triton.jit
def _choice(choices, vector, place, count, N: tl.constexpr, CANDIDATES: tl.constexpr, SIZE):
    if N < CANDIDATES:
        return tl.load(choices + (N * SIZE + place) * count + vector, vector < count, 0).to(
            tl.float32
        )
    else:
        return tl.zeros_like(place + vector).to(tl.float32)


@triton.jit
def sample_kernel(
    weights, logits, choices, scales, values, seed, first, count, vectors_per_group,
    CANDIDATES: tl.constexpr, SIZE: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    place, inside = tl.arange(0, SIZE)[None, :].to(tl.int64), vector < count
    kappa, tau = tl.load(values), tl.load(values + 1)
    n0, n1, n2, n3 = gumbel_noise(tl.load(seed), vector + first)
    p0, p1, p2, p3, _, _ = softmax(
        n0 + kappa * load_logit(logits, vector, inside, count, 0, CANDIDATES),
        n1 + kappa * load_logit(logits, vector, inside, count, 1, CANDIDATES),
        n2 + kappa * load_logit(logits, vector, inside, count, 2, CANDIDATES),
        n3 + kappa * load_logit(logits, vector, inside, count, 3, CANDIDATES),
        n3, tau, CANDIDATES,
    )  # fmt: skip
    code = p0 * _choice(choices, vector, place, count, 0, CANDIDATES, SIZE)
    code += p1 * _choice(choices, vector, place, count, 1, CANDIDATES, SIZE)
    code += p2 * _choice(choices, vector, place, count, 2, CANDIDATES, SIZE)
    code += p3 * _choice(choices, vector, place, count, 3, CANDIDATES, SIZE)
    scale = tl.load(scales + vector // vectors_per_group, inside, 0.0)
    tl.store(weights + vector * SIZE + place, code * scale, inside)


@triton.jit
def update_kernel(
    sums, gradients, momenta, lr,
    logits, choices, scales, values, seed, first, count, vectors_per_group,
    CANDIDATES: tl.constexpr, SIZE: tl.constexpr, VECTORS: tl.constexpr,
    BETA1: tl.constexpr, BETA2: tl.constexpr, DECAY: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    place, inside = tl.arange(0, SIZE)[None, :].to(tl.int64), vector < count
    kappa, tau, lr = tl.load(values), tl.load(values + 1), lr * tl.load(values + 2)
    n0, n1, n2, n3 = gumbel_noise(tl.load(seed), vector + first)
    l0 = load_logit(logits, vector, inside, count, 0, CANDIDATES)
    l1 = load_logit(logits, vector, inside, count, 1, CANDIDATES)
    l2 = load_logit(logits, vector, inside, count, 2, CANDIDATES)
    l3 = load_logit(logits, vector, inside, count, 3, CANDIDATES)
    p0, p1, p2, p3, _, _ = softmax(
        n0 + kappa * l0, n1 + kappa * l1, n2 + kappa * l2, n3 + kappa * l3, n3, tau, CANDIDATES
    )

    # How far each candidate reaches along the gradient, and how far their blend does.
    gradient = tl.load(gradients + vector * SIZE + place, inside, 0.0).to(tl.float32)
    a0 = tl.sum(gradient * _choice(choices, vector, place, count, 0, CANDIDATES, SIZE), 1)[:, None]
    a1 = tl.sum(gradient * _choice(choices, vector, place, count, 1, CANDIDATES, SIZE), 1)[:, None]
    a2 = tl.sum(gradient * _choice(choices, vector, place, count, 2, CANDIDATES, SIZE), 1)[:, None]
    a3 = tl.sum(gradient * _choice(choices, vector, place, count, 3, CANDIDATES, SIZE), 1)[:, None]
    blend = p0 * a0 + p1 * a1 + p2 * a2 + p3 * a3
    tl.store(sums + vector, blend, inside)

    gain = tl.load(scales + vector // vectors_per_group, inside, 0.0) * (kappa / tau)
    g0, g1 = gain * p0 * (a0 - blend), gain * p1 * (a1 - blend)
    g2, g3 = gain * p2 * (a2 - blend), gain * p3 * (a3 - blend)
    state = logits, momenta, vector, inside, count
    lion_update(*state, l0, g0, n0, lr, BETA1, BETA2, DECAY, 0, CANDIDATES)
    lion_update(*state, l1, g1, n1, lr, BETA1, BETA2, DECAY, 1, CANDIDATES)
    lion_update(*state, l2, g2, n2, lr, BETA1, BETA2, DECAY, 2, CANDIDATES)
    lion_update(*state, l3, g3, n3, lr, BETA1, BETA2, DECAY, 3, CANDIDATES)


class FusedListedCodes(FusedCodes):
    """Up to four listed candidates in these kernels."""

    _sample_kernel, _update_kernel = sample_kernel, update_kernel

    @property
    def _segment(self) -> int:
        return self.vector

    def _launch(
        self, kernel: Any, leading: list[Any], scales: Tensor, step: Step, *lion: Any
    ) -> None:
        assert isinstance(self._candidates, Listed)
        choices, place = self._candidates.choices, self._place
        candidates, size, count = choices.shape
        per_program = WEIGHTS_PER_PROGRAM // min(size, 4)  # a vector for each thread
        if count:
            kernel[(triton.cdiv(count, per_program),)](
                *leading,
                *(self.logits, choices, scales, step.values, step.seed),
                *(place.first + place.start // size, count, place.group_size // size),
                *(candidates, size, per_program, *lion),
            )
