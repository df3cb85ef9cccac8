"""A second's measurement of the device's matmuls, in a process of its own."""

import os
import subprocess
import sys
import time

from gsqflow.display import plain_errors
from gsqflow.errors import GsqflowError
from gsqflow.jobs.server import ENVIRONMENT
from gsqflow.planning.cost.speeds import Speed

SECONDS, LEAST_SECONDS = 0.5, 0.02  # for each type, and for one timing
SIZES = {"cpu": (1024, 2048), "cuda": (4096, 4096)}  # the tokens, and the width of a linear


def measure_speed(device: str, cpu_precision: str, threads: int) -> Speed:
    """This process must not take a GPU's memory, and may not have imported torch."""
    command = [sys.executable, "-P", "-m", __name__, device, cpu_precision, str(threads)]
    # With a job's environment, or one busy core makes the machine seem several times as slow.
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | os.environ)
    if done.returncode:
        raise GsqflowError(f"The device's speed can't be measured. {done.stderr.strip()[-1000:]}")
    return Speed.model_validate_json(done.stdout.splitlines()[-1])


def time_matmuls(device_name: str, cpu_precision: str, threads: int) -> Speed:
    """Time a linear as a block computes it."""
    import torch

    from gsqflow.device import choose_device, matmul_type, precision, set_cpu_precision
    from gsqflow.models.cpu_linear import speed_up_linears

    torch.set_num_threads(threads)
    set_cpu_precision(cpu_precision)
    device, (tokens, width) = choose_device(device_name), SIZES[device_name]

    @torch.no_grad()
    def flops(dtype: torch.dtype) -> float:
        linear = torch.nn.Linear(width, width, bias=False, device=device, dtype=dtype)
        inputs = torch.randn(tokens, width, device=device, dtype=dtype)
        if device.type == "cpu":
            speed_up_linears(linear)
        # The result is kept, so the turns of other programs on a CPU must not count.
        clock = time.thread_time if device.type == "cpu" else time.perf_counter

        def seconds_for(times: int) -> float:
            started = clock()
            with precision(device, dtype):
                for _ in range(times):
                    outputs = linear(inputs)
            outputs[0, 0].item()  # waits for a GPU
            return clock() - started

        seconds_for(1)  # the first call sets the library up
        times = 1
        while (seconds := seconds_for(times)) < LEAST_SECONDS:
            times *= 2
        # The quickest timing is the one that other programs have disturbed the least.
        least = min(seconds_for(times) for _ in range(max(2, round(SECONDS / seconds))))
        return 2 * tokens * width**2 * times / least

    by_type = {dtype: flops(dtype) for dtype in {matmul_type(device), torch.float32}}
    return Speed(flops=by_type[matmul_type(device)], float32_flops=by_type[torch.float32])


if __name__ == "__main__":
    with plain_errors():
        print(time_matmuls(sys.argv[1], sys.argv[2], int(sys.argv[3])).model_dump_json())
