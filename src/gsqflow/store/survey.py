"""Planning a config for the output folder that it names, with all that the folder holds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

from gsqflow.config.completion import Pins, stated_values
from gsqflow.config.defaults import Values
from gsqflow.config.loading import validated
from gsqflow.config.pins import describe, differing, pins_of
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
from gsqflow.store.migrations.jobs import with_all_shards
from gsqflow.store.ownership import check_inputs
from gsqflow.store.records import read_record
from gsqflow.store.results import Results
from gsqflow.store.worklist import Worklist


@dataclass(frozen=True)
class Siblings:
    """What the variants of a sweep that have run before pass on to the others."""

    root: Path | None = None  # the sweep's folder
    table: Table = field(default_factory=dict)
    listed: Sequence[Spec] = ()  # those that the sweep still has, as they are planned now
    removed: Sequence[Spec] = ()  # the others, of which a new variant may only be a renaming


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
    taken = sorted(name for name in layout.reserved_names if (layout.root / name).exists())
    is_ours = (
        history or layout.tickets.is_dir() or any(map(read_record, Results(layout).in_place()))
    )
    if taken and not is_ours:
        raise GsqflowError(
            f"output: {layout.root} holds {', '.join(taken)}, which gsqflow didn't write. "
            "Choose another folder."
        )
    previous = next(iter(history), None)
    facts = ModelFacts.of(stated, pinned_revision(stated, previous))
    reads_contents = bool(taken) or purpose.reads_contents
    pins = _possible_pins(stated, facts, history, siblings)
    related = [*history, *siblings.listed, *siblings.removed]
    specs = _resolved(stated, facts, pins, previous, reads_contents, related)
    if history:
        history[0] = with_all_shards(history[0], specs[0])
    table = siblings.table | adoption_table(history)
    plan = _keeping_most(specs, table, [layout] if history else [layout, *layout.siblings()])
    work = _worklist(plan, table, layout, history, purpose)
    if history and (lapsed := differing(specs[0].pins, plan.config.model_dump(mode="json"))):
        work.notices.append(
            f"With this change, the output no longer keeps {describe(lapsed)}. To keep a value, "
            "state its key."
        )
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
    work.notices = _notices(work, plan, table) + (history[0].notices if history else [])
    return work


def _possible_pins(
    stated: Config, facts: ModelFacts, history: list[Manifest], siblings: Siblings
) -> list[Pins]:
    """Return each set of pins that may hold. The last is for a config that keeps no layer."""

    def pins_in(specs: Iterable[Spec]) -> Iterator[Pins]:
        for spec in specs:
            if _origin(spec.config, spec.trains_on_examples) == _origin(stated, facts.has_examples):
                earlier = validated(spec.stated, "The config of an earlier run")
                yield pins_of(earlier, spec.config, facts.implied(earlier))

    if not history:  # a new variant stays comparable with the others
        return [*pins_in(siblings.removed), reduce(Pins.over, pins_in(siblings.listed), Pins())]
    if history[0].stated == stated_values(stated):  # nothing has changed that could make them lapse
        return list(pins_in(history[:1])) or [Pins()]
    return [*pins_in(history), Pins()]


def _origin(config: Config, has_examples: bool) -> tuple[bool, bool, bool]:
    """Tell where the weights come from. No layer outlasts a change of that, and so no pin does."""
    return bool(config.train), has_examples, bool(config.init_gguf)


def _resolved(
    stated: Config,
    facts: ModelFacts,
    choices: list[Pins],
    previous: Spec | None,
    reads_contents: bool,
    related: Sequence[Spec],
) -> list[Spec]:
    """Resolve the config under each set of pins that it can take."""
    specs: list[Spec] = []
    for number, pins in enumerate(choices):
        if pins in choices[:number] and pins is not choices[-1]:
            continue
        try:
            # The files that one spec has identified needn't be hashed again for the next.
            previous = resolve(stated, facts, pins, previous, reads_contents, related)
            specs.append(previous)
        except GsqflowError as error:
            if not specs:  # going on without the first would lose the output's layers
                raise GsqflowError(" ".join([str(error), *_kept(pins.run)])) from error
    return specs


def _keeping_most(specs: list[Spec], table: Table, layouts: list[Layout]) -> Plan:
    """Return the first plan that keeps the most training. Without a layer, pins lapse."""
    plans = list(map(make_plan, specs))
    if len(plans) == 1:
        return plans[0]

    def kept_by(plan: Plan) -> list[Job]:
        jobs = adopt(plan, table).jobs.values()
        costly = (job for job in jobs if job.declaration.trains or PACKED in job.declaration.files)
        return [job for job in costly if any(Results(layout).is_begun(job) for layout in layouts)]

    kept = {plan: kept_by(plan) for plan in plans}
    best = max(plans, key=lambda plan: len(kept[plan]))
    has_weights = any(job.stage != "train" for job in kept[best])
    return best if has_weights or len(kept[best]) > len(kept[plans[-1]]) else plans[-1]


def _notices(work: Worklist, plan: Plan, table: Table) -> list[str]:
    """Say which of today's defaults the output doesn't take, and why it redoes any work."""
    faults = {
        job.stage: job.declaration.mended
        for job in plan.jobs.values()
        if (stored := table.get(job.key))
        and stored.version < job.version
        and work.results.find(replace(job, key=stored.key))
        and work.plan.jobs[job.name] not in work.finished
    }
    return _kept(plan.spec.pins) + [
        f"An earlier gsqflow made the results of `{stage}`, in which {fault}. They are made again."
        for stage, fault in faults.items()
    ]


def _kept(pins: Values) -> list[str]:
    notice = f"This output keeps what it began with: {describe(pins)}. State a key to change it."
    return [notice] if pins else []


def _check_folder(config: Config, layout: Layout, sweep: Path | None) -> None:
    check_output(config)
    if layout.root.exists() and not layout.root.is_dir():
        raise GsqflowError(f"output: {layout.root} is a file.")
    if is_sweep(layout.root):
        raise GsqflowError(f"output: {layout.root} holds a sweep. Choose another folder.")
    check_inputs(config, sweep or layout.root)
