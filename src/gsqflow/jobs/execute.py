"""The life of one job: lock, run its stage script, publish, and report how that went."""

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from gsqflow.device import choose_device
from gsqflow.files import locked, remove
from gsqflow.jobs import slurm
from gsqflow.jobs.gpus import claim_gpus
from gsqflow.jobs.launchers import run_distributed
from gsqflow.jobs.logs import Warnings, cause_of, log_to
from gsqflow.jobs.running import RunningJob
from gsqflow.jobs.signals import Stopped, StopSignals
from gsqflow.log import logger
from gsqflow.planning.graph.registry import CONSUMERS
from gsqflow.planning.resolve.spec import check_unchanged
from gsqflow.store.intermediates import is_consumed
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import now, require_manifest
from gsqflow.store.publishing import Publisher
from gsqflow.store.records import Record, read_record
from gsqflow.store.results import Results, describe_files, is_dropped
from gsqflow.store.sharing import borrow
from gsqflow.store.status import JobStatus
from gsqflow.store.tickets import read_ticket


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("script", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--key", required=True)
    parser.add_argument("--threads", type=int, required=True)
    return parser.parse_args(arguments)


def execute(arguments: list[str]) -> int:
    """Run one job in this process, and return its exit code."""
    options = parse(arguments)
    layout = Layout(options.output)
    manifest = require_manifest(layout)
    job = read_ticket(layout, options.key)
    if job is None:
        print(f"Job {options.key} belongs to a config that has been replaced.", file=sys.stderr)
        return 1
    torch.set_num_threads(options.threads)
    status = JobStatus(key=job.key, attempt=manifest.attempt)
    signals = StopSignals()
    log_to(layout.log(job))
    logger.info("Attempt %d of the run, in process %d", status.attempt, os.getpid())
    logger.info("Key %s, settings %s", job.key, job.settings.model_dump_json())

    with ExitStack() as stack:
        try:
            signals.install()
            # A job of a killed run may still be at work here; its result is then taken over.
            stack.enter_context(locked(layout.lock(f"{job.name}-{job.key}")))
            stack.callback(remove, layout.scratch(job))
            status.save(layout, job)
            if gpus := job.gpus(manifest.config):
                stack.enter_context(claim_gpus(layout.shared, gpus))
            produce(RunningJob(manifest, job, layout, status, signals), options.script)
        except Stopped:
            logger.info("Stopped by a signal" if signals.received else "Stopped")
            status.state = "stopped"
        except Exception as error:
            logger.exception("Failed")
            status.state, status.error = "failed", cause_of(error, layout)
    try:
        status.save(layout, job)
    except OSError:
        print(f"{job.name}: {status.error or status.state}", file=sys.__stdout__, flush=True)
    if status.state == "stopped" and not signals.received and slurm.is_out_of_time():
        logger.info("The job's time is nearly up, so it goes back into Slurm's queue")
        slurm.requeue()
    return 0 if status.succeeded else 1


def produce(running: RunningJob, script: Path) -> None:
    """Run the job's stage script and publish its result, unless an earlier one stands."""
    job, layout, status = running.job, running.layout, running.status
    results, folder = Results(layout), layout.scratch(job)
    if standing := _standing_result(running):
        logger.info("The inputs are unchanged, so the result stands")
        _publish(running, results, standing)
        _drop_intermediates(running, results)
        status.state = "unchanged"
        return

    check_unchanged(running.spec, job.declaration.reads_text)
    remove(folder)
    if twin := borrow(job, running.spec, layout, running.input_digests, folder):
        logger.info("Another variant has this result")
        record = twin.model_copy(update={"attempt": status.attempt})
        status.warnings, status.shared = twin.warnings, True
    else:
        record = _compute(running, script)
    earlier = results.find(job)
    if earlier and is_dropped(earlier[0]) and earlier[1].is_made_from(job, running.input_digests):
        record.stands_for = earlier[1].digest
    record.save(folder)
    running.signals.defer()
    if layout.ticket(job.key).exists():
        results.install(job, folder)
        _publish(running, results, record)
        _drop_intermediates(running, results)
    else:  # a later attempt has another config
        results.move_aside(folder, layout.superseded_path(job.name, job.key))
    for path in layout.checkpoints(job):
        remove(path)
    status.state, status.usage = "finished", record.usage
    logger.info("Finished in %.1f s: %s", record.usage.seconds, record.metrics)


def _drop_intermediates(running: RunningJob, results: Results) -> None:
    if running.job.stage in CONSUMERS:  # which spares the others reading the whole plan
        for intermediate in running.spec.plan().dropped_by(running.job):
            results.drop_files(intermediate)


def _compute(running: RunningJob, script: Path) -> Record:
    job, layout, status, config = running.job, running.layout, running.status, running.spec.config
    (folder := layout.scratch(job)).mkdir(parents=True)
    # Several processes choose their own devices, and this one must not take a GPU's memory.
    if job.launch(config).is_distributed:
        metrics, usage = run_distributed(running, script)
    else:
        logger.addHandler(Warnings(status, lambda: status.save(layout, job)))
        device = choose_device(config.device if job.gpus(config) else "cpu")
        metrics, usage = running.run_stage(script, device)
    return Record(
        name=job.name,
        stage=job.stage,
        layer=job.layer,
        key=job.key,
        settings=job.settings.model_dump(mode="json"),
        inputs=running.input_digests,
        files={} if job.makes_activations else describe_files(folder),
        figures=metrics,
        warnings=status.warnings,
        usage=usage,
        attempt=status.attempt,
        finished=now(),
    )


def _publish(running: RunningJob, results: Results, record: Record) -> None:
    job, manifest = running.job, running.spec
    if job.declaration.published:
        # An export that has waited for its scores is published with them.
        exports = {
            export: results.require(export, verify=False)[1] for export in job.inputs("export")
        }
        stages = {stored.stage for stored in manifest.jobs}
        Publisher(running.layout).publish(exports | {job: record}, stages)
    results.stamp(job)


def _standing_result(running: RunningJob) -> Record | None:
    """Return the job's earlier result if it is whole and was made from these very bytes."""
    job = running.job
    folder, publisher = running.layout.folder(job), Publisher(running.layout)
    record = read_record(folder)
    if not record or record.key != job.key:
        return None
    results = Results(running.layout)
    if is_dropped(folder) and not is_consumed(job, running.spec.plan(), results, results):
        return None
    if not record.is_made_from(job, running.input_digests):
        return None
    return None if publisher.damage(job, folder, record, thorough=True) else record
