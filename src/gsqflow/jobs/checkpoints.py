"""Training state on disk, so that an interrupted job goes on where it was."""

import hashlib
import logging
from collections.abc import Callable

import torch
from safetensors import SafetensorError
from torch import Tensor

from gsqflow.files import digest_of, replacing
from gsqflow.jobs.io import JobIO
from gsqflow.jobs.signals import Stopped
from gsqflow.tensor_files import load_tensors, save_tensors

logger = logging.getLogger(__name__)

FORMAT = 1


class Checkpoints:
    def __init__(self, job: JobIO) -> None:
        self._job = job
        self._path = job.layout.checkpoint(job.job)
        self._saved_at = job.seconds

    def load(self) -> dict[str, Tensor] | None:
        """Return the saved state, if it is whole and was made from the job's present inputs."""
        if not self._path.exists():
            return None
        try:
            state = load_tensors(self._path)
            usable = torch.equal(state.pop("checksum"), self._checksum(state))
        except (SafetensorError, KeyError):
            usable = False
        if not usable:
            logger.warning(
                "%s is damaged or was made from other inputs; starting over.", self._path
            )
            return None
        self._job.earlier_seconds = float(state["seconds"])
        self._saved_at = self._job.seconds
        return state

    def after_step(self, gather: Callable[[], dict[str, Tensor]]) -> None:
        """Save if it is time to. Save and stop if a signal has come, to any of the team."""
        job = self._job
        due = job.seconds - self._saved_at >= 60 * job.config.checkpoint_minutes
        due, stopping = job.process_group.any(due, job.signals.received)
        if due or stopping:
            state = gather() | {
                "format": torch.tensor(FORMAT),
                "seconds": torch.tensor(job.seconds),
            }
            if job.process_group.is_rank_zero:
                with replacing(self._path) as partial:
                    save_tensors(partial, state | {"checksum": self._checksum(state)})
            job.process_group.any(True)  # a process that left now would have the leader killed
            self._saved_at = job.seconds
            logger.info("Saved a checkpoint")
        if stopping:
            raise Stopped

    def _checksum(self, state: dict[str, Tensor]) -> Tensor:
        checksum = hashlib.sha256(digest_of(FORMAT, self._job.input_digests).encode())
        for name in sorted(state):
            checksum.update(state[name].cpu().flatten().view(torch.uint8).numpy().data)
        return torch.tensor(list(checksum.digest()), dtype=torch.uint8)
