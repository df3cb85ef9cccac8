"""What surrounds a job on a GPU: the check, the worker that stays, and Slurm's time."""

import os
import re
import shutil
import signal
import time
import warnings

import pytest
import torch
from support.direct import Direct
from support.families import make_family
from support.moments import EVERY_STEP
from support.project import BIN, CHECKOUT, Project, contents
from support.stopping import killed_after
from support.tiny import make_model

from gsqflow.device import choose_device
from gsqflow.errors import GsqflowError
from gsqflow.jobs import server, slurm
from gsqflow.jobs.execute import execute
from gsqflow.jobs.gpu_check import check_device
from gsqflow.jobs.signals import StopSignals
from gsqflow.methods.gsq import kernels
from gsqflow.models.sources.checkpoint import CPU


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Put a stand-in for a program on the PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write


needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")


@needs_no_gpu
@pytest.mark.parametrize(
    "printed", ["0, GPU-ab, Some Card, 24564", "NVML: Driver/library version mismatch"]
)
def test_a_gpu_that_torch_cannot_use_is_an_error_unless_it_is_unwanted(
    printed, program, monkeypatch
):
    program("nvidia-smi", f"echo '{printed}'")
    with pytest.raises(GsqflowError, match=r"has a GPU .* can't use it.*`device: cpu`"):
        choose_device("auto")
    assert choose_device("cpu") == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto") == CPU


@needs_no_gpu
def test_a_run_finds_that_before_its_first_job(program, tmp_path):
    program("nvidia-smi", "echo '0, GPU-ab, Some Card, 24564'")
    project = Project.create(tmp_path, device="auto")
    assert "(Some Card), but torch can't use it" in project.gsqflow("run", ok=False)
    assert not project.statuses()


@pytest.mark.long  # in Triton's interpreter
@pytest.mark.filterwarnings("error")
def test_the_server_keeps_pythons_warning_about_threads_from_the_user(monkeypatch):
    def fork():
        message = "This process (pid=1) is multi-threaded, use of fork() may lead to deadlocks"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        return 2

    monkeypatch.setattr(os, "fork", fork)
    assert server.fork(int) == 2


@pytest.mark.long
def test_the_check_passes_right_kernels_and_fails_a_wrong_one(monkeypatch):
    assert len(check_device(CPU, "triton")) == 13
    update = kernels.FusedCodes.update
    monkeypatch.setattr(kernels.FusedCodes, "update", lambda own, g, *more: update(own, -g, *more))
    with pytest.raises(GsqflowError, match=r"training uniform codes is wrong.*kernels: plain"):
        check_device(CPU, "triton")


@needs_no_gpu
def test_one_worker_runs_a_gpus_jobs_saves_on_a_signal_and_is_replaced(
    finished, tmp_path, monkeypatch
):
    """The GPU is only a name here, so the worker computes on the CPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-none")
    project = Project.create(tmp_path / "own", device="auto", gumbel={"steps": 5000})
    log, run = project.output / "logs/layers/000/gumbel.log", project.start()
    while not (log.exists() and "Step 2 of" in log.read_text()):
        assert run.poll() is None, run.communicate()[0]
        time.sleep(0.01)
    os.kill(run.pid, signal.SIGTERM)
    run.communicate(timeout=120)
    assert project.statuses()["layers/000/gumbel"]["state"] == "stopped"
    assert "Saved a checkpoint" in log.read_text()

    project.configure(device="auto")
    project.run()
    assert project.export() == finished.export()

    def process_of(job):
        text = (project.output / f"logs/{job}.log").read_text()
        assert text.count("Finished in") == 1  # and no later job's lines
        return re.findall(r"in process (\d+)", text)[-1]

    on_the_gpu = {process_of(f"layers/002/{stage}") for stage in ("hessian", "gptq", "gumbel")}
    assert on_the_gpu == {process_of("evaluate")} != {process_of("layers/002/pack")}


def test_jobs_that_wait_for_the_one_gpu_do_not_hold_up_its_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-none")
    project = Project.create(tmp_path, device="auto", schedule="parallel", gumbel={"steps": 2})
    run = project.start(BIN / "gsqflow", "run", project.config, "--cores", "3")
    try:
        printed = run.communicate(timeout=240)[0]
    finally:
        if run.poll() is None:
            os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == 0, printed


def test_a_job_that_is_out_of_slurms_time_saves_and_requeues_itself(program, tmp_path, monkeypatch):
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path, gumbel={"steps": 3})
    project.finish("layers/000/gumbel")
    expected = contents(project.output / "layers/000/gumbel")["weights.safetensors"]
    shutil.rmtree(project.output / "layers/000/gumbel")
    project.finish("layers/000/gptq")

    now = int(time.time())
    program("squeue", f"echo {now - 3000} {now + 500}")
    program("scontrol", f'echo "$@" >> {tmp_path}/asked')
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gsqflow.jobs.execute.log_to", lambda _: None)
    monkeypatch.setattr(StopSignals, "install", lambda _: None)
    monkeypatch.setattr("gsqflow.jobs.execute.logger.addHandler", lambda _: None)
    slurm._time_to_stop.cache_clear()
    key = project.survey().plan.at(0, "gumbel").key
    script = str(CHECKOUT / "stages/gumbel.py")
    arguments = [script, f"--output={project.output}", f"--key={key}", "--threads=1"]
    assert [execute(arguments) for _ in range(3)] == [1, 1, 0]
    assert (tmp_path / "asked").read_text() == 2 * "requeue 77\n"
    assert contents(project.output / "layers/000/gumbel")["weights.safetensors"] == expected

    program("squeue", f"echo {now - 3000} {now + 700}")
    slurm._time_to_stop.cache_clear()
    assert not slurm.is_out_of_time()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_pool_of_int8_windows_trains_and_resumes_to_the_same_bytes(family, tmp_path):
    make_family(tmp_path / "model", family, num_hidden_layers=2)
    stage, shard = ("gumbel", None) if family == "llama" else ("expert_gumbel", 0)
    project = Direct.around(tmp_path, gumbel={"steps": 12})
    plain = project.finish().record(1, stage, shard).metrics
    project.configure(gumbel={"steps": 12, "pool": 6}, activation_type="int8", **EVERY_STEP)
    pooled, expected = project.finish().record(1, stage, shard).metrics, project.export()
    # Rounding alone changes some codes, which moves so small a model's losses by a tenth or more.
    for name in ("gptq_loss", "trained_loss"):
        assert plain[name] != pooled[name] == pytest.approx(plain[name], rel=0.25)
    shutil.rmtree(project.output)
    with killed_after(stage, steps=7):
        project.finish()
    assert project.finish().record(1, stage, shard).metrics == pooled
    assert project.export() == expected
