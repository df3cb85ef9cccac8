"""Choosing the device, and how much to give it at once."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager

import psutil
import torch

from gsqflow.errors import GsqflowError

# Fixed, not measured at run time: the batching decides the rounding, and so the bytes.
TOKENS_PER_PASS = {"cpu": 1024, "cuda": 16384}


def choose_device(setting: str) -> torch.device:
    if setting == "cpu" or not torch.cuda.is_available():
        if setting == "cuda":
            raise GsqflowError("The config says `device: cuda`, but torch finds no CUDA device.")
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    return torch.device("cuda")


def block_precision(device: torch.device) -> AbstractContextManager[object]:
    """Run matmuls in bfloat16 on a GPU. A CPU is several times faster in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def passes(sequences: Sequence[int], length: int, device: torch.device) -> list[Sequence[int]]:
    """Split sequence numbers into the batches that go through a block together."""
    size = max(1, TOKENS_PER_PASS[device.type] // length)
    return [sequences[start : start + size] for start in range(0, len(sequences), size)]


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available
