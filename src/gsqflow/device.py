"""Choosing the device, and how much to give it at once."""

import ctypes
import gc
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import psutil
import torch

from gsqflow.errors import GsqflowError

# Fixed, not measured at run time: the batching decides the rounding, and so the bytes.
TOKENS_PER_PASS = {"cpu": 1024, "cuda": 16384}
_MATMUL_TYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
MOST_PASS_BYTES = 12 << 30
PEAK_OVER_SAVED = 1.25  # for the gradients that exist beside the saved activations


def choose_device(setting: str, index: int = 0) -> torch.device:
    if setting == "cpu" or not torch.cuda.is_available():
        if setting == "cuda":
            raise GsqflowError("The config says `device: cuda`, but torch finds no CUDA device.")
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # That would also fill every new tensor with NaN, which doubles the kernels' writes.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def set_cpu_precision(name: str) -> None:
    """Set the type of this process's matmuls on the CPU, before its threads start."""
    _MATMUL_TYPES["cpu"] = getattr(torch, name)
    # A sharp softmax is full of subnormal numbers, which slow Intel's matmuls many times over.
    torch.set_flush_denormal(True)


def matmul_type(device: torch.device) -> torch.dtype:
    return _MATMUL_TYPES[device.type]


def drift_type(device: torch.device) -> torch.dtype:
    """A GPU is quick enough in float32."""
    return matmul_type(device) if device.type == "cpu" else torch.float32


def block_precision(device: torch.device) -> AbstractContextManager[object]:
    """Run matmuls in the device's type. A cache of converted weights can't be part of a graph."""
    half = matmul_type(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=half, cache_enabled=False)


def pass_bytes(device: torch.device) -> int:
    """Return the memory for a training pass's activations. It is fixed for a kind of GPU."""
    return min(MOST_PASS_BYTES, torch.cuda.get_device_properties(device).total_memory // 6)


def micro_batch(
    batch: int, length: int, saved_bytes: Callable[[], float], device: torch.device
) -> int:
    """Return the sequences in a training pass, given what one saves for the backward pass."""
    if device.type == "cpu":
        return max(1, TOKENS_PER_PASS["cpu"] // length)
    return even_size(batch, int(pass_bytes(device) / (PEAK_OVER_SAVED * saved_bytes())))


def even_size(count: int, limit: int) -> int:
    """Return a size up to `limit` that divides `count`, unless that would halve it.

    Passes of one shape are compiled once.
    """
    limit = max(1, min(limit, count))
    return next((size for size in range(limit, limit // 2, -1) if count % size == 0), limit)


def passes(sequences: Sequence[int], length: int, device: torch.device) -> list[Sequence[int]]:
    """Split sequence numbers into the batches that go through a block together."""
    size = max(1, TOKENS_PER_PASS[device.type] // length)
    return [sequences[start : start + size] for start in range(0, len(sequences), size)]


def mark(device: torch.device) -> torch.cuda.Event | None:
    """Mark this point in a GPU's current stream. A thread that waits for it sleeps."""
    if device.type != "cuda":
        return None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event


def wait_for(event: torch.cuda.Event | None) -> None:
    if event is not None:
        event.synchronize()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def release_host_memory() -> None:
    """Hand freed memory back. Between layers, glibc's heap would otherwise grow with its gaps."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
