"""The jobs ahead of the first layer: its check, the texts, a target's choice, and the tables."""

from collections.abc import Collection, Mapping

from gsqflow.config.schema import EMBEDDING, HEAD, Config, split_of
from gsqflow.config.text import SELF_CHAT, TRAIN_EXAMPLES
from gsqflow.files import digest_of
from gsqflow.planning.graph import tables as stages
from gsqflow.planning.graph.allocation import ALLOCATE, MEASURE, PROBE
from gsqflow.planning.graph.base_file import CONVERT, MATCH
from gsqflow.planning.graph.job import Job, make_job, numbered
from gsqflow.planning.graph.prepare import CAPTURE, CONVERSE, PREFLIGHT, TOKENIZE
from gsqflow.planning.graph.settings import Calibration
from gsqflow.planning.graph.stage import KeyedValues
from gsqflow.planning.graph.text_keys import conversation_settings, text_settings
from gsqflow.planning.resolve.budget import has_free_groups, layer_bits
from gsqflow.planning.resolve.choice import LayerChoice, pattern_settings
from gsqflow.planning.resolve.gguf_plan import gguf_settings
from gsqflow.planning.resolve.spec import Spec
from gsqflow.planning.resolve.table_choices import quantized_tables


def base_jobs(spec: Spec) -> dict[str, Job]:
    """Return those that get the converter's file and find the weights in it, by their stages."""
    config, model = spec.config, spec.model
    digests = list(map(spec.digest_of_file, spec.gguf_files))
    if config.gguf.base:
        return {"match": make_job(MATCH, {"model": model.digest, "base": digests})}
    if not config.gguf.converter:
        return {}
    settings = {
        "model": [model.digest, model.extras_digest],
        "converter": digests[0],
        "name": spec.model_name.rpartition("/")[2],
        "trust_remote_code": config.trust_remote_code,
        "projector": model.shape.family != model.shape.text_family,
    }
    reads = {"convert": make_job(CONVERT, settings)}
    return reads | {"match": make_job(MATCH, {"model": model.digest}, reads=reads)}


def preflight_job(spec: Spec, layers: Collection[int], match: Job | None) -> Job:
    config = spec.config
    group_sizes = {str(n): config.recipe(n).quant.group_size for n in layers}
    # What is empty or off is left out, so that adding to this changes no earlier key.
    optional = config.model_dump(include={"include", "exclude"}, exclude_defaults=True) | {
        "trust_remote_code": config.trust_remote_code,
        "staged": [n for n in layers if config.recipe(n).phases == "staged"],
        "allocated": sorted({name for each in config.allocated.values() for name in each}),
        **refined_file(spec),
        "tasks": {name: list(map(spec.digest_of_file, each)) for name, each in spec.tasks.items()},
        "exports_gguf": "gguf" in config.export,
        "tables": bool(config.tables or config.target_size),
        "changed": match and _changed_weights(spec, layers),
    }
    stated = {key: value for key, value in optional.items() if value}
    settings = {"model": spec.model.digest, "group_sizes": group_sizes} | stated
    return make_job(PREFLIGHT, settings, reads={"match": match} if match else {})


def _changed_weights(spec: Spec, layers: Collection[int]) -> str:
    """Return a digest of all that decides which weights the run replaces, and in which types."""
    config = spec.config
    recipes = [config.recipe(layer) for layer in layers]
    return digest_of(
        [pattern_settings(config, layer, with_bits=True) for layer in layers],
        [[recipe.quant.keyed(), recipe.gumbel.train_norms] for recipe in recipes],
        quantized_tables(config, spec.model.shape),
        [sorted(config.gguf.avoid), bool(config.distill.steps), config.chooses_types],
    )


def token_jobs(spec: Spec, preflight: Job, examples: Job | None) -> dict[str, Job]:
    """Return them by split. Each keeps clear of the text of those before it."""
    config, jobs = spec.config, dict[str, Job]()
    named = {split_of(name): f"texts/{name}" for name in config.eval.texts}
    for split, text in config.splits.items():
        shared = {"split": split, "model": spec.model.digest, "seed": config.seed}
        aligned = config.defaults.aligns_conversations or split in named
        # Scored texts may overlap each other.
        apart = ["calibration"] if split in named else jobs
        reads = {named.get(other, other): jobs[other] for other in apart}
        if text.share_of(SELF_CHAT):
            writing, name = conversation_settings(spec, text) | shared, f"conversations/{split}"
            reads["conversations"] = make_job(CONVERSE, writing, name=name, after=(preflight,))
        if examples and text.share_of(TRAIN_EXAMPLES):
            reads["examples"] = examples
        own = [job.key for role, job in reads.items() if role in ("calibration", "conversations")]
        settings = text_settings(spec, text, aligned) | shared
        if split == "distillation" and config.distill_held_out:
            settings["own_held_out"] = config.distill_held_out
        jobs[split] = make_job(
            TOKENIZE,
            settings,
            name=f"tokens/{split}",
            reads=reads,
            after=(preflight,),
            # Other evaluation text remakes these windows, and what follows only if they differ.
            lineage="".join(own) if split == "distillation" else None,
        )
    return jobs


def calibration_of(tokens: Mapping[str, Job]) -> KeyedValues:
    """Return what later jobs inherit from the calibration windows."""
    return {name: tokens["calibration"].settings[name] for name in Calibration.model_fields}


def capture_job(spec: Spec, tokens: Mapping[str, Job], tables: Mapping[str, Job]) -> Job:
    calibration, *others = tokens.values()
    embedding = tables.get(HEAD if spec.model.shape.tied else EMBEDDING)
    reads = {"tokens": calibration} | ({"tables/embedding": embedding} if embedding else {})
    in_int8 = {"in_int8": True} if spec.config.activation_type == "int8" else {}
    # Waiting for the other texts finds their faults now, and not days later.
    return make_job(CAPTURE, refined_file(spec) | in_int8, reads=reads, after=tuple(others))


def table_jobs(spec: Spec, tokens: Mapping[str, Job], allocate: Job | None) -> list[Job]:
    config, shape, jobs = spec.config, spec.model.shape, []
    solving = {"tied": shape.tied} | _groups(config) | config.gptq.keyed()
    for name, choice in quantized_tables(config, shape).items():
        stage, reads, lineage = stages.EMBEDDING, {}, spec.model.digest
        if name == HEAD:
            hessian = _hessian(config, config.hessian.sequences)
            jobs.append(
                make_job(stages.HEAD_HESSIAN, hessian, reads={"tokens": tokens["calibration"]})
            )
            stage, reads, lineage = stages.HEAD, {"hessian": jobs[-1]}, jobs[-1].key
        after = (tokens["evaluation"], *([allocate] if allocate and not choice else []))
        settings = {"choice": choice} | solving
        jobs.append(make_job(stage, settings, reads=reads, after=after, lineage=lineage))
    return jobs


def allocation_jobs(
    spec: Spec, choices: Mapping[int, LayerChoice], tokens: Mapping[str, Job], match: Job | None
) -> list[Job]:
    """Return the jobs that measure for a target, and last the one that chooses."""
    config = spec.config
    if config.target_size:
        return _size_jobs(spec, choices, tokens, match)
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


def _size_jobs(
    spec: Spec, choices: Mapping[int, LayerChoice], tokens: Mapping[str, Job], match: Job | None
) -> list[Job]:
    """All matrices are measured whatever the config chooses, so that others can share that."""
    config, shape = spec.config, spec.model.shape
    widths = {"widths": [] if config.chooses_types else config.probe.bits, "tied": shape.tied}
    measure = make_job(
        MEASURE,
        widths | _groups(config) | _hessian(config, config.probe.sequences) | config.gptq.keyed(),
        reads={"tokens": tokens["calibration"]},
        after=(tokens["evaluation"],),
        inherited={"calibration": calibration_of(tokens)},
    )
    size = {
        "size": config.target_bytes,
        "layers": [
            {"layer": n} | config.recipe(n).quant.keyed() | pattern_settings(config, n, True)
            for n in choices
        ],
        "fixed_layers": [n for n in choices if layer_bits(config, n)],
        "tables": quantized_tables(config, shape),
        "tied": shape.tied,
        "quant": _groups(config),
        "gguf": gguf_settings(config, shape) if config.chooses_types else None,
        "extras": None if match else spec.model.extras_digest,
    }
    reads = {"measure": measure} | ({"match": match} if match else {})
    # Another base file has the choice made again, and the layers redone only if that differs.
    lineage = measure.key if match else None
    return [measure, make_job(ALLOCATE, {"size": size}, reads=reads, lineage=lineage)]


def _groups(config: Config) -> KeyedValues:
    """Return how uniform codes are grouped, whatever their bits."""
    return config.quant.model_dump(include={"group_size", "scales", "scale_type"})


def _hessian(config: Config, most: int) -> KeyedValues:
    sequences = min(most, config.data.sequences)
    return {"sequences": sequences, "limit_outliers": config.hessian.limit_outliers}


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


def refined_file(spec: Spec) -> KeyedValues:
    if not spec.refined_parts:
        return {}
    first, *others = (spec.digest_of_file(str(path)) for path in spec.refined_parts)
    return {"gguf": digest_of(first, others) if others else first}
