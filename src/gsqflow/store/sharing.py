"""Taking over a result that another variant of a sweep has already computed."""

from collections.abc import Mapping
from pathlib import Path

from gsqflow.files import link_tree, remove
from gsqflow.planning.graph.job import Job
from gsqflow.store.layout import RECORD, Layout
from gsqflow.store.records import Record
from gsqflow.store.results import Results, is_dropped


def borrow(job: Job, layout: Layout, digests: Mapping[str, str], target: Path) -> Record | None:
    """Link a twin of the job's result into `target`: one with its key, made from the same bytes."""
    if layout.replaced(job.name, job.key).exists():
        return None  # `gsqflow rerun` has asked for it to be computed
    for sibling in layout.siblings():
        results = Results(sibling)
        if not (result := results.find(job)):
            continue
        folder, record = result
        same = record.is_made_from(job, digests)
        is_linked = same and _link(folder, target) and not is_dropped(target)
        if is_linked and not results.damage(job, target, record, True):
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
