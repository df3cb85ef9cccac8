"""Planning a config for the output folder that it names, with all that the folder holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gsqflow.config.completion import Pins, completed, stated_values
from gsqflow.config.loading import validated
from gsqflow.config.pins import describe, pins_of
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.build import make_plan
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.result_files import PACKED
from gsqflow.planning.resolve.budget import with_allocation_file
from gsqflow.planning.resolve.checks import check_output
from gsqflow.planning.resolve.implied import ModelFacts
from gsqflow.planning.resolve.spec import Spec, pinned_revision, resolve
from gsqflow.store.adoption import Table, adopt, adoption_table
from gsqflow.store.history import read_history
from gsqflow.store.layout import Layout, is_sweep
from gsqflow.store.manifest import Manifest, require_manifest
from gsqflow.store.ownership import check_inputs
from gsqflow.store.records import read_record
from gsqflow.store.results import Results
from gsqflow.store.worklist import Worklist


@dataclass(frozen=True)
class Siblings:
    """What the variants of a sweep that have run before pass on to the others."""

    root: Path | None = None  # the sweep's folder
    manifests: Sequence[Manifest] = ()
    table: Table = field(default_factory=dict)


@dataclass(frozen=True)
class Purpose:
    reads_contents: bool = True  # False spares hashing the model where nothing is stored yet
    is_thorough: bool = False  # whether every byte of the results is checked
    takes_wrong_results: bool = False  # those that a run would redo can still be read


FOR_A_RUN, FOR_A_PLAN, NO_SIBLINGS = Purpose(), Purpose(reads_contents=False), Siblings()


def survey(
    config: Config, purpose: Purpose = FOR_A_RUN, siblings: Siblings = NO_SIBLINGS
) -> Worklist:
    """Plan the config and compare that with its output folder. Writes nothing there."""
    layout = Layout(config.output_folder)
    _check_folder(config, layout, siblings.root)
    history, stated = read_history(layout), with_allocation_file(config)
    taken = sorted(name for name in layout.own_names if (layout.root / name).exists())
    is_ours = (
        history or layout.tickets.is_dir() or any(map(read_record, Results(layout).in_place()))
    )
    if taken and not is_ours:
        raise GsqflowError(
            f"output: {layout.root} holds {', '.join(taken)}, which gsqflow didn't write. "
            "Choose another folder."
        )
    revision = pinned_revision(stated, next(iter(history), None))
    facts, reads_contents = ModelFacts.of(stated, revision), bool(taken) or purpose.reads_contents
    specs = list(_specs(stated, facts, history, siblings, reads_contents))

    if history and history[0].earlier:
        history = read_history(layout, specs[0])
    table = siblings.table | adoption_table(history)
    plans = [make_plan(spec) for spec in specs]
    work = _worklist(_keeping_most(plans, table, Results(layout)), table, layout, history, purpose)
    if not history and (stale := work.stale_folders()):
        unknown = f"{len(stale)} results in {layout.root} aren't known as those of this config"
        if layout.manifest.exists():
            raise GsqflowError(
                f"{layout.manifest} is damaged, and {unknown}. Put back the config that made "
                "them, and run it with the gsqflow that made them, which mends the manifest. To "
                "go on and set them aside, delete the manifest."
            )
        work.notices.append(f"There is no manifest, and {unknown}. They are set aside.")
    return work


def resurvey(layout: Layout) -> Worklist:
    """Plan the output's last config as it was resolved, without its model or its text."""
    require_manifest(layout)
    history = read_history(layout)
    return _worklist(make_plan(history[0]), adoption_table(history), layout, history, FOR_A_RUN)


def _worklist(
    plan: Plan, table: Table, layout: Layout, history: list[Manifest], purpose: Purpose
) -> Worklist:
    work = Worklist(adopt(plan, table, purpose.takes_wrong_results), layout, purpose.is_thorough)
    work.notices = _notices(work, adopt(plan, table, with_wrong=True), history)
    return work


def _specs(
    stated: Config,
    facts: ModelFacts,
    history: list[Manifest],
    siblings: Siblings,
    reads_contents: bool,
) -> Iterator[Spec]:
    """Yield the config under each set of pins that may hold, and last under today's defaults."""

    def pins_in(manifest: Manifest) -> Pins:
        earlier = validated(manifest.stated, "The config of an earlier run")
        return pins_of(earlier, manifest.config, facts.implied(earlier))

    if history and history[0].stated == stated_values(stated):
        choices = [pins_in(history[0])]  # nothing has changed that could make them lapse
    elif siblings.manifests and not history:
        choices = [pins_in(siblings.manifests[0])]  # so that the variants stay comparable
    else:
        choices = [*map(pins_in, history), Pins()]
    configs: list[Config] = []
    previous: Spec | None = next(iter(history), None)
    for pins in choices:
        if (config := completed(stated, facts.implied(stated), pins)) in configs:
            continue
        configs.append(config)
        try:
            spec = resolve(stated, facts, pins, previous, reads_contents)
        except GsqflowError:
            if len(configs) == 1:  # or the user would lose the output's layers without a word
                raise
            continue
        previous = spec  # whose files needn't be hashed again
        yield spec


def _keeping_most(plans: list[Plan], table: Table, results: Results) -> Plan:
    """Return the first plan that keeps the most training. Without a layer, pins lapse."""
    if len(plans) == 1:
        return plans[0]

    def kept_by(plan: Plan) -> list[Job]:
        jobs = adopt(plan, table).jobs.values()
        costly = (job for job in jobs if job.declaration.trains or PACKED in job.declaration.files)
        return list(filter(results.is_begun, costly))

    kept = {plan: kept_by(plan) for plan in plans}
    best = max(plans, key=lambda plan: len(kept[plan]))
    has_weights = any(job.stage != "train" for job in kept[best])
    return best if has_weights or len(kept[best]) > len(kept[plans[-1]]) else plans[-1]


def _notices(work: Worklist, stored: Plan, history: list[Manifest]) -> list[str]:
    """Say which of today's defaults the output doesn't take, and why it redoes any work."""
    outdated = (job for job in stored.jobs.values() if job.version < job.declaration.version)
    stages = {
        job.stage: job.declaration.mended
        for job in outdated
        if work.results.find(job) and work.plan.jobs[job.name] not in work.finished
    }
    redone = [
        f"An earlier gsqflow made the results of `{stage}`, in which {fault}. They are made again."
        for stage, fault in stages.items()
    ]
    pins = describe(work.plan.spec.pins)
    kept = [f"This output keeps what it began with: {pins}. State a key to change it."]
    return (kept if pins else []) + redone + (history[0].notices if history else [])


def _check_folder(config: Config, layout: Layout, sweep: Path | None) -> None:
    check_output(config)
    if layout.root.exists() and not layout.root.is_dir():
        raise GsqflowError(f"output: {layout.root} is a file.")
    if is_sweep(layout.root):
        raise GsqflowError(f"output: {layout.root} holds a sweep. Choose another folder.")
    check_inputs(config, sweep or layout.root)
