"""A small file for each pending job, from which it starts without the plan of all the others."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gsqflow.files import replacing
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.registry import STAGES
from gsqflow.store.layout import Layout
from gsqflow.store.records import read_versioned

FORMAT = 1


def write_tickets(layout: Layout, jobs: Iterable[Job]) -> None:
    """Withdraw the others only afterwards: a killed run's job may be about to look for its own."""
    written = set()
    for job in jobs:
        upstream = {each.name: _described(each) for each in (*job.upstream, *job.depends)}
        ticket = {
            "format": FORMAT,
            "job": _described(job) | {"inherited": job.inherited},
            "upstream": upstream,
            "reads": {role: each.name for role, each in job.reads.items()},
            "after": [each.name for each in job.after],
            "depends": [each.name for each in job.depends],
        }
        with replacing(path := layout.ticket(job.key), durable=False) as partial:
            partial.write_text(json.dumps(ticket), "utf-8")
        written.add(path)
    for path in set(layout.tickets.glob("*")) - written:
        path.unlink()


def read_ticket(layout: Layout, key: str) -> Job | None:
    """Return the job, if the latest attempt wants it. Its upstream jobs list none of their own."""
    if (ticket := read_versioned(layout.ticket(key), FORMAT)) is None:
        return None
    upstream = {name: _job(each) for name, each in ticket["upstream"].items()}
    return replace(
        _job(ticket["job"]),
        reads={role: upstream[name] for role, name in ticket["reads"].items()},
        after=tuple(upstream[name] for name in ticket["after"]),
        depends=tuple(upstream[name] for name in ticket["depends"]),
    )


def _described(job: Job) -> dict[str, Any]:
    return {n: getattr(job, n) for n in ("stage", "name", "key", "settings", "layer", "shard")}


def _job(values: dict[str, Any]) -> Job:
    return Job(declaration=STAGES[values.pop("stage")], **values)
