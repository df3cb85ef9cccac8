"""The real plan and stage scripts, run in this process: far quicker than through Snakemake."""

import logging
from contextlib import chdir

import gsqflow
from gsqflow.config.loading import read_values, validated
from gsqflow.jobs.execute import produce
from gsqflow.jobs.running import RunningJob
from gsqflow.jobs.signals import StopSignals
from gsqflow.store.history import begin_attempt, next_attempt
from gsqflow.store.status import JobStatus
from gsqflow.store.survey import survey
from gsqflow.store.tickets import read_ticket
from support.project import CHECKOUT, Project
from support.tiny import make_jsonl, make_text


class Direct(Project):
    @classmethod
    def around(cls, folder, **changes):
        """Add text and a config to a folder that holds `model/`."""
        make_jsonl(folder / "calibration.jsonl")
        (folder / "evaluation.txt").write_text(make_text("evaluation", 100))
        project = cls(folder)
        project.configure(**{"gumbel": {"steps": 2}} | changes)
        return project

    def survey(self):
        with chdir(self.folder):
            return survey(validated(read_values([self.config], None), "The config"))

    def finish(self, until=None):
        """Run the pending jobs up to the one named, and return the opened run."""
        work, handlers = self.survey(), logging.getLogger("gsqflow").handlers
        names = list(work.plan.jobs)
        self.computed = set()
        with chdir(self.folder):
            number = next_attempt(work.layout)
            manifest = begin_attempt(work, number)
            work.tidy()
            for job in work.pending:
                if until and names.index(job.name) > names.index(until):
                    break
                status, before = JobStatus(key=job.key, attempt=number), list(handlers)
                ticket = read_ticket(work.layout, job.key)
                running = RunningJob(manifest, ticket, work.layout, status, StopSignals())
                try:
                    produce(running, CHECKOUT / "stages" / f"{job.stage}.py")
                finally:
                    handlers[:] = before
                self.computed |= {job.name} if status.state == "finished" else set()
        return gsqflow.open_run(self.output)
