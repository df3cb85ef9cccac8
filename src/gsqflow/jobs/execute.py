"""The life of one job: lock, run its stage script, publish, and report how that went."""

import argparse
import logging
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from gsqflow.device import choose_device
from gsqflow.files import locked, remove, write_json
from gsqflow.jobs.gpus import claim_gpus
from gsqflow.jobs.io import JobIO
from gsqflow.jobs.launchers import run_distributed
from gsqflow.jobs.logs import Warnings, cause_of, log_to
from gsqflow.jobs.signals import Stopped, StopSignals
from gsqflow.pipeline.job import Job
from gsqflow.pipeline.plan import Plan
from gsqflow.pipeline.spec import check_unchanged
from gsqflow.store.layout import RECORD, Layout
from gsqflow.store.manifest import Manifest, now, require_manifest
from gsqflow.store.records import Record
from gsqflow.store.results import Results, describe_files
from gsqflow.store.sharing import borrow
from gsqflow.store.status import JobStatus

logger = logging.getLogger("gsqflow")


def execute(arguments: list[str]) -> int:
    """Run one job in this process, and return its exit code."""
    parser = argparse.ArgumentParser()
    parser.add_argument("script", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--key", required=True)
    parser.add_argument("--threads", type=int, required=True)
    options = parser.parse_args(arguments)

    layout = Layout(options.output)
    manifest = require_manifest(layout)
    job = job_with_key(manifest, options.key)
    if job is None:
        print(f"Job {options.key} belongs to a config that has been replaced.", file=sys.stderr)
        return 1
    torch.set_num_threads(options.threads)
    status = JobStatus(key=job.key, attempt=manifest.attempts[-1].number)
    signals = StopSignals()
    log_to(layout.log(job))
    logger.info("Attempt %d of the run, key %s, settings %s", status.attempt, job.key, job.settings)

    with ExitStack() as stack:
        try:
            signals.install()
            # A job of a killed run may still be at work here; its result is then taken over.
            stack.enter_context(locked(layout.lock(f"{job.name}-{job.key}")))
            stack.callback(remove, layout.scratch(job))
            status.save(layout, job)
            config = manifest.config
            if gpus := job.gpus(config):
                stack.enter_context(claim_gpus(layout.shared, gpus))
            # A team's processes choose their own, and this one must not take a GPU's memory.
            device = choose_device(
                config.device if gpus and not job.is_distributed(config) else "cpu"
            )
            produce(JobIO(manifest, job, layout, status, device, signals), options.script, status)
        except Stopped:
            logger.info("Stopped by a signal")
            status.state = "stopped"
        except Exception as error:
            logger.exception("Failed")
            status.state, status.error = "failed", cause_of(error, layout)
    try:
        status.save(layout, job)
    except OSError:
        print(f"{job.name}: {status.error or status.state}", file=sys.__stdout__)
    return 0 if status.succeeded else 1


def produce(context: JobIO, script: Path, status: JobStatus) -> None:
    """Run the job's stage script and publish its result, unless an earlier one stands."""
    job, layout = context.job, context.layout
    results = Results(layout)
    if standing := _standing_result(context, results):
        logger.info("The inputs are unchanged, so the result stands")
        results.publish(job, standing)
        status.state = "unchanged"
        return

    check_unchanged(context.spec, job.stage in ("tokenize", "task"))
    remove(context.folder)
    if twin := borrow(job, layout, context.input_digests, context.folder):
        logger.info("Another variant has this result")
        record = twin.model_copy(update={"attempt": status.attempt})
        status.warnings, status.shared = twin.warnings, True
    else:
        record = _compute(context, script, status)
    write_json(context.folder / RECORD, record.model_dump(mode="json"))
    context.signals.defer()
    latest = require_manifest(layout)
    if latest.attempts[-1].number == status.attempt or job_with_key(latest, job.key):
        results.install(job, context.folder)
        results.publish(job, record, fresh=True)
    else:
        results.move_aside(context.folder, layout.superseded_path(job.name, job.key))
    layout.checkpoint(job).unlink(missing_ok=True)
    status.state, status.usage = "finished", record.usage
    logger.info("Finished in %.1f s: %s", record.usage.seconds, record.metrics)


def _compute(context: JobIO, script: Path, status: JobStatus) -> Record:
    job = context.job
    context.folder.mkdir(parents=True)
    if job.is_distributed(context.config):
        metrics, usage = run_distributed(context, script, status)
    else:
        logger.addHandler(Warnings(status, lambda: status.save(context.layout, job)))
        metrics, usage = runpy.run_path(str(script))["run"](context), context.usage()
    return Record(
        name=job.name,
        stage=job.stage,
        layer=job.layer,
        key=job.key,
        settings=job.settings,
        inputs=context.input_digests,
        files={} if job.makes_activations else describe_files(context.folder),
        figures=metrics,
        warnings=status.warnings,
        usage=usage,
        attempt=status.attempt,
        finished=now(),
    )


def _standing_result(context: JobIO, results: Results) -> Record | None:
    """Return the job's earlier result if it is whole and was made from these very bytes."""
    if found := results.find(context.job):
        folder, record = found
        names = [upstream.name for upstream in context.job.depends]
        same = all(record.inputs.get(name) == context.input_digests[name] for name in names)
        in_place = folder == context.layout.folder(context.job)
        if same and in_place and not results.damage(context.job, folder, record, thorough=True):
            return record
    return None


def job_with_key(manifest: Manifest, key: str) -> Job | None:
    return next((job for job in Plan(manifest).jobs.values() if job.key == key), None)
