"""Real runs, stopped at chosen moments and started again with the same command."""

import itertools
import os
import re
import signal
import time

import psutil
import pytest
from support.moments import EVERY_STEP, MID_TRAINING, STEPS, paused, publishing, steps_taken
from support.project import BIN, Project

STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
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
@pytest.mark.long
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


def test_a_signal_to_the_run_or_to_its_group_saves_a_checkpoint_between_intervals(tmp_path):
    project = Project.create(tmp_path, max_layers=1, gumbel={"steps": 5000})
    log, taken = project.output / "logs/layers/000/gumbel.log", 0
    for send, number in itertools.product((os.killpg, os.kill), STOPPING):
        run = project.start()
        while not (log.exists() and f"Step {taken + 2} of" in log.read_text()):
            assert run.poll() is None, run.communicate()[0]
            time.sleep(0.005)
        send(run.pid, number)
        run.wait()
        assert project.statuses()["layers/000/gumbel"]["state"] == "stopped"
        printed = run.communicate(timeout=120)[0]
        assert "The same command goes on" in printed and "Traceback" not in printed
        assert project.attempts()[-1]["status"] == "interrupted"
        taken = len(steps_taken(project, 0))
        assert steps_taken(project, 0) == list(range(1, taken + 1))
    assert log.read_text().count("Resuming after") == 5


def test_under_nohup_a_hang_up_changes_nothing_and_a_kill_leaves_no_temporary_folder(tmp_path):
    project = Project.create(tmp_path, layers=1, gumbel={"steps": 0})
    (temporary := tmp_path / "temporary").mkdir()
    command = "env", f"TMPDIR={temporary}", "nohup", BIN / "gsqflow", "run", project.config
    with paused(project, publishing("capture"), *command) as (run, job):
        os.killpg(run.pid, signal.SIGHUP)
        assert psutil.Process(job).environ()["TMPDIR"] == str(temporary)
        # All that is there now is what a kill would leave. torch keeps a cache there.
        assert [p.name for p in temporary.iterdir() if "torchinductor" not in p.name] == []
    assert run.communicate(timeout=120) and run.returncode == 0


def test_a_signal_after_the_last_step_lets_the_training_finish(finished):
    finished.configure(layers={2: {"gumbel": {"batch": 3}}})
    with paused(finished, {"path": r"scratch/layers-002-gumbel-\w+/result\.json$"}) as (run, job):
        os.kill(job, signal.SIGTERM)
    run.communicate(timeout=120)
    assert finished.read("layers/002/gumbel/result.json")["settings"]["gumbel"]["batch"] == 3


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


@pytest.mark.long
def test_finished_jobs_leave_no_threads_behind(tmp_path):
    """Snakemake's timers pile up only while a job waits for a core, as in this sweep."""
    project = Project.create(tmp_path, gumbel={"steps": 0}, variants={"a": {}, "b": {"seed": 1}})
    command = BIN / "gsqflow", "run", project.config, "--cores", "1"
    with paused(project, publishing("export"), *command) as (run, _):
        threads = psutil.Process(run.pid).num_threads()
        layer_jobs = len(list(project.output.glob("variants/*/layers/*/*/result.json")))
    assert run.communicate(timeout=300) and run.returncode == 0
    assert threads < layer_jobs
