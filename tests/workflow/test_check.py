"""`gsqflow check`."""

import getpass
from pathlib import Path

import pytest
from support.project import BIN, Project

from gsqflow.commands import check
from gsqflow.errors import GsqflowError
from gsqflow.planning.cost.speeds import SWITCH
from gsqflow.planning.graph.registry import STAGES


@pytest.mark.long
def test_this_machine_passes_with_every_stage_that_takes_a_gpu(tmp_path):
    from support.simulated_cuda.product import gpu_stages

    environment = {"XDG_CACHE_HOME": str(tmp_path / "cache"), SWITCH: "1"}
    Project(tmp_path).call(BIN / "gsqflow", "check", "--config", "threads=1", **environment)
    report = (tmp_path / "gsqflow-check.md").read_text()
    assert "FAILED" not in report and "TFLOP/s" in report and "GPTQ for a codebook" in report
    untried = set(report.partition("These weren't tried: ")[2].strip(".\n").split(", "))
    assert untried < STAGES.keys() and untried.isdisjoint(gpu_stages())
    assert len(list(tmp_path.glob("cache/gsqflow/speeds/*.json"))) == 1


def test_a_failure_is_reported_without_paths_and_the_other_steps_go_on(tmp_path, monkeypatch):
    def fail(_config):
        raise OSError(f"{Path.home()}/secret plans/x.so and /data/{getpass.getuser()}/y.so")

    monkeypatch.setattr(check, "_speed", fail)
    monkeypatch.setattr(check, "RUNS", {})
    assert not check.check({"device": "cpu"}, tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert "**Speed:** FAILED" in report and "**Kernels:** ok" in report and "y.so" in report
    assert not any(word in report for word in (str(Path.home()), "/data", getpass.getuser()))


@pytest.mark.parametrize(("changes", "report"), [({"model": "m"}, "a.md"), ({}, "no/a.md")])
def test_bad_input_is_refused_at_once(changes, report, tmp_path):
    with pytest.raises(GsqflowError, match=r"takes only|--report"):
        check.check(changes, tmp_path / report)
