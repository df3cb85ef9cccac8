"""Projects as releases left them open whole, and go on without repeating any work."""

import json
import os
import subprocess
import sys
from contextlib import chdir
from unittest.mock import patch

import pytest
from support.matrix import Named
from support.oracles import stock_scores
from support.project import CHECKOUT, contents
from support.stored import FINISHED, HALF_FINISHED, LOSSES, PROJECTS, SAVED, training_losses
from torch.testing import assert_close
from typer.testing import CliRunner

import gsqflow
from gsqflow import cli
from gsqflow.jobs.running import RunningJob

RESUMING = [stored for stored in HALF_FINISHED if not stored.starts_again]
RESUME = """
import sys
from pathlib import Path
from support.matrix import Named
for folder, name, job in zip(*[iter(sys.argv[1:])] * 3):
    Named(Path(folder), name).finish(job)
"""


def command(project, *words):
    with chdir(project.folder):
        result = CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def variants_of(project, stored):
    return [Named(project.folder, stored.name, name) for name in stored.variants] or [project]


def records(output):
    """Return each result's record by its job's name, straight from the files."""
    paths = set(output.rglob("result.json")) - set(output.glob("logs/**/*"))
    return {record["name"]: record for record in (json.loads(path.read_text()) for path in paths)}


def packed_layers(output):
    return {path: path.read_bytes() for path in output.glob("layers/*/pack/*.safetensors")}


def steps_to_finish(project, job):
    """Run up to `job`, and return how many steps of training that took."""
    with patch.object(RunningJob, "after_step", autospec=True) as after_step:
        project.finish(job)
    return after_step.call_count


@pytest.mark.parametrize("source", ["config", "output"])
@pytest.mark.parametrize("stored", PROJECTS, ids=str)
def test_it_opens_through_status_report_and_the_api(stored, source, tmp_path):
    project = stored.unpack(tmp_path)
    path = getattr(project, source)
    command(project, "status", path, "--verify")
    command(project, "report", path)
    for variant in variants_of(project, stored):
        results, name = records(variant.output), variant.variant or None
        assert "<html" in (variant.output / "report.html").read_text()
        with chdir(tmp_path):
            run = gsqflow.open_run(path, variant=name)
        assert set(run.jobs()["name"]) == set(results)
        if not stored.killed:
            assert run.metrics["kl"] == variant.read("metrics.json")["kl"]


@pytest.mark.parametrize("stored", RESUMING, ids=str)
def test_a_killed_project_goes_on_from_its_checkpoint(stored, tmp_path):
    project = stored.unpack(tmp_path)
    assert steps_to_finish(project, stored.killed) == stored.steps - SAVED
    assert len(training_losses(project.output, stored.killed)) == stored.steps
