"""A run's results as tensors and pandas frames. Start from `gsqflow.open_run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from gsqflow.activations.sets import ActivationSet
from gsqflow.activations.stream import Stream
from gsqflow.config import allocation_file
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.export.csv_files import expert_rows, layer_rows
from gsqflow.formats.block import QuantizedBlock
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.methods import method_of
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.result_files import LOSSES, STATISTICS, distilled_folder
from gsqflow.planning.graph.selection import Selection, select
from gsqflow.store.metrics import TASK_COLUMNS, task_rows
from gsqflow.store.records import Record
from gsqflow.store.results import not_kept
from gsqflow.store.worklist import Worklist
from gsqflow.tensor_files import load_tensors


class Run:
    """A snapshot of the results. Files are checked against their records as they are opened."""

    def __init__(self, work: Worklist) -> None:
        self._plan, self._finished = work.plan, work.finished
        self._results, self._damage = work.results, work.damage

    @property
    def metrics(self) -> dict[str, Any]:
        return self.job_record(self._plan.jobs["evaluate"]).metrics

    @property
    def config(self) -> Config:
        """The run's config, with what a target chose in `allocation`, `formats` and the tables."""
        job = self._plan.jobs.get("allocate")
        if job is None or job not in self._finished:
            return self._plan.config
        path = self._results.require(job)[0] / allocation_file.NAME
        return self._plan.config.with_allocation(allocation_file.read_allocation(path))

    def jobs(self) -> pd.DataFrame:
        """One row per finished job, with its time and memory."""
        rows = [
            {"name": job.name, "stage": job.stage, "layer": job.layer} | record.usage.model_dump()
            for job, record in self._finished.items()
        ]
        return pd.DataFrame(rows)

    def layers(self) -> pd.DataFrame:
        """One row per packed layer, with the columns of layers.csv."""
        rows = layer_rows(self._pack_metrics())
        return pd.DataFrame(rows, columns=None if rows else ["layer"])

    def experts(self) -> pd.DataFrame:
        """One row per packed expert, with the number of tokens that its Hessians came from."""
        rows = expert_rows(self._pack_metrics())
        return pd.DataFrame(rows, columns=["layer", "expert", "tokens"])

    def tasks(self) -> pd.DataFrame:
        """One row per metric of each task, with the scores of the original and of the export."""
        return pd.DataFrame(task_rows(self._finished), columns=TASK_COLUMNS)

    def distillation(self) -> pd.DataFrame:
        """The training loss at each step, and the held-out loss where it was taken."""
        return self._curves(self._distill_job)

    def training(self, stage: int = 0) -> pd.DataFrame:
        """The same for a stage of `train`, with the held-out accuracy in a curriculum."""
        (job,) = select(self._plan, Selection(stage="train", phase=str(stage)))
        return self._curves(job)

    def losses(
        self, layer: int, shard: int | None = None, phase: str | None = None
    ) -> pd.DataFrame:
        """The training loss at each step, counted from 1, of the layer or one of its shards."""
        losses = self._training(layer, shard, phase)["training_loss"]
        return pd.DataFrame({"step": range(1, len(losses) + 1), "loss": losses.numpy()})

    def held_out_losses(
        self, layer: int, shard: int | None = None, phase: str | None = None
    ) -> pd.DataFrame:
        """The held-out loss of a soft draw and of the hard codes, at intervals of training."""
        rows = self._training(layer, shard, phase).get("held_out_loss", torch.zeros(0, 3))
        frame = pd.DataFrame(rows.double().numpy(), columns=["step", "soft", "hard"])
        return frame.astype({"step": int})

    def record(
        self, layer: int, stage: str, shard: int | None = None, phase: str | None = None
    ) -> Record:
        return self.job_record(self._plan.at(layer, stage, shard, phase))

    def job_record(self, job: Job) -> Record:
        if job not in self._finished:
            self._results.require(job)  # names the damage, if that is the reason
            raise GsqflowError(f"{job.name} is out of date. Run the pipeline again.")
        return self._finished[job]

    def tensors(
        self, layer: int, stage: str, shard: int | None = None, phase: str | None = None
    ) -> dict[str, Tensor]:
        """Every tensor in the result of one of a layer's stages, as stored."""
        stages = [name for name, each in STAGES.items() if each.holds_layer_tensors]
        if stage not in stages:
            raise GsqflowError(f"{stage} has no tensors; {', '.join(stages)} do.")
        job = self._plan.at(layer, stage, shard, phase)
        if stage != "hessian":
            return self._load(job)
        # Its other files are the ones that `gptq` has copied.
        if not (statistics := self._load(job, STATISTICS)):
            raise not_kept(self._folder(job), self.record(layer, stage, shard, phase))
        return statistics

    def block(
        self, layer: int, stage: str = "pack", shard: int | None = None, phase: str | None = None
    ) -> QuantizedBlock[Any]:
        """The weights after any of a layer's stages but `hessian`, or after `distill`."""
        stages = [*(name for name, each in STAGES.items() if each.holds_layer_weights), "distill"]
        if stage not in stages:
            raise GsqflowError(f"{stage} has no weights; {', '.join(stages)} do.")
        if stage not in ("pack", "distill"):
            return QuantizedBlock.from_tensors(self.tensors(layer, stage, shard, phase))
        packed = self.tensors(layer, "pack", shard, phase)
        if stage == "distill":
            packed |= self._load(self._distill_job, f"{distilled_folder(layer)}/")
        return QuantizedBlock.from_packed(packed)

    def tokens(self, split: str = "calibration") -> Tensor:
        """The `calibration`, `evaluation`, `evaluation-NAME` or `distillation` windows."""
        if f"tokens/{split}" not in self._plan.jobs:
            splits = self._plan.config.splits
            raise GsqflowError(f"The splits are {' and '.join(splits)}, not {split}.")
        return self._load(self._plan.jobs[f"tokens/{split}"])["tokens"]

    def streams(self, layer: int) -> tuple[str, ...]:
        """With `streams: 1`, the original stream ends at the first quantized layer."""
        behind_a_pack = any(job.stage == "pack" for job in self._plan.inputs_of(layer).depends)
        one = self._plan.config.streams == 1 and behind_a_pack
        return ("quantized",) if one else ("original", "quantized")

    def stream(self, layer: int, name: str = "quantized") -> Stream:
        """A layer's inputs on the `quantized` or `original` stream, read on demand."""
        job = self._plan.inputs_of(layer)
        if job in self._damage:
            raise GsqflowError(f"{self._damage[job]}. Run the pipeline again to rebuild it.")
        if job not in self._finished:
            raise GsqflowError(
                f"Layer {layer}'s inputs aren't on disk. Set `keep_activations: all` and run "
                "again to rebuild them; no layer is retrained."
            )
        if name not in self.streams(layer):
            raise GsqflowError(f"The streams are {' and '.join(self.streams(layer))}, not {name}.")
        folder, record = self._results.require(job)
        differ = record.metrics["streams"] == 2
        return getattr(ActivationSet(folder, layer, torch.device("cpu"), differ), name)

    def activations(
        self, layer: int, name: str = "quantized", sequences: Sequence[int] | None = None
    ) -> Tensor:
        """A layer's inputs as `[sequences, length, width]`, by default all of them."""
        stream = self.stream(layer, name)
        return stream.read(range(stream.shape[0]) if sequences is None else sequences)

    def _curves(self, job: Job) -> pd.DataFrame:
        tensors = self._losses(job)
        columns = {"loss": dict(enumerate(tensors["training_loss"].tolist(), 1))}
        steps, *scores = tensors["held_out_loss"].T.tolist()
        for name, values in zip(("held_out", "accuracy"), scores, strict=False):
            columns[name] = dict(zip(map(int, steps), values, strict=True))
        return pd.DataFrame(columns).sort_index().rename_axis("step").reset_index()

    def _training(self, layer: int, shard: int | None, phase: str | None) -> dict[str, Tensor]:
        own = method_of(self._plan.config).training.name
        stage = own if shard is None else "expert_gumbel"
        return self._losses(self._plan.at(layer, stage, shard, phase))

    def _losses(self, job: Job) -> dict[str, Tensor]:
        """These outlast the result's other files."""
        self.job_record(job)
        return load_tensors(self._results.require(job, only=LOSSES)[0] / LOSSES)

    @property
    def _distill_job(self) -> Job:
        return select(self._plan, Selection(stage="distill"))[0]

    def _pack_metrics(self) -> dict[int, dict[str, Any]]:
        packs = {layer: self._plan.at(layer, "pack") for layer in self._plan.layers}
        return {n: self._finished[job].metrics for n, job in packs.items() if job in self._finished}

    def _folder(self, job: Job) -> Path:
        self.job_record(job)
        return self._results.require(job)[0]

    def _load(self, job: Job, within: str = "") -> dict[str, Tensor]:
        folder, names = self._folder(job), self.job_record(job).files
        files = [load_tensors(folder / name) for name in names if name.startswith(within)]
        return {name: tensor for tensors in files for name, tensor in tensors.items()}
