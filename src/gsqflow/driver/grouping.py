"""Putting a run's jobs into the groups that share an allocation on a cluster."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from gsqflow.driver.graph import GroupedGraph
from gsqflow.driver.real_files import makers_of
from gsqflow.driver.rules import widest
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.cost.job_groups import job_groups
from gsqflow.planning.graph.job import Job
from gsqflow.store.group_tickets import GroupTicket, Member
from gsqflow.store.worklist import Worklist


def grouped_graphs(
    works: Mapping[str, Worklist], estimates: Mapping[str, Estimates], targets: Collection[str]
) -> dict[str, GroupedGraph]:
    # No variant is to wait for more of another's jobs than those that the two share.
    variants: dict[str, list[str]] = defaultdict(list)
    for name, work in works.items():
        for job in work.pending:
            variants[job.key].append(name)

    def owners(job: Job) -> tuple[str, ...]:
        return tuple(variants[job.key])

    return {
        name: GroupedGraph(
            work, job_groups(work.pending, estimates[name], makers_of(work, targets), owners)
        )
        for name, work in works.items()
    }


def write_group_tickets(
    graph: GroupedGraph, work: Worklist, estimates: Estimates, threads: Callable[[Job], int]
) -> None:
    """`work` has the jobs that the attempt runs."""
    readers: dict[Job, list[str]] = defaultdict(list)
    for job in graph.work.pending:
        for read in graph.freed_by(job):
            readers[read].append(job.key)

    def member(job: Job) -> Member:
        frees = {work.layout.folder(read).name: readers[read] for read in graph.freed_by(job)}
        seconds = estimates.seconds(job)
        return Member(key=job.key, threads=threads(job), seconds=seconds, frees=frees)

    for group in (graph.group(job) for job in work.pending if job is graph.group(job)[-1]):
        members, key = list(map(member, group)), widest(group, work.plan.config).key
        GroupTicket(attempt=graph.attempt, members=members, widest=key).save(work.layout)
