"""A job starts from its ticket, and not from the plan."""

import multiprocessing

from support.direct import Direct
from support.matrix import CONFIGS, INPUTS, Named, unpack
from support.project import CHECKOUT
from support.tiny import make_model

from gsqflow.jobs.execute import execute
from gsqflow.planning.graph.plan import Plan
from gsqflow.store.history import begin_attempt
from gsqflow.store.layout import Layout
from gsqflow.store.tickets import read_ticket, write_tickets


def described(job):
    def names(jobs):
        return [(each.name, each.stage, each.key, each.layer, each.shard) for each in jobs]

    upstream = [names(each) for each in ([job], job.reads.values(), job.after, job.depends)]
    return upstream, list(job.reads), job.settings, job.phase


def test_a_ticket_gives_the_job_of_the_plan_and_goes_with_its_attempt(tmp_path):
    unpack(INPUTS, tmp_path)
    layout, earlier = Layout(tmp_path / "tickets"), set()
    for name in (
        "3-bit",
        "paper",
        "target-bits-experts",
        "littlebit-distill",
        "distill-codes-cached",
    ):
        jobs = Named(tmp_path, name).write(CONFIGS[name]).survey().pending
        write_tickets(layout, jobs)
        for job in jobs:
            assert described(read_ticket(layout, job.key)) == described(job)
        withdrawn = earlier - (earlier := {job.key for job in jobs})
        assert not any(read_ticket(layout, key) for key in withdrawn)
    assert withdrawn


def test_a_job_runs_where_no_plan_can_be_built(tmp_path, monkeypatch):
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path)
    work = project.survey()
    monkeypatch.chdir(tmp_path)
    begin_attempt(work, 1)
    monkeypatch.setattr(Plan, "__init__", None)
    script, key = CHECKOUT / "stages/preflight.py", work.plan.jobs["preflight"].key
    arguments = [str(script), f"--output={project.output}", f"--key={key}", "--threads=1"]
    # A job takes over its process's signals and stderr.
    process = multiprocessing.get_context("fork").Process(target=execute, args=[arguments])
    process.start()
    process.join()
    assert project.statuses()["preflight"]["state"] == "finished"
