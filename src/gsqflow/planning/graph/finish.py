"""The stages that export the model and score it."""

from dataclasses import replace

from gsqflow.config.evaluation import CALIBRATION
from gsqflow.config.schema import split_of
from gsqflow.export.declarations import EXPORTS, GGUF, GGUF_EXTRAS
from gsqflow.gguf import type_file
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.packed import PackedModel
from gsqflow.planning.graph.result_files import EXPERTS_TABLE, LAYERS_TABLE, METRICS, SAMPLES
from gsqflow.planning.graph.settings import Calibration, GgufSettings, PackedLayers, Settings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, Stage, never
from gsqflow.planning.graph.texts import calibration_of
from gsqflow.planning.resolve.gguf_plan import gguf_settings
from gsqflow.text.sources import text_name

SCORE = Stage(
    name="score",
    runs_apart=True,
    settings=PackedLayers,
    inputs=("packs", "tables", "tokens"),
    job_names=LAYER_FOLDERS,
)


class CompareSettings(PackedLayers):
    calibration: Calibration


COMPARE = Stage(name="compare", settings=CompareSettings, inputs=(*SCORE.inputs, "distill"))


class ExportSettings(PackedLayers):
    formats: list[str]
    extras: str  # the digest of the files that are copied
    trust_remote_code: bool
    gguf: GgufSettings
    target_size: int | None
    origin: list[str | None]  # what decides a GGUF file's licence and base model, but for a commit


EXPORT = Stage(
    name="export",
    version=3,
    mended="a file could hold local paths, lack end tokens, or be misread by an engine",
    settings=ExportSettings,
    inputs=("packs", "tables", "distill", "compare", "convert", "match"),
    files=(LAYERS_TABLE,),
    published=(
        *(export.path for export in EXPORTS.values()),
        *(GGUF_EXTRAS, type_file.NAME, LAYERS_TABLE, EXPERTS_TABLE),
    ),
    holds_a_model=True,
    uses_gpu=never,
)


class EvaluateSettings(Settings):
    text: str  # its name, which metrics.json states
    prompts: list[str]
    samples: bool
    replies: int
    precision: str
    texts: list[str]  # the names of the further ones
    calibration: Calibration


EVALUATE = Stage(
    name="evaluate",
    version=3,
    mended="an export that was too large or that failed its check was released",
    settings=EvaluateSettings,
    inputs=("export", "tokens", "texts", "training"),
    files=(METRICS, SAMPLES),
    published=(METRICS,),
)


def score_jobs(model: PackedModel) -> list[Job]:
    """Return those of `eval.every`. The last layer needs none, since `evaluate` follows."""
    every, packs, jobs = model.spec.config.eval.every, list(model.packs.items()), []
    for count in range(every, len(packs), every) if every else ():
        so_far = replace(model, packs=dict(packs[:count]))
        settings = PackedLayers(layers=so_far.layers)
        jobs.append(so_far.job(SCORE, settings, {"tokens": model.tokens["evaluation"]}))
    return jobs


def export_jobs(model: PackedModel, distill: Job | None, base: dict[str, Job]) -> list[Job]:
    """Return the export's job, behind the one that judges a refined file if there is such a file.

    `base` are the jobs that get the converter's file, by stage.
    """
    spec, config, jobs = model.spec, model.spec.config, []
    reads = {"distill": distill} if distill else {}
    if config.init_gguf:
        comparing = CompareSettings(layers=model.layers, calibration=calibration_of(model.tokens))
        jobs.append(model.job(COMPARE, comparing, {"tokens": model.tokens["calibration"]} | reads))
        reads["compare"] = jobs[0]
    gguf = gguf_settings(config, spec.model.shape) if GGUF.name in config.export else {}
    settings = ExportSettings(
        layers=model.layers,
        formats=config.export,
        extras=spec.model.extras_digest,
        trust_remote_code=config.trust_remote_code,
        gguf=GgufSettings(**gguf),
        target_size=config.target_bytes,
        origin=[spec.model.card_digest, config.card.base_model] if gguf else [],
    )
    return [*jobs, model.job(EXPORT, settings, reads | base)]


def evaluate_job(model: PackedModel, export: Job, training_data: Job | None) -> Job:
    config, tokens = model.spec.config, model.tokens
    texts = {name: tokens[split_of(name)] for name in config.eval.texts}
    if texts or config.eval.parts != config.data.parts:  # to hold the others' scores to this one's
        texts[CALIBRATION] = tokens["calibration"]
    settings = EvaluateSettings(
        text=text_name(config.eval),
        prompts=config.eval.prompts,
        samples=config.eval.samples,
        replies=config.eval.replies,
        precision=config.eval.precision,
        texts=list(texts),
        calibration=calibration_of(tokens),
    )
    reads = {"export": export, "tokens": tokens["evaluation"]}
    reads |= {f"texts/{name}": job for name, job in texts.items()}
    reads |= {"training": training_data} if training_data else {}
    return make_job(EVALUATE, settings, reads=reads)
