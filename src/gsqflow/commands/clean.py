"""`gsqflow clean`: delete what the config no longer uses."""

from pathlib import Path
from typing import Any

from gsqflow import display
from gsqflow.files import remove, size_on_disk
from gsqflow.store.layout import keyed_entries
from gsqflow.store.records import read_record
from gsqflow.store.results import holds_a_model
from gsqflow.store.worklist import Worklist

Entries = list[dict[str, Any]]


def gather(work: Worklist, with_models: bool) -> tuple[Entries, Entries]:
    """Return what is to be deleted, and the exports and trained models that are spared."""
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
    for path in paths:
        record = read_record(path)
        is_model = record is not None and holds_a_model(record)
        if record and is_model and work.publisher.keeps(record):
            continue  # the published model shares its files, and outlasts any change that fails
        entry = {"path": str(path), "bytes": size_on_disk(path), "in_place": path in stale}
        (spared if is_model and not with_models else entries).append(entry)
    return entries, spared


def delete(work: Worklist, entries: Entries) -> None:
    for entry in entries:
        path = Path(entry["path"])
        if entry["in_place"] or path.parent == work.layout.superseded:
            work.results.discard(path)
        else:
            remove(path)


def show(entries: Entries, verb: str, spared: Entries) -> None:
    console = display.console()
    for entry in entries:
        console.print(f"{display.size(entry['bytes']):>8}  {entry['path']}")
    total = display.size(sum(entry["bytes"] for entry in entries))
    console.print(f"{verb} {total}." if entries else "Nothing to remove.")
    for entry in spared:
        size = display.size(entry["bytes"])
        console.print(f"{entry['path']} holds a model of {size}, which only --yes deletes.")
