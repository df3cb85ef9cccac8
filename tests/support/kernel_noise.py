"""The noise that the kernels draw."""

import torch
import triton
import triton.language as tl

from gsqflow.methods.gsq.kernels import fifth_noise, gumbel_noise


@triton.jit
def _noise_kernel(noise, seed, first, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT).to(tl.int64)
    n0, n1, n2, n3 = gumbel_noise(tl.load(seed), index + first)
    tl.store(noise + index, n0)
    tl.store(noise + COUNT + index, n1)
    tl.store(noise + 2 * COUNT + index, n2)
    tl.store(noise + 3 * COUNT + index, n3)
    tl.store(noise + 4 * COUNT + index, fifth_noise(tl.load(seed), index + first, 5))


def kernel_noise(seed, count, first=0):
    noise = torch.empty(5, triton.next_power_of_2(count))
    _noise_kernel[(1,)](noise, torch.tensor([seed]), first, noise.shape[1])
    return noise[:, :count]
