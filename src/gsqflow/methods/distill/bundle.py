"""Many tensors as one flat one, which is what FSDP shards, gathers and reduces best."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

ALIGNMENT = 8  # bytes, for the widest type


class Bundle:
    """The layout of float32 tensors, which keeps their gradients."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}

    @staticmethod
    def join(tensors: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([tensor.float().flatten() for tensor in tensors.values()])

    def split(self, flat: Tensor | None) -> dict[str, Tensor]:
        if flat is None:
            return {}
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return {n: x.view(shape) for (n, shape), x in zip(self._shapes.items(), parts, strict=True)}


class ByteBundle:
    """The layout of tensors of any types. Their bytes pass for float32, as FSDP needs."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._places: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}
        self._size = 0
        for name, tensor in tensors.items():
            place = slice(self._size, self._size + tensor.nbytes)
            self._places[name] = place, tensor.dtype, tensor.shape
            self._size += ALIGNMENT * math.ceil(tensor.nbytes / ALIGNMENT)

    def join(self, tensors: Mapping[str, Tensor], device: torch.device) -> Tensor:
        flat = torch.zeros(self._size // 4, device=device)
        for name, view in self.split(flat).items():
            view.copy_(tensors[name])
        return flat

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        data = flat.view(torch.uint8)
        return {
            n: data[at].view(dtype).view(shape) for n, (at, dtype, shape) in self._places.items()
        }
