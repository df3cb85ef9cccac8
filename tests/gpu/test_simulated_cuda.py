"""The real CUDA branches, on a simulated device. One subprocess runs them, and reports."""

import json
import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from support.needs import lacking
from support.oracles import stock_scores
from support.project import CHECKOUT, Project, contents
from support.simulated_cuda.product import gpu_stages
from support.simulated_cuda.scenarios import STEPS, TRAINING, WHOLE_RUNS, one_linear, spoilt
from support.simulated_cuda.shim import Unavailable, build_shim

import gsqflow
from gsqflow.files import locked

SCRIPT = """
import pathlib, support.simulated_cuda
support.simulated_cuda.install()
from support.simulated_cuda.report import write_report
write_report(pathlib.Path("report.json").absolute())
"""
MIXED = "Expected all tensors to be on the same device"
CAPTURING = "not permitted when stream is capturing"
RESUMED = "Resuming after step 1"

pytestmark = pytest.mark.long  # all of them wait for the one simulation


class Simulation:
    def __init__(self, folder):
        self.folder, self.report = folder, json.loads((folder / "report.json").read_text())

    def outcome(self, name):
        """Return the report of a scenario that must have finished."""
        if error := self.report[name]["error"]:
            pytest.fail(error, pytrace=False)
        return self.report[name]

    def project(self, name):
        self.outcome(name)
        return Project(self.folder / name)

    def run(self, name):
        return gsqflow.open_run(self.project(name).output)

    def trained_bytes(self, name):
        files = contents(self.project(name).output / TRAINING)
        return files["weights.safetensors"], files["losses.safetensors"]

    def count(self, name, kind):
        return self.outcome(name)["counts"].get(kind, 0)


@pytest.fixture(scope="session")
def simulation(tmp_path_factory, worker_id):
    """It runs once for all test processes, even if it fails."""
    shared = tmp_path_factory.getbasetemp()
    folder = (shared if worker_id == "master" else shared.parent) / "simulated-cuda"
    printed = folder / "printed.txt"
    with locked(folder.with_suffix(".lock")):
        try:
            build_shim()
        except Unavailable as error:
            lacking(str(error))
        if not printed.exists():
            folder.mkdir()
            paths = {"PYTHONPATH": f"{CHECKOUT / 'tests'}:{CHECKOUT / 'src'}"}
            with printed.open("w") as output:
                command = [sys.executable, "-X", "faulthandler", "-c", SCRIPT]
                options = {"cwd": folder, "env": os.environ | paths, "timeout": 900}
                subprocess.run(command, stdout=output, stderr=output, **options)
    assert (folder / "report.json").exists(), printed.read_text()
    return Simulation(folder)


def test_every_stage_that_uses_a_gpu_has_run_on_the_device_and_no_other(simulation):
    ran = {stage for name in WHOLE_RUNS for stage in simulation.outcome(name)["stages"]}
    assert ran == gpu_stages()


def held_out_losses(project):
    """Return the losses of every job that trains, before and after."""
    records = [
        *project.output.glob("layers/*/*/result.json"),
        *project.output.glob("distill/result.json"),
    ]
    return {
        f"{path.parent.relative_to(project.output)} {name}": value
        for path in records
        for name, value in json.loads(path.read_text())["figures"].items()
        # A first layer may inherit nothing but the rounding of its own precision.
        if name.endswith("_loss") and (name, path.parts[-3]) != ("inherited_loss", "000")
    }


def first_hessians(project):
    """Return those that lie behind nothing quantized."""
    return {
        name: tensor
        for path in project.output.glob("layers/000/hessian*/statistics.safetensors")
        for name, tensor in load_file(path).items()
        if name.startswith("self_attn") and name.endswith("hessian")
    }


@pytest.mark.parametrize("name", WHOLE_RUNS)
def test_the_results_are_close_to_those_on_a_cpu(simulation, name, tmp_path):
    WHOLE_RUNS[name](tmp_path, "cpu", until="export")
    on_device, on_cpu = simulation.project(name), Project(tmp_path)
    hessians, losses = first_hessians(on_cpu), held_out_losses(on_cpu)
    assert losses and (hessians or name == "factors")
    for linear, expected in hessians.items():
        assert (first_hessians(on_device)[linear] - expected).norm() < 0.01 * expected.norm()
    # Rounding alone changes some codes, which moves so small a model's losses by a tenth.
    assert held_out_losses(on_device) == pytest.approx(losses, rel=0.25)


@pytest.mark.parametrize(
    ("name", "export"), [("dense", "model"), ("experts", "model"), ("factors", "model-dense")]
)
def test_the_scores_are_those_of_stock_transformers(simulation, name, export):
    project, run = simulation.project(name), simulation.run(name)
    windows = run.tokens("evaluation").long()
    expected = stock_scores(project.output / export, project.folder / "model", windows)
    assert {key: run.metrics[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_a_model_that_bfloat16_spoils_gets_the_results_of_a_cpu_in_float32(simulation, tmp_path):
    spoilt(tmp_path, "cpu")
    on_device, on_cpu = simulation.project("spoilt"), Project(tmp_path)
    for job, loss in (("layers/000/gumbel", "gptq_loss"), ("distill", "packed_loss")):
        actual, expected = (p.read(f"{job}/result.json")["figures"] for p in (on_device, on_cpu))
        assert actual[loss] == pytest.approx(expected[loss], rel=1e-3)
    assert simulation.count("dense", "matmuls in torch.bfloat16") > 0
    assert simulation.count("spoilt", "matmuls in torch.bfloat16") == 0


@pytest.mark.parametrize("name", ["dense", "experts", "factors", "k_quant"])
def test_samples_are_generated(simulation, name):
    """`evaluate` goes on without them after any error, so one would otherwise pass unseen."""
    assert simulation.project(name).read("evaluate/samples.json")["samples"]


def test_the_original_gets_right_the_tasks_that_stock_transformers_answered(simulation):
    scores = simulation.run("dense").tasks().set_index("task")
    assert scores["original"].to_dict() == {"pick": 1, "answers": 1}


@pytest.mark.parametrize("name", ["dense", "experts", "factors", "thinking"])
def test_each_trainer_resumes_from_a_checkpoint(simulation, name):
    assert RESUMED in simulation.outcome(name)["log"]


def test_the_kernels_train_as_they_do_on_a_cpu(simulation, tmp_path):
    """In bfloat16, rounding alone tips the sign of some step, and the losses part for good."""
    on_cpu = one_linear(tmp_path, "cpu", kernels="triton", precision="float32").finish(TRAINING)
    assert simulation.count("float32", "Triton launches") > 0
    assert list(simulation.run("float32").losses(0)["loss"]) == pytest.approx(
        list(on_cpu.losses(0)["loss"]), rel=1e-3
    )


def test_a_replayed_graph_gives_the_bytes_of_no_graph(simulation):
    assert simulation.count("graph", "graph replays") == STEPS - 2
    assert simulation.count("no graph", "graph replays") == 0
    assert simulation.trained_bytes("graph") == simulation.trained_bytes("no graph")


def test_each_of_several_draws_is_replayed_and_gives_the_bytes_of_no_graph(simulation):
    replayed, launched = "two draws, graph", "two draws, no graph"
    assert simulation.count(replayed, "graph replays") == 2 * STEPS - 2
    assert simulation.trained_bytes(replayed) == simulation.trained_bytes(launched)


def test_streamed_data_gives_the_same_bytes(simulation):
    assert simulation.count("streamed", "tensors passed between streams") > 0
    assert simulation.count("no graph", "tensors passed between streams") == 0
    assert simulation.trained_bytes("streamed") == simulation.trained_bytes("no graph")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_pool_gives_the_same_bytes_on_the_device_and_on_the_host(simulation, family):
    held, spilt = (simulation.project(f"{family}, pool on the {p}") for p in ("device", "host"))
    assert held.export() == spilt.export()
    assert (
        simulation.outcome(f"{family}, pool on the host")["counts"]["uploads"]
        > (simulation.outcome(f"{family}, pool on the device")["counts"]["uploads"])
    )


def test_a_small_card_writes_with_a_rounded_copy_and_distils_as_a_large_one(simulation):
    assert "4-bit copy" in simulation.outcome("small card")["log"]
    assert "4-bit copy" not in simulation.outcome("large card")["log"]
    small, large = (held_out_losses(simulation.project(f"{n} card")) for n in ("small", "large"))
    assert "distill packed_loss" in small and small == pytest.approx(large, rel=0.1)


def test_the_device_passes_the_check_at_the_start(simulation):
    assert "passed its check" in simulation.outcome("check")["log"]


def test_a_resumed_job_records_its_graph_anew_and_gives_the_same_bytes(simulation):
    assert RESUMED in simulation.outcome("resumed")["log"]
    assert simulation.count("resumed", "graph replays") == STEPS - 3
    assert simulation.trained_bytes("resumed") == simulation.trained_bytes("no graph")


def test_a_tensor_left_on_the_cpu_fails_its_job(simulation):
    assert MIXED in simulation.report["left on the cpu"]["error"]


def test_a_wait_during_capture_fails_its_job(simulation):
    error = simulation.report["wait while capturing"]["error"]
    assert CAPTURING in error and "set `cuda.graphs: false`" in error


def test_a_step_that_always_waits_is_noticed_and_runs_without_a_graph(simulation):
    assert "waits for the GPU" in simulation.outcome("wait in every step")["log"]
    assert simulation.count("wait in every step", "graph replays") == 0
    assert simulation.trained_bytes("wait in every step") == simulation.trained_bytes("no graph")


def test_the_device_refuses_what_cuda_refuses_and_no_more(simulation):
    expected = {
        "adding a host tensor": MIXED,
        "joining a host tensor": MIXED,
        "adding to a host scalar in place": MIXED,
        "indexing the host from the device": "indices should be either on cpu",
        "numpy": "can't convert cuda:0",
        "a host generator": "Expected a 'cuda' device type for generator",
        "a captured item": CAPTURING,
        "a captured download": CAPTURING,
        "a captured upload": CAPTURING,
        "a captured mask": CAPTURING,
        "a captured nonzero": CAPTURING,
        "a captured synchronize": CAPTURING,
    }
    errors = {case: error for case, error in simulation.report["misuse"].items() if error}
    assert errors.keys() == expected.keys()
    for case, message in expected.items():
        assert message in errors[case]


def test_a_graph_runs_only_when_replayed_and_keeps_the_numbers_of_the_host(simulation):
    assert simulation.report["totals of a graph"] == [0, 2 * 3, 2 * 3 + 10 * 3]
