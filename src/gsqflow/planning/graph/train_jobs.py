"""The jobs of `train`, and how all later ones come to take its result as the original."""

from collections.abc import Iterable
from dataclasses import replace

from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.text_keys import part_settings
from gsqflow.planning.graph.train import TRAIN, TRAIN_DATA, TRAINED
from gsqflow.planning.resolve.spec import Spec


def train_jobs(spec: Spec) -> list[Job]:
    """The first makes the data, and the last holds the model. None goes by the quantization."""
    if not (train := spec.config.train):
        return []
    jobs, curriculum = [_data_job(spec)], train.curriculum
    for stage in train.stages:
        settings = train.keyed(stage) | {
            "phase": str(stage),
            "init": train.init,
            "seed": spec.config.seed,
            "length": train.data.length,
            "dropped_steps": curriculum.dropped_in(stage) if curriculum else 0,
            "latents": curriculum.latents_in(stage) if curriculum else 0,
            "adds_tokens": stage == 1 and bool(train.latents),
            "by_accuracy": bool(curriculum),
        }
        reads = {"data": jobs[0]} | ({"earlier": jobs[-1]} if stage else {})
        jobs.append(make_job(TRAIN, settings, name=f"train/stage-{stage}", reads=reads))
    extras = {"extras": spec.model.extras_digest}
    return [*jobs, make_job(TRAINED, extras, name=TRAINED.folders, reads={"train": jobs[-1]})]


def _data_job(spec: Spec) -> Job:
    assert spec.config.train
    data = spec.config.train.data
    settings = {
        "model": spec.model.digest,
        "template": spec.model.template_digest,
        "seed": spec.config.seed,
        "length": data.length,
        "sequences": spec.config.train.sequences,
        "held_out": data.held_out,
        "test": data.test if spec.trains_on_examples else None,
        "parts": part_settings(spec, data.text) if data.text else [],
        "graphs": data.graphs and data.graphs.model_dump(),
    }
    return make_job(TRAIN_DATA, settings, name=TRAIN_DATA.folders)


def as_trained(spec: Spec, trained: Job) -> Spec:
    """Return the spec by which later jobs are keyed: they know the model by its training."""
    model = spec.model.model_copy(update={"digest": trained.reads["train"].key})
    return spec.model_copy(update={"model": model})


def after_training(jobs: Iterable[Job], trained: Job) -> list[Job]:
    """Have each job wait for the trained model, and be stale once training gives other bytes."""
    new: dict[Job, Job] = {}
    for job in jobs:
        new[job] = replace(
            job,
            reads={role: new.get(each, each) for role, each in job.reads.items()},
            after=(trained, *(new.get(each, each) for each in job.after)),
            depends=(trained.reads["train"], *(new.get(each, each) for each in job.depends)),
        )
    return list(new.values())
