"""Taking over a result that another variant of a sweep has already computed."""

from collections.abc import Mapping
from pathlib import Path

from gsqflow.files import link_tree, remove
from gsqflow.planning.graph.job import Job
from gsqflow.store.intermediates import is_consumed
from gsqflow.store.layout import RECORD, Layout
from gsqflow.store.manifest import Manifest
from gsqflow.store.records import Record
from gsqflow.store.results import Results, is_dropped


def borrow(
    job: Job, manifest: Manifest, layout: Layout, digests: Mapping[str, str], target: Path
) -> Record | None:
    """Link a twin of the job's result into `target`: one with its key, made from the same bytes."""
    if layout.replaced(job.name, job.key).exists():
        return None  # `gsqflow rerun` has asked for it to be computed
    own = Results(layout)
    for sibling in layout.siblings():
        results = Results(sibling)
        if not (result := results.find(job)):
            continue
        folder, record = result
        is_usable = record.is_made_from(job, digests) and _link(folder, target)
        if is_usable and is_dropped(target):
            # The record alone will do, unless it is for its files that the job runs again.
            is_usable = not own.find(job) and is_consumed(job, manifest.plan(), results, own)
        if is_usable and not results.damage(job, target, record, True):
            return record
        remove(target)
    return None


def _link(folder: Path, target: Path) -> bool:
    """Tell whether linking worked: activations may be deleted meanwhile, or be half written."""
    try:
        link_tree(
            folder, target, leave_out=(RECORD, "*.done", "*.lock", "*.partial", ".snakemake*")
        )
    except OSError:
        return False
    return True
