"""Training state on disk, so that an interrupted job goes on where it was."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from gsqflow.files import digest_of, replacing
from gsqflow.tensor_files import load_tensors, save_tensors

logger = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class CheckpointFile:
    path: Path
    input_digests: Mapping[str, str]

    def load(self) -> dict[str, Tensor] | None:
        """Return the saved state, if it is whole and was made from the job's present inputs."""
        if not self.path.exists():
            return None
        try:
            saved = load_tensors(self.path)
            if torch.equal(saved.pop("checksum"), self._checksum(saved)):
                return saved
        except (SafetensorError, KeyError):
            pass
        logger.warning("%s is damaged or was made from other inputs; starting over.", self.path)
        return None

    def save(self, saved: dict[str, Tensor]) -> None:
        saved = saved | {"format": torch.tensor(FORMAT)}
        with replacing(self.path) as partial:
            save_tensors(partial, saved | {"checksum": self._checksum(saved)})

    def _checksum(self, saved: dict[str, Tensor]) -> Tensor:
        checksum = hashlib.sha256(digest_of(FORMAT, self.input_digests).encode())
        for name in sorted(saved):
            checksum.update(saved[name].cpu().flatten().view(torch.uint8).numpy().data)
        return torch.tensor(list(checksum.digest()), dtype=torch.uint8)
