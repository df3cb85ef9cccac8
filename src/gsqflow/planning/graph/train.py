"""The stages that train the model before it is quantized."""

from collections.abc import Iterable
from dataclasses import replace

from gsqflow.config.train import Graphs, Optimizing, Train
from gsqflow.planning.graph.job import Job, changed, make_job
from gsqflow.planning.graph.result_files import LOSSES, TRAINED_MODEL
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage, never, whole_model_launch
from gsqflow.planning.graph.texts import TextPart, text_parts
from gsqflow.planning.resolve.spec import Spec


class TrainDataSettings(Settings):
    model: str
    template: str | None
    seed: int
    length: int
    sequences: int
    held_out: int
    test: int | None  # of examples; text has none
    parts: list[TextPart]
    graphs: Graphs | None


TRAIN_DATA = Stage(
    name="train_data",
    settings=TrainDataSettings,
    job_names="train/data",
    uses_gpu=never,
    reads_text=True,
)


class TrainSettings(Settings):
    optimizing: Optimizing
    phase: str  # the curriculum's stage
    init: str
    seed: int
    length: int
    dropped_steps: int | None
    latents: int
    adds_tokens: bool
    by_accuracy: bool  # or else the held-out loss decides which step is kept


TRAIN = Stage(
    name="train",
    settings=TrainSettings,
    inputs=("data", "earlier"),
    job_names="train/stage-*",
    files=(LOSSES,),
    launch=lambda _, config: whole_model_launch(config.train, config),
    trains=True,
    holds_a_model=True,
)


class TrainedSettings(Settings):
    extras: str  # the digest of the source's files that are copied, such as its licence


TRAINED = Stage(
    name="trained",
    settings=TrainedSettings,
    inputs=("train",),
    job_names="train/result",
    published=(TRAINED_MODEL,),
    holds_a_model=True,
    uses_gpu=never,
)


def train_jobs(spec: Spec) -> list[Job]:
    """The first makes the data, and the last holds the model. None goes by the quantization."""
    if not (train := spec.config.train):
        return []
    jobs, curriculum = [_data_job(spec, train)], train.curriculum
    for stage in train.stages:
        settings = TrainSettings(
            optimizing=train.optimizing(stage).as_keyed(),
            phase=str(stage),
            init=train.init,
            seed=spec.config.seed,
            length=train.data.length,
            dropped_steps=curriculum.dropped_in(stage) if curriculum else 0,
            latents=curriculum.latents_in(stage) if curriculum else 0,
            adds_tokens=stage == 1 and bool(train.latents),
            by_accuracy=bool(curriculum),
        )
        reads = {"data": jobs[0]} | ({"earlier": jobs[-1]} if stage else {})
        jobs.append(make_job(TRAIN, settings, name=f"train/stage-{stage}", reads=reads))
    extras = TrainedSettings(extras=spec.model.extras_digest)
    return [*jobs, make_job(TRAINED, extras, name=TRAINED.folders, reads={"train": jobs[-1]})]


def _data_job(spec: Spec, train: Train) -> Job:
    data = train.data
    settings = TrainDataSettings(
        model=spec.model.digest,
        template=spec.model.template_digest,
        seed=spec.config.seed,
        length=data.length,
        sequences=train.sequences,
        held_out=data.held_out,
        test=data.test if spec.trains_on_examples else None,
        parts=text_parts(spec, data.text) if data.text else [],
        graphs=data.graphs,
    )
    return make_job(TRAIN_DATA, settings, name=TRAIN_DATA.folders)


def as_trained(spec: Spec, trained: Job) -> Spec:
    """Return the spec by which later jobs are keyed: they know the model by its training."""
    model = spec.model.model_copy(update={"digest": trained.reads["train"].key})
    return spec.model_copy(update={"model": model})


def after_training(jobs: Iterable[Job], trained: Job) -> list[Job]:
    """Have each job wait for the trained model, and be stale once training gives other bytes."""

    def waiting(job: Job) -> Job:
        depends = (trained.reads["train"], *job.depends)
        return replace(job, after=(trained, *job.after), depends=depends)

    return changed(jobs, waiting)
