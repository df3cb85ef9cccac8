"""A check of a few seconds that the GPUs compute rightly, before hours are spent on them."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as distributed

from gsqflow.device import choose_device, matmul_type
from gsqflow.errors import GsqflowError
from gsqflow.jobs.meeting import BACKENDS, ENVIRONMENT
from gsqflow.log import logger
from gsqflow.methods.kernel_checks import TOLERANCE, cpu_kernel_errors, kernel_errors
from gsqflow.process_group import ProcessGroup
from gsqflow.training.triton_support import uses_triton

PATIENCE = timedelta(minutes=2)  # GPUs that can't reach each other would wait for ever
WITHOUT_KERNELS = "Set `cuda: {kernels: plain}` to run without the kernels."


def check_device(device: torch.device, kernels: str) -> dict[str, float]:
    """Return the relative error of each check, if all are small."""
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    try:
        cast = (matrix.to(device, matmul_type(device)) for matrix in (left, right))
        product = torch.mm(*cast).float().cpu()
    except RuntimeError as error:
        raise GsqflowError(f"The GPU can't multiply two matrices: {error}") from error
    errors = {"a matmul": float((product - left @ right).norm() / (left @ right).norm())}
    _require_small(errors, "Try another GPU, driver or build of torch.")
    if uses_triton(kernels, device):
        try:
            errors |= kernel_errors(device)
        except Exception as error:  # Triton's compiler and launcher have many kinds
            raise GsqflowError(
                f"A kernel failed on this GPU: {error}. {WITHOUT_KERNELS}"
            ) from error
        _require_small(errors, WITHOUT_KERNELS)
    elif device.type == "cpu":
        errors |= cpu_kernel_errors()
        _require_small(errors, "Try another version of numba.")
    logger.info("The GPU passed its check: %s", errors)
    return errors


def check_collective(group: ProcessGroup, device: torch.device) -> None:
    total = float(group.sum(torch.tensor(group.rank + 1.0, device=device)))
    if total != (expected := group.size * (group.size + 1) / 2):
        raise GsqflowError(f"A sum over {group.size} GPUs came to {total:g}, and not {expected:g}.")


def _require_small(errors: dict[str, float], remedy: str) -> None:
    for name, error in errors.items():
        if not error <= TOLERANCE:
            raise GsqflowError(f"On this device, {name} is wrong by {error:.0%}. {remedy}")


def _check_one(rank: int, size: int, kernels: str, folder: str) -> None:
    try:
        device = choose_device("cuda", rank)
        check_device(device, kernels)
        if rank < size and size > 1:
            store = distributed.FileStore(str(Path(folder) / "store"), size)
            distributed.init_process_group(
                BACKENDS[True], store=store, rank=rank, world_size=size, timeout=PATIENCE
            )
            check_collective(ProcessGroup(rank, size), device)
            distributed.destroy_process_group()
    except (GsqflowError, RuntimeError) as error:
        print(error, flush=True)
        sys.exit(1)


def main(count: int, size: int, kernels: str, folder: str) -> None:
    """Check `count` GPUs, of which `size` work together, and print what is wrong."""
    if count == 1:
        _check_one(0, size, kernels, folder)
    else:
        os.environ.update(ENVIRONMENT)
        torch.multiprocessing.spawn(_check_one, (size, kernels, folder), count)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4])
