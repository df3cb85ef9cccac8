"""Variants in one DAG, and staged layers, through Snakemake."""

import csv
import json
import os
import re
import signal

import pytest
from support.direct import Direct
from support.moments import EVERY_STEP, paused
from support.project import Project, contents

import gsqflow
from gsqflow.config.variants import load_sweep
from gsqflow.errors import GsqflowError

VARIANTS = {
    "two": None,
    "later": {"layers": {1: {"quant": {"bits": "ternary"}}}},
    "mixed": {"target_bits": 2.5, "gumbel": {"steps": 0}},
}


def computed(project, variant):
    logs = project.output / "variants" / variant / "logs"
    statuses = {path: json.loads(path.read_text()) for path in logs.rglob("*.json")}
    own = (path for path, status in statuses.items() if not status["shared"])
    return {str(path.relative_to(logs).with_suffix("")) for path in own}


def test_a_sweep_shares_what_it_can_and_gives_the_bytes_of_separate_runs(tmp_path):
    project = Project.create(tmp_path / "sweep", layers=2, variants=VARIANTS)
    printed = project.gsqflow("run", "--cores", "2")
    assert computed(project, "later") == {"export", "evaluate"} | {
        f"layers/001/{stage}" for stage in ("hessian", "gptq", "gumbel", "pack")
    }
    assert not computed(project, "mixed") & {"tokens/calibration", "capture"}
    assert not list(project.output.glob("variants/*/activations/*"))

    with (project.output / "sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["variant"] for row in rows] == list(VARIANTS)
    for row in rows:
        metrics = gsqflow.open_run(project.output, row["variant"]).metrics
        assert (
            float(row["kl"]) == metrics["kl"] and int(row["model_bytes"]) == metrics["model_bytes"]
        )
        assert float(row["seconds"]) > 0 and f"{metrics['kl']:.4f}" in printed
    alone = Direct.create(tmp_path / "alone", layers=2)
    alone.configure(**VARIANTS["later"])
    alone.finish()
    assert alone.export().items() < contents(project.output / "variants/later/model").items()

    assert "Nothing to be done" in project.gsqflow("run")
    states = json.loads(project.gsqflow("status", "--verify", "--json"))
    assert [each["state"] for each in states.values()] == ["finished"] * 3
    project.gsqflow("rerun", "--variant", "later", "--layer", "0", "--stage", "gptq")
    assert "layers/000/gptq" in computed(project, "later")


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({"../x": {}}, "names a folder"),
        ({"=1+1": {}}, "names a folder"),
        ({"a": {}, "A": {}}, "differ only in case"),
        ({"a": {"threads": 2}}, "`threads` is the same for all variants"),
        (
            [{"name": "a", "quant": {"bit": 2}}],
            "variant a, is not valid:\n.*did you mean quant.bits",
        ),
    ],
)
def test_bad_variants_are_refused(variants, message, tmp_path):
    project = Project(tmp_path)
    project.configure(variants=variants)
    with pytest.raises(GsqflowError, match=message):
        load_sweep([project.config])


def test_a_phase_that_is_killed_resumes_to_the_same_bytes(tmp_path):
    gumbel = {"steps": 6, "hessian_steps": 6, "noise_batch": 2, "clip": 0.01}
    changes = {"recipe": "paper", "quant": {"bits": "ternary"}, "gumbel": gumbel, "layers": 1}
    expected = Direct.create(tmp_path / "whole", **changes)
    expected.finish()
    project = Project.create(tmp_path / "killed", **changes, **EVERY_STEP)
    with paused(project, {"path": "checkpoints/layers-000-gumbel-vo", "after": 3}) as (run, _):
        os.killpg(run.pid, signal.SIGKILL)
        run.communicate(timeout=300)
    assert "layers/000/gumbel-qk" not in project.run()
    log = (project.output / "logs/layers/000/gumbel-vo.log").read_text()
    assert "Resuming after step 3" in log and re.search(r"soft [\d.e-]+, hard [\d.e-]+", log)
    assert project.export() == expected.export()
