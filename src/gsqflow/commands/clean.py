"""`gsqflow clean`: delete what the config no longer uses."""

from pathlib import Path
from typing import Any

from gsqflow import display
from gsqflow.files import remove, size_on_disk
from gsqflow.store.history import manifest_with
from gsqflow.store.layout import keyed_entries
from gsqflow.store.records import read_record
from gsqflow.store.results import holds_a_model, is_dropped
from gsqflow.store.worklist import Worklist

Entries = list[dict[str, Any]]


def gather(work: Worklist, with_models: bool) -> tuple[Entries, Entries]:
    """Return what is to be deleted, and what is spared unless `with_models`."""
    layout, jobs = work.layout, work.plan.jobs.values()
    used = {result[0] for job in jobs if (result := work.results.find(job))}
    for job in work.pending:
        used |= {*layout.checkpoints(job), layout.scratch(job)}
    stale = work.stale_folders()
    paths = [
        *stale,
        *work.unused_activations(),
        *(
            path
            for folder in layout.disposable
            for path in keyed_entries(folder)
            if path not in used
        ),
    ]
    entries: Entries = []
    spared: Entries = []
    sources = _sources_of_the_published_model(work)
    current = {each.stage for each in work.finished.values() if work.publisher.is_published(each)}
    for path in paths:
        record = read_record(path)
        is_model = record is not None and holds_a_model(record)
        if record and is_model and record.stage not in current and work.publisher.keeps(record):
            continue  # the published model is restored from it, and outlasts any change that fails
        entry = {"path": str(path), "bytes": size_on_disk(path), "in_place": path in stale}
        if with_models or not (is_model or path in sources):
            entries.append(entry)
        else:
            spared.append(entry | {"is_model": is_model})
    return entries + _intermediates(work), spared


def _intermediates(work: Worklist) -> Entries:
    """Return those that have served, and are still there or there again."""
    served = (step for job in work.finished for step in work.plan.dropped_by(job))
    return [
        {"path": str(folder), "bytes": size_on_disk(folder), "in_place": False, "job": step.name}
        for step in served
        if work.is_stamped(step) and not is_dropped(folder := work.layout.folder(step))
    ]


def _sources_of_the_published_model(work: Worklist) -> set[Path]:
    """Return its results that are set aside. Without them, going back to it means retraining."""
    published = work.publisher.published("export")
    manifest = manifest_with(work.layout, published.key) if published else None
    jobs = manifest.jobs if manifest else []
    return {work.layout.superseded_path(job.name, job.key) for job in jobs}


def refusal(config: Path, work: Worklist, entries: Entries) -> str | None:
    if not (in_place := sum(entry["in_place"] for entry in entries)):
        return None
    return (
        f"{config} differs from the last run's config, so this would delete {in_place} of that "
        f"run's results. Add --yes to do so, or keep them by giving {work.layout.root} in place "
        "of the config."
    )


def delete(work: Worklist, entries: Entries) -> None:
    for entry in entries:
        path = Path(entry["path"])
        if "job" in entry:
            work.results.drop_files(work.plan.jobs[entry["job"]])
        elif entry["in_place"] or path.parent == work.layout.superseded:
            work.results.discard(path)
        else:
            remove(path)


def show(entries: Entries, verb: str, spared: Entries) -> None:
    console = display.console()
    for entry in entries:
        console.print(f"{display.size(entry['bytes']):>8}  {entry['path']}")
    total = display.size(sum(entry["bytes"] for entry in entries))
    console.print(f"{verb} {total}." if entries else "Nothing to remove.")
    if sources := [entry["bytes"] for entry in spared if not entry["is_model"]]:
        size = display.size(sum(sources))
        console.print(f"The published model's own results take {size}, which only --yes deletes.")
    for entry in (entry for entry in spared if entry["is_model"]):
        size = display.size(entry["bytes"])
        console.print(f"{entry['path']} holds a model of {size}, which only --yes deletes.")
