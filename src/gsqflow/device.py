"""Choosing the device, and how much to give it at once."""

import ctypes
import gc
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import psutil
import torch

from gsqflow import machine
from gsqflow.errors import GsqflowError
from gsqflow.portions import (
    CPU_PORTIONS,
    PEAK_OVER_SAVED,
    USABLE_SHARE,
    Portions,
)

_MATMUL_TYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
_MEMORY_LIMITS: dict[torch.device, int] = {}


def choose_device(setting: str, index: int = 0) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        _refuse_unusable_gpu()
        if setting == "cuda":
            raise GsqflowError("The config says `device: cuda`, but torch finds no CUDA device.")
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # That would also fill every new tensor with NaN, which doubles the kernels' writes.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _refuse_unusable_gpu() -> None:
    gpu = machine.first_gpu()
    if not (name := gpu.name if gpu else machine.driver_fault()):
        return
    remedy = (
        f"This torch is built for CUDA {torch.version.cuda}. Update the driver, or install a "
        "build for an older CUDA"
        if torch.version.cuda
        else "This torch is built without CUDA. Install a build that has it"
    )
    raise GsqflowError(
        f"This machine has a GPU ({name}), but torch can't use it. {remedy}, or set `device: cpu`."
    )


def limit_gpu_memory(device: torch.device, limit: int | None) -> None:
    """Have this process treat its GPU as one of at most `limit` bytes."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        _MEMORY_LIMITS[device] = min(total, limit or total)
        torch.cuda.set_per_process_memory_fraction(_MEMORY_LIMITS[device] / total, device)


def gpu_memory(device: torch.device) -> int:
    return _MEMORY_LIMITS.get(device) or torch.cuda.get_device_properties(device).total_memory


def portions(device: torch.device) -> Portions:
    return Portions.of_gpu(gpu_memory(device)) if device.type == "cuda" else CPU_PORTIONS


def set_cpu_precision(name: str) -> None:
    """Set the type of this process's matmuls on the CPU, before its threads start."""
    if name == "auto":
        features = torch.cpu.get_capabilities()
        name = "bfloat16" if features.get("avx512_bf16") or features.get("amx_bf16") else "float32"
    _MATMUL_TYPES["cpu"] = getattr(torch, name)
    # A sharp softmax is full of subnormal numbers, which slow Intel's matmuls many times over.
    torch.set_flush_denormal(True)


def set_gpu_precision(name: str) -> None:
    _MATMUL_TYPES["cuda"] = torch.float32 if name == "float32" else torch.bfloat16


def matmul_type(device: torch.device) -> torch.dtype:
    return _MATMUL_TYPES[device.type]


def drift_type(device: torch.device) -> torch.dtype:
    """Return the type for the products that correct drift. A GPU is quick enough in float32."""
    return matmul_type(device) if device.type == "cpu" else torch.float32


def precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Run matmuls in `dtype`. Autocast's cache is off, since a CUDA graph can't hold it."""
    half = dtype == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=half, cache_enabled=False)


def block_precision(device: torch.device) -> AbstractContextManager[object]:
    return precision(device, matmul_type(device))


def inference_type(device: torch.device) -> torch.dtype:
    """Return the type of the matmuls in tasks and samples. A CPU's stay exact."""
    return matmul_type(device) if device.type == "cuda" else torch.float32


def windows_per_round(length: int, width: int, device: torch.device) -> int:
    """Return how many windows go through the blocks together."""
    return max(1, portions(device).round // (4 * length * width))


def micro_batch(
    batch: int, length: int, saved_bytes: Callable[[], float], device: torch.device
) -> int:
    """Return the sequences in a training pass, given what one saves for the backward pass."""
    if device.type == "cpu":
        return CPU_PORTIONS.windows_per_pass(length)
    fitting = portions(device).training_pass / (PEAK_OVER_SAVED * saved_bytes())
    return even_size(batch, int(fitting))


def even_size(count: int, limit: int) -> int:
    """Return a size up to `limit` that divides `count`, unless that would halve it.

    Passes of one shape are compiled once.
    """
    limit = max(1, min(limit, count))
    return next((size for size in range(limit, limit // 2, -1) if count % size == 0), limit)


def passes(sequences: Sequence[int], length: int, device: torch.device) -> list[Sequence[int]]:
    """Split sequence numbers into the batches that go through a block together."""
    size = portions(device).windows_per_pass(length)
    return [sequences[start : start + size] for start in range(0, len(sequences), size)]


def mark(device: torch.device) -> torch.cuda.Event | None:
    """Record an event in a GPU's current stream. A thread that waits for it sleeps."""
    if device.type != "cuda":
        return None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event


def wait_for(event: torch.cuda.Event | None) -> None:
    if event is not None:
        event.synchronize()


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    used = torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - used
    within_limit = int(USABLE_SHARE * gpu_memory(device)) - used
    return min(within_limit, torch.cuda.mem_get_info(device)[0] + cached)


def unused_bytes(device: torch.device) -> int:
    """Return what a GPU has had free even at this job's peak, less a portion for safety."""
    peak_over_now = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    return free_bytes(device) - peak_over_now - portions(device).training_pass // 2


def release_host_memory() -> None:
    """Hand freed memory back. Between layers, glibc's heap would otherwise grow with its gaps."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
