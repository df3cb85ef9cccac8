"""The stages that train the whole quantized model against the original."""

from gsqflow.config.distill import Distill
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.packed import PackedModel
from gsqflow.planning.graph.result_files import LOSSES
from gsqflow.planning.graph.settings import Calibration, PackedLayers, Settings
from gsqflow.planning.graph.stage import Stage, whole_model_launch
from gsqflow.planning.graph.texts import calibration_of


class TeacherSettings(Settings):
    all_layers: bool


TEACHER = Stage(name="teacher", settings=TeacherSettings, inputs=("tokens",), consumer="distill")


class DistillSettings(PackedLayers):
    distill: Distill  # with `code_rate` and the warm-up filled in
    calibration: Calibration


DISTILL = Stage(
    name="distill",
    settings=DistillSettings,
    inputs=("packs", "tables", "tokens", "teacher"),
    files=(LOSSES,),
    launch=lambda _, config: whole_model_launch(config.distill, config),
    trains=True,
)


def distill_jobs(model: PackedModel) -> list[Job]:
    config, distill, jobs = model.spec.config, model.spec.config.distill, list[Job]()
    if not distill.steps:
        return []
    reads = {"tokens": model.tokens.get("distillation", model.tokens["calibration"])}
    if distill.teacher == "cached" and distill.losses.needs_teacher:
        caching = TeacherSettings(all_layers=bool(distill.losses.hidden))
        # Its result is large, so it waits until the layers' activations are gone.
        jobs.append(make_job(TEACHER, caching, reads=reads, after=tuple(model.packs.values())))
        reads = reads | {"teacher": jobs[0]}
    settings = DistillSettings(
        layers=model.layers,
        distill=distill.for_job(config.quant),
        calibration=calibration_of(model.tokens),
    )
    return [*jobs, model.job(DISTILL, settings, reads)]
