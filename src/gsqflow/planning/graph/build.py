"""The graph of all jobs for a spec, feature by feature."""

from gsqflow.config.schema import ALL_TABLES
from gsqflow.planning.graph.allocation import allocation_jobs
from gsqflow.planning.graph.base_file import base_jobs, original_jobs, read_of
from gsqflow.planning.graph.baseline import baseline_jobs, file_jobs
from gsqflow.planning.graph.distill import distill_jobs
from gsqflow.planning.graph.finish import evaluate_job, export_jobs, score_jobs
from gsqflow.planning.graph.fisher import fisher_job
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.layers import PACK, layer_jobs
from gsqflow.planning.graph.methods import method_of
from gsqflow.planning.graph.packed import PackedModel
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.preflight import preflight_job, recheck_job
from gsqflow.planning.graph.rewrite import with_rewrite
from gsqflow.planning.graph.tables import table_jobs
from gsqflow.planning.graph.tasks import task_jobs
from gsqflow.planning.graph.texts import token_jobs
from gsqflow.planning.graph.train import after_training, as_trained, train_jobs
from gsqflow.planning.resolve.choice import LayerChoice, choose_layers
from gsqflow.planning.resolve.spec import Spec


def make_plan(spec: Spec) -> Plan:
    if not (training := train_jobs(spec)):
        return Plan(spec, _all_jobs(spec, None))
    data, trained = training[0], training[-1]
    quantizing = _all_jobs(as_trained(spec, trained), data)
    return Plan(spec, [*training, *after_training(quantizing, trained)])


def _all_jobs(spec: Spec, training_data: Job | None) -> list[Job]:
    examples = training_data if spec.trains_on_examples else None
    choices = choose_layers(spec.config, spec.model.shape)
    base = original = base_jobs(spec)  # for the export, and for the baselines
    if spec.rewriting:
        original = original_jobs(base) if spec.config.baseline else {}
    preflight = preflight_job(spec, choices, original.get("match"), original.get("trim"))
    tokens = token_jobs(spec, preflight, examples)
    jobs = [*dict.fromkeys(original.values()), preflight]
    for job in tokens.values():
        jobs += [*job.inputs("conversations"), job]

    quantizing = _quantizing_jobs(spec, choices, preflight, tokens, read_of(base), training_data)
    export, evaluate = quantizing[-2:]
    tasks = task_jobs(spec, export, evaluate, examples)
    stock = baseline_jobs(spec, tokens, read_of(original), export, evaluate)
    jobs += [*quantizing, *tasks, *file_jobs(spec, tokens, read_of(original)), *stock]
    if not spec.rewriting:
        return jobs
    checking = [*base.values(), recheck_job(spec, choices, base.get("match"), base.get("trim"))]
    quantizing += [task for task in tasks if task.inputs("export")]
    return with_rewrite(spec, jobs, tokens, checking, quantizing)


def _quantizing_jobs(
    spec: Spec,
    choices: dict[int, LayerChoice],
    preflight: Job,
    tokens: dict[str, Job],
    base: dict[str, Job],
    training_data: Job | None,
) -> list[Job]:
    """Return the jobs from the tokens' weights to the export and its scores."""
    fisher = fisher_job(tokens)
    jobs = allocation_jobs(spec, choices, tokens, fisher, base)
    allocate = jobs[-1] if jobs else None
    jobs += table_jobs(spec, tokens, fisher, allocate)
    tables = {job.stage: job for job in jobs if job.stage in ALL_TABLES}
    if choices:
        method = method_of(spec.config)
        jobs += layer_jobs(spec, method, choices, preflight, tokens, fisher, tables, allocate)
    if any("fisher" in job.reads for job in jobs):
        jobs.insert(0, fisher)

    packs = dict(zip(choices, (job for job in jobs if job.declaration is PACK), strict=True))
    model = PackedModel(spec, packs, tables, tokens, allocate)
    distilling = distill_jobs(model)
    jobs += score_jobs(model) + distilling
    jobs += export_jobs(model, distilling[-1] if distilling else None, base)
    return [*jobs, evaluate_job(model, jobs[-1], training_data)]
