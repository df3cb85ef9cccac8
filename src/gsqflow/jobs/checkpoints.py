"""Training state on disk, so that an interrupted job goes on where it was."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from gsqflow.files import digest_of, remove, replacing
from gsqflow.log import logger
from gsqflow.process_group import ProcessGroup
from gsqflow.tensor_files import load_tensors, save_tensors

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


@dataclass(frozen=True)
class CheckpointParts:
    """A file for each process, beside the checkpoint, which says by its step which ones count."""

    folder: Path
    input_digests: Mapping[str, str]
    process_group: ProcessGroup

    def save(self, step: int, tensors: dict[str, Tensor]) -> None:
        self._file(step, self.process_group.rank).save(tensors)

    def load(self, step: int, count: int) -> list[dict[str, Tensor]] | None:
        """Return all ranks' parts, memory-mapped, if all are whole. Every rank must call this."""
        files = [self._file(step, rank) for rank in range(count)]
        damaged = (files[rank].load() is None for rank in self.process_group.share(count))
        if self.process_group.any(any(damaged))[0]:
            logger.warning("%s lacks a part of the checkpoint; starting over.", self.folder)
            return None
        return [load_tensors(file.path) for file in files]

    def remove_all_but(self, step: int) -> None:
        for path in self.folder.glob("*"):
            if not path.name.startswith(f"{step}-"):
                remove(path)

    def _file(self, step: int, rank: int) -> CheckpointFile:
        return CheckpointFile(self.folder / f"{step}-{rank}.safetensors", self.input_digests)
