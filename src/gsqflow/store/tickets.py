"""A small file for each pending job, from which it starts without the plan of all the others."""

import json
from collections.abc import Iterable
from dataclasses import replace

from gsqflow.files import replacing
from gsqflow.planning.graph.job import Job
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import StoredJob
from gsqflow.store.records import read_versioned

FORMAT = 2


def write_tickets(layout: Layout, jobs: Iterable[Job]) -> None:
    """Write these, and only then withdraw the others: a killed run's job may want its ticket."""
    written, links = set(), {"reads", "after", "depends"}
    for job in jobs:
        upstream = dict.fromkeys((*job.upstream, *job.depends))
        ticket = {
            "format": FORMAT,
            "job": StoredJob.of(job).model_dump(),
            "settings": job.settings.model_dump(mode="json"),
            "upstream": [StoredJob.of(earlier).model_dump(exclude=links) for earlier in upstream],
        }
        with replacing(path := layout.ticket(job.key), durable=False) as partial:
            partial.write_text(json.dumps(ticket), "utf-8")
        written.add(path)
    for path in set(layout.tickets.glob("*")) - written:
        path.unlink()


def read_ticket(layout: Layout, key: str) -> Job | None:
    """Return the job, if the latest attempt wants it. Its upstream jobs list none of their own."""
    ticket = read_versioned(layout.ticket(key), FORMAT)
    if ticket is None or ticket["format"] < FORMAT:  # each attempt writes its own
        return None
    upstream = {values["name"]: StoredJob(**values).linked({}) for values in ticket["upstream"]}
    job = StoredJob(**ticket["job"]).linked(upstream)
    return replace(job, settings=job.declaration.settings.model_validate(ticket["settings"]))
