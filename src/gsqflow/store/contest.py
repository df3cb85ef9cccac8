"""A run at a higher effort has to beat the published model of its size, or that one stays."""

import shlex
from collections.abc import Mapping
from typing import Any

from gsqflow.config.defaults import EFFORTS
from gsqflow.planning.graph.finish import EXPORT
from gsqflow.planning.graph.plan import Plan
from gsqflow.store.history import last_plan, manifest_with
from gsqflow.store.layout import Layout
from gsqflow.store.publishing import Publisher
from gsqflow.store.results import Results
from gsqflow.store.worklist import Worklist

# Whoever changes one of these asks for another file, and not for a better one.
DEFINING_KEYS = {
    *("target_size", "target_bits", "allocation", "quant", "formats", "embedding", "head"),
    *("include", "exclude", "start_layer", "max_layers", "export", "gguf", "tensor_types"),
    *("per_layer_embedding", "multi_token", "rewrite"),
}


def rival_in(layout: Layout) -> Plan | None:
    """Return the plan of the published model, if the running attempt has to beat that."""
    if not (rival := _published_plan(layout)):
        return None
    plan, export = last_plan(layout), rival.jobs[EXPORT.name]
    is_other = export.key != plan.jobs[EXPORT.name].key
    if not (is_other and _has_more_effort(plan, rival) and _asked_for(plan) == _asked_for(rival)):
        return None
    # A model with a fault that is mended by now is replaced, whatever it scores.
    if any(job.version < job.declaration.version for job in rival.jobs.values()):
        return None
    results = Results(layout)
    result = results.find(export)
    return rival if result and not results.damage(export, *result, thorough=True) else None


def released_works(works: Mapping[str, Worklist]) -> dict[str, Worklist]:
    """Return each variant's results that belong in the release: its own, unless they are beaten."""
    released = dict(works)
    for name, work in works.items():
        if work.lost_contest and (rival := _published_plan(work.layout)):
            released[name] = Worklist(rival, work.layout)
    return released


def describe_contest(contest: dict[str, Any]) -> str:
    return (
        f"On the same {contest['windows']} windows, the new model's KL is {contest['kl']:.4g}, and "
        f"that of the earlier one, at `effort: {contest['rival_effort']}`, is "
        f"{contest['rival_kl']:.4g}."
    )


def describe_loss(contest: dict[str, Any], output: str) -> str:
    return (
        f"{describe_contest(contest)} So the earlier model stays published. To take the new one "
        f"anyway, type: gsqflow publish {shlex.quote(output)}"
    )


def _published_plan(layout: Layout) -> Plan | None:
    publisher = Publisher(layout)
    published = publisher.published(EXPORT.name) if publisher.has_finished_model() else None
    manifest = manifest_with(layout, published.key) if published else None
    return manifest.plan() if manifest else None


def _has_more_effort(plan: Plan, rival: Plan) -> bool:
    """A config without `effort` lies between a draft and the next effort."""
    draft, *others = EFFORTS
    rank = [draft, None, *others].index
    return bool(rival.config.effort) and rank(plan.config.effort) > rank(rival.config.effort)


def _asked_for(plan: Plan) -> list[Any]:
    config, spec = plan.config, plan.spec
    schemes = {n: own.quant for n, own in config.layers.items() if own.quant != config.quant}
    sources = plan.model_digest, spec.model.extras_digest, spec.refined_digest
    return [config.model_dump(include=DEFINING_KEYS), schemes, sources]
