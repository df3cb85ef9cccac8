"""Real runs, stopped at chosen moments and started again with the same command."""

import os
import re
import signal
import time

import psutil
import pytest
from support.moments import EVERY_STEP, MID_TRAINING, STEPS, paused, publishing, steps_taken
from support.project import BIN, Project

# Layer 0's training is published, but Snakemake doesn't know yet.
JUST_TRAINED = {"path": r"scratch/layers-000-gumbel|logs/layers/000/gumbel\.json$", "after": 3}
MOMENTS = [
    publishing("preflight"),
    publishing("tokens/calibration"),
    publishing("capture"),
    publishing("layers/000/hessian"),
    publishing("layers/000/gptq"),
    JUST_TRAINED,
    publishing("layers/000/pack"),
    publishing("layers/000/propagate"),
    MID_TRAINING,
    publishing("layers/002/gumbel"),
    publishing("export"),
    publishing("evaluate"),
]


@pytest.mark.parametrize("victim", ["process group", "snakemake alone"])
def test_kill_9_at_every_stage_loses_nothing(victim, baseline, tmp_path):
    project = Project.create(tmp_path, **EVERY_STEP)
    for moment in MOMENTS:
        with paused(project, moment) as (run, _):
            (os.killpg if victim == "process group" else os.kill)(run.pid, signal.SIGKILL)
            run.wait()
    project.run()
    assert project.export() == baseline.export()
    assert project.trained_losses() == baseline.trained_losses()
    assert project.read("metrics.json") == baseline.read("metrics.json")
    assert steps_taken(project, 0) == steps_taken(project, 2) == STEPS
    # The step whose checkpoint was cut short is the only work that may be done twice.
    assert steps_taken(project, 1) == (sorted([*STEPS, 6]) if victim == "process group" else STEPS)
    assert {attempt["status"] for attempt in project.attempts()[: len(MOMENTS) - 1]} == {
        "interrupted"
    }
    assert not list(project.output.glob("activations/*")) + list(
        project.output.glob(".work/checkpoints/*")
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_between_intervals(number, tmp_path):
    project = Project.create(tmp_path, max_layers=1, gumbel={"steps": 400})
    log = project.output / "logs/layers/000/gumbel.log"
    run = project.start(forked=False)
    while not (log.exists() and "Step 3 of" in log.read_text()):
        assert run.poll() is None, run.communicate()[0]
        time.sleep(0.005)
    os.killpg(run.pid, number)
    printed = run.communicate(timeout=120)[0]
    assert "The same command goes on" in printed and "Traceback" not in printed
    assert project.attempts()[-1]["status"] == "interrupted"
    assert len(steps_taken(project, 0)) < 400
    project.run()
    assert steps_taken(project, 0) == list(range(1, 401))


def test_a_signal_after_the_last_step_lets_the_training_finish(finished):
    finished.configure(layers={2: {"gumbel": {"batch": 3}}})
    with paused(finished, {"path": r"scratch/layers-002-gumbel-\w+/result\.json$"}) as (run, job):
        os.kill(job, signal.SIGTERM)
    run.communicate(timeout=120)
    assert finished.read("layers/002/gumbel/result.json")["settings"]["batch"] == 3


def test_a_second_run_is_refused_and_a_killed_job_is_reported(baseline, tmp_path):
    project = Project.create(tmp_path, **EVERY_STEP)
    with paused(project, MID_TRAINING) as (run, job):
        assert "Another run is using" in project.gsqflow("run", ok=False)
        assert "Another run is using" in project.gsqflow("rerun", "--layer", "0", ok=False)
        assert re.search(r"001 .* running .*: running, ", project.gsqflow("status"), re.DOTALL)
        os.kill(job, signal.SIGKILL)
        assert "layer 001 (2 of 3) gumbel was killed" in run.communicate(timeout=120)[0]

    checkpoint = next(project.output.glob(".work/checkpoints/layers*"))
    data = checkpoint.read_bytes()
    checkpoint.write_bytes(data[:-999] + bytes([data[-999] ^ 1]) + data[-998:])
    project.run()
    assert f"{checkpoint.name} is damaged" in project.printed
    assert project.export() == baseline.export()
    assert project.trained_losses() == baseline.trained_losses()


def test_a_full_disk_and_then_a_changed_config(baseline, tmp_path):
    project = Project.create(tmp_path, gumbel={"batch": 3}, **EVERY_STEP)
    assert "is full" in project.gsqflow(
        "run", ok=False, fault=MID_TRAINING | {"action": "disk_full"}
    )
    project.configure(**EVERY_STEP)
    assert "is full" in project.gsqflow(
        "run", ok=False, fault=MID_TRAINING | {"action": "disk_full"}
    )
    project.run()
    assert project.export() == baseline.export()
    assert project.trained_losses() == baseline.trained_losses()
    assert steps_taken(project, 1) == STEPS[:6] + STEPS[:6] + STEPS[5:]


def test_a_disk_too_full_for_the_manifest_is_still_explained(tmp_path):
    fault = {"action": "disk_full", "path": r"manifest\.json$|scratch/preflight", "after": 1}
    printed = Project.create(tmp_path).gsqflow("run", ok=False, fault=fault)
    assert "is full" in printed and "OSError" not in printed


def test_edits_during_a_run_are_ignored_or_caught(baseline, tmp_path):
    project = Project.create(tmp_path)
    with paused(project, publishing("capture")) as (run, _):
        project.configure(quant={"bits": 4})
    assert run.communicate(timeout=300) and run.returncode == 0
    assert project.export() == baseline.export()
    assert project.trained_losses() == baseline.trained_losses()

    with paused(project, publishing("layers/000/gptq")) as (run, _):
        (tmp_path / "model/config.json").write_text("{}")
    assert "config.json changed during the run" in run.communicate(timeout=300)[0]


def test_finished_jobs_leave_no_threads_behind(tmp_path):
    """Snakemake's timers pile up only while a job waits for a core, as in this sweep."""
    project = Project.create(tmp_path, gumbel={"steps": 0}, variants={"a": {}, "b": {"seed": 1}})
    command = BIN / "gsqflow", "run", project.config, "--cores", "1"
    with paused(project, publishing("export"), *command) as (run, _):
        threads = psutil.Process(run.pid).num_threads()
        layer_jobs = len(list(project.output.glob("variants/*/layers/*/*/result.json")))
    assert run.communicate(timeout=300) and run.returncode == 0
    assert threads < layer_jobs
