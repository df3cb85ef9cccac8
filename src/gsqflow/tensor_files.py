"""The safetensors files inside results."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode
    # One metadata key only: several are written in an order that varies from run to run.
    save_file(
        {name: tensor.cpu().contiguous() for name, tensor in tensors.items()},
        path,
        {"format": "pt"},
    )
    path.chmod(mode)  # safetensors makes its files private, whatever the umask


def load_tensors(path: Path, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    return load_file(path, str(device))
