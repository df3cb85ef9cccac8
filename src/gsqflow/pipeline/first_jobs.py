"""The jobs ahead of the first layer: the check of the model, the texts, and the choice of bits."""

from collections.abc import Collection, Mapping

from gsqflow.config.schema import Config
from gsqflow.pipeline.budget import has_free_groups, layer_bits
from gsqflow.pipeline.choice import LayerChoice, pattern_settings
from gsqflow.pipeline.job import Job, make_job, numbered
from gsqflow.pipeline.settings import Calibration
from gsqflow.pipeline.spec import Spec
from gsqflow.pipeline.stage import KeyedValues
from gsqflow.pipeline.stages.budget import ALLOCATE, PROBE
from gsqflow.pipeline.stages.prepare import CAPTURE, PREFLIGHT, TOKENIZE
from gsqflow.pipeline.text_keys import text_settings


def preflight_job(spec: Spec, layers: Collection[int]) -> Job:
    config = spec.config
    group_sizes = {str(n): config.recipe(n).quant.group_size for n in layers}
    # What is empty or off is left out, so that adding to this changes no earlier key.
    optional = config.model_dump(include={"include", "exclude"}, exclude_defaults=True) | {
        "trust_remote_code": config.trust_remote_code,
        "staged": [n for n in layers if config.recipe(n).phases == "staged"],
        "allocated": sorted({name for each in config.allocated.values() for name in each}),
        **_refined(spec),
        "tasks": {name: list(map(spec.digest_of_file, each)) for name, each in spec.tasks.items()},
        "exports_gguf": "gguf" in config.export,
    }
    stated = {key: value for key, value in optional.items() if value}
    return make_job(PREFLIGHT, {"model": spec.model.digest, "group_sizes": group_sizes} | stated)


def token_jobs(spec: Spec, preflight: Job) -> dict[str, Job]:
    """Return them by split. Each keeps clear of the text of those before it."""
    jobs: dict[str, Job] = {}
    for split, text in spec.config.splits.items():
        settings = text_settings(spec, text)
        settings |= {"split": split, "model": spec.model.digest, "seed": spec.config.seed}
        jobs[split] = make_job(
            TOKENIZE,
            settings,
            name=f"tokens/{split}",
            reads=dict(jobs),
            after=(preflight,),
            # Other evaluation text remakes these windows, and what follows only if they differ.
            lineage=jobs["calibration"].key if split == "distillation" else None,
        )
    return jobs


def calibration_of(tokens: Mapping[str, Job]) -> KeyedValues:
    """Return what later jobs inherit from the calibration windows."""
    return {name: tokens["calibration"].settings[name] for name in Calibration.model_fields}


def capture_job(spec: Spec, tokens: Mapping[str, Job]) -> Job:
    calibration, *others = tokens.values()
    # Waiting for the other texts finds their faults now, and not days later.
    return make_job(CAPTURE, _refined(spec), reads={"tokens": calibration}, after=tuple(others))


def allocation_jobs(
    spec: Spec, choices: Mapping[int, LayerChoice], tokens: Mapping[str, Job]
) -> list[Job]:
    """Return a probe for each layer, and last the job that chooses bits from what they measure."""
    config = spec.config
    linears = {layer: choice.linears for layer, choice in choices.items() if choice.linears}
    if not config.target_bits or not any(
        has_free_groups(config, *each) for each in linears.items()
    ):
        return []
    # The routed experts' bits follow from the target, and no probe goes by them.
    routed = spec.model.shape.experts
    table = {
        layer: {name: bits for name, bits in own.items() if not routed or name != routed.module}
        for layer, own in config.allocated.items()
    }
    probed = config.model_copy(update={"allocation": table})
    probes = {layer: _probe_job(probed, layer, tokens) for layer in linears}
    experts = {str(layer): each.experts.bits for layer, each in choices.items() if each.experts}
    settings = {"target_bits": config.target_bits, "expert_bits": experts}
    return [*probes.values(), make_job(ALLOCATE, settings, reads=numbered("probes", probes))]


def _probe_job(config: Config, layer: int, tokens: Mapping[str, Job]) -> Job:
    recipe = config.recipe(layer)
    settings = {
        "candidates": config.probe.bits,
        "sequences": min(config.probe.sequences, config.data.sequences),
        "windows": min(config.probe.windows, config.data.held_out),
        "fixed": layer_bits(config, layer),
        "limit_outliers": recipe.hessian.limit_outliers,
        **{key: value for key, value in recipe.quant.keyed().items() if key != "bits"},
        **recipe.gptq.keyed(),
        **pattern_settings(config, layer, with_bits=True),
    }
    return make_job(
        PROBE,
        settings,
        layer=layer,
        reads={"tokens": tokens["calibration"]},
        after=(tokens["evaluation"],),
        inherited={"calibration": calibration_of(tokens)},
    )


def _refined(spec: Spec) -> KeyedValues:
    name = spec.config.init_gguf
    return {"gguf": spec.digest_of_file(name)} if name else {}
