"""`gsqflow publish`: take a run's model although the published one has scored better."""

import csv
from pathlib import Path

from gsqflow import display
from gsqflow.errors import GsqflowError
from gsqflow.store import comparison
from gsqflow.store.layout import Layout
from gsqflow.store.output import exclusive, look_at, look_at_all
from gsqflow.store.worklist import Worklist


def publish_beaten(output: Path, variant: str | None) -> list[Path]:
    """Return the folders whose model was replaced. It goes by the records, as reading does."""
    from gsqflow.report.release import write_release  # late, for they import matplotlib
    from gsqflow.report.writing import write_report

    if not output.is_dir():
        raise GsqflowError(f"{output} is no folder. Give the run's output folder.")
    root = Layout(output).shared.root  # a sweep's variants share one release
    with exclusive(Layout(root)):
        beaten = [
            work for work in look_at_all(output, False, variant).values() if work.lost_contest
        ]
        if not beaten:
            raise GsqflowError(f"No model in {output} is held back by an earlier, better one.")
        for work in beaten:
            stages = {job.stage for job in work.plan.jobs.values()}
            work.tidy()  # which puts the results in place, had a run been killed before that
            work.publisher.publish(work.finished, stages, by_force=True)
            write_report(look_at(work.layout.root))
        for notice in write_release(root, _listed(root)):
            display.warn(notice)
    return [work.layout.root for work in beaten]


def _listed(root: Path) -> dict[str, Worklist]:
    """A sweep's folder may hold variants that its last config no longer had."""
    works, table = look_at_all(root, False, None), root / comparison.NAME
    if "" in works or not table.exists():
        return works
    names = (row["variant"] for row in csv.DictReader(table.read_text().splitlines()))
    return {name: works[name] for name in names if name in works}
