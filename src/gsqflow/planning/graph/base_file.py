"""The stages that get a converter's GGUF file of the model, and find the weights in it."""

from dataclasses import replace

from gsqflow.config.schema import PER_LAYER
from gsqflow.files import digest_of
from gsqflow.gguf import pinned_converter
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.result_files import BASE_GGUF, PLACES, TRIMMED_GGUF
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage, never
from gsqflow.planning.resolve.spec import Spec
from gsqflow.planning.resolve.table_choices import quantized_tables


class ConvertSettings(Settings):
    model: list[str]  # digests, of its weights and of its other files
    converter: str  # a digest of its code or its pin, and of the model's card
    name: str
    trust_remote_code: bool
    projector: bool  # whether to convert the vision tower too
    flags: list[str]  # further ones, for the language model


CONVERT = Stage(
    name="convert", settings=ConvertSettings, files=(BASE_GGUF,), uses_gpu=never, consumer="trim"
)


class MatchSettings(Settings):
    model: str
    extras: str  # the digest of the files by which the header is repaired
    base: list[str] = []  # the digests of its parts, unless a job makes it
    per_layer: bool = False  # whether that table must be found, which earlier results haven't done


MATCH = Stage(
    name="match",
    settings=MatchSettings,
    inputs=("convert",),
    files=(PLACES,),
    uses_gpu=never,
)
TRIM = Stage(
    name="trim",
    settings=Settings,
    inputs=("convert", "match"),
    files=(TRIMMED_GGUF,),
    uses_gpu=never,
)


# For the baselines of a run that rewrites the model. It does the work of `convert` and `match`.
ORIGINAL_GGUF = replace(
    CONVERT,
    name="original_gguf",
    job_names="rewrite/original",
    files=(BASE_GGUF, PLACES),
    consumer=None,
)


def original_jobs(base: dict[str, Job]) -> dict[str, Job]:
    """Return what stands in for `base_jobs` where the user's own model is needed."""
    if not base:
        return {}
    settings = base["convert"].settings.model_copy(update={"projector": False})
    job = make_job(ORIGINAL_GGUF, settings, name=ORIGINAL_GGUF.folders)
    return dict.fromkeys(("convert", "match"), job)


def read_of(base: dict[str, Job]) -> dict[str, Job]:
    """Return what later jobs read of `base_jobs`. To them, a trimmed file is the converter's."""
    return {"convert": base["trim"], "match": base["match"]} if "trim" in base else base


def base_jobs(spec: Spec) -> dict[str, Job]:
    """Return the jobs by their stages, or none if the run needs no converter's file."""
    config, model = spec.config, spec.model
    digests = list(map(spec.digest_of_file, spec.gguf_files))
    base = digests if config.gguf.base else []
    matching = MatchSettings(
        model=model.digest,
        extras=model.extras_digest,
        base=base,
        per_layer=PER_LAYER in quantized_tables(config, model.shape),
    )
    if config.gguf.base:
        return {"match": make_job(MATCH, matching)}
    if not config.gguf.converter:
        return {}
    if is_pinned := config.gguf.converter == pinned_converter.PINNED:
        digests.append(pinned_converter.PIN.sha256)
    settings = ConvertSettings(
        model=[model.digest, model.extras_digest],
        converter=digest_of(*digests),
        name=spec.model_name.rpartition("/")[2],
        trust_remote_code=config.trust_remote_code,
        projector=model.shape.family != model.shape.text_family,
        flags=pinned_converter.flags_for(model.shape.family) if is_pinned else [],
    )
    reads = {"convert": make_job(CONVERT, settings)}
    reads |= {"match": make_job(MATCH, matching, reads=reads)}
    return reads | {"trim": make_job(TRIM, Settings(), reads=reads)}
