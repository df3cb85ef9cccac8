"""A second's measurement of the device's matmuls. As a script, it prints their TFLOP/s."""

import sys
import time

import torch
from torch import nn

from gsqflow.device import block_precision, choose_device, set_cpu_precision
from gsqflow.display import plain_errors
from gsqflow.models.cpu_linear import speed_up_linears
from gsqflow.portions import PROFILES

SECONDS = 1.0
WIDEST = 4096  # a wider matrix is no quicker for each weight, and would only take longer


@torch.no_grad()
def measure_tflops(device: torch.device, width: int) -> float:
    """Time a linear of the model's width on one pass's tokens, as a block computes it."""
    width, tokens = min(width, WIDEST), PROFILES[device.type].tokens_per_pass
    linear = nn.Linear(width, width, bias=False, device=device)
    inputs = torch.randn(tokens, width, device=device)
    if device.type == "cpu":
        speed_up_linears(linear)

    def multiply(times: int) -> float:
        started = time.perf_counter()
        with block_precision(device):
            for _ in range(times):
                outputs = linear(inputs)
        outputs[0, 0].item()  # waits for a GPU
        return time.perf_counter() - started

    multiply(1)  # the first call sets the library up
    times = 1
    while (seconds := multiply(times)) < SECONDS / 2:
        times *= 2
    return 2 * tokens * width**2 * times / seconds / 1e12


def main(device: str, cpu_precision: str, threads: int, width: int) -> None:
    torch.set_num_threads(threads)
    set_cpu_precision(cpu_precision)
    with plain_errors():
        print(measure_tflops(choose_device(device), width))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
