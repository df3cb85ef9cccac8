"""`gsqflow clean`: delete what the config no longer uses."""

from pathlib import Path
from typing import Any

from gsqflow import display
from gsqflow.files import remove, size_on_disk
from gsqflow.store.layout import keyed_entries
from gsqflow.store.records import read_record
from gsqflow.store.release import put_release
from gsqflow.store.worklist import Worklist


def gather(work: Worklist) -> list[dict[str, Any]]:
    layout, jobs = work.layout, work.plan.jobs.values()
    used = {found[0] for job in jobs if (found := work.results.find(job))}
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
    return [
        {"path": str(path), "bytes": size_on_disk(path), "in_place": path in stale}
        for path in paths
    ]


def delete(work: Worklist, entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        path = Path(entry["path"])
        if entry["in_place"] and (record := read_record(path)):
            work.results.unpublish(record)
            if record.stage == "export":
                _withdraw_release(work)
        if entry["in_place"] or path.parent == work.layout.superseded:
            work.results.discard(path)
        else:
            remove(path)


def _withdraw_release(work: Worklist) -> None:
    """Its links would keep the weights on disk. The next run makes it anew."""
    for notice in put_release(work.layout.shared, {}, signature=""):
        display.console(stderr=True).print(notice, style="yellow")


def show(entries: list[dict[str, Any]], verb: str) -> None:
    console = display.console()
    for entry in entries:
        console.print(f"{display.size(entry['bytes']):>8}  {entry['path']}")
    total = display.size(sum(entry["bytes"] for entry in entries))
    console.print(f"{verb} {total}." if entries else "Nothing to remove.")
