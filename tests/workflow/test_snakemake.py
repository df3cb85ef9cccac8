"""What a Snakemake user meets: targets, flags, graphs, and the workflow as a module."""

import json
import re
import zipfile
from collections import Counter
from importlib import metadata

import pytest
from support.project import BIN, CHECKOUT, OUTPUT, Project, contents, layer_jobs, replay
from typer.testing import CliRunner

from gsqflow.cli import app
from gsqflow.driver.real_files import require_job_of
from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.registry import STAGES
from gsqflow.store.output import look_at

PACKED = "layers/001/pack/packed.safetensors"
USERS_SNAKEFILE = """
import gsqflow

configfile: "config.yaml"

module quantize:
    snakefile: gsqflow.snakefile()
    config: config

use rule * from quantize as gsq_*

use rule evaluate from quantize as gsq_evaluate with:
    priority: 5

rule gather:
    default_target: True
    input: expand("{output}/{name}", output=config["output"], name=config["wanted"])
    output: "gathered/metrics.json"
    message: "Gathering for the user"
    run:
        shell("cp -r {input:q} gathered/")

rule upload:
    input: rules.gsq_all.input
    output: touch("uploaded")

onsuccess:
    print("The user's hook")
"""


def results(project):
    """All files of the results, without the stamps that are Snakemake's to delete."""
    own = ("layers/", "export/", "evaluate/", "model/", "metrics.json")
    files = contents(project.output).items()
    return {name: data for name, data in files if name.startswith(own) and ".done" not in name}


def edges(dot):
    """Count the edges between the jobs of each two rules."""
    rules = dict(re.findall(r'(\d+)\[label = "(\w+)', dot))
    return Counter((rules[a], rules[b]) for a, b in re.findall(r"(\d+) -> (\d+)", dot))


def job_counts(printed):
    return {rule: int(count) for rule, count in re.findall(r"^(\w+) +(\d+)$", printed, re.M)}


def test_each_rule_names_the_inputs_that_its_stage_declares():
    text = "".join(path.read_text() for path in CHECKOUT.glob("rules/*.smk"))
    found = set()
    for rule in re.split(r"^rule ", text, flags=re.M):
        if stage := re.search(r'flow\.command\("(\w+)"\)', rule):
            roles = re.findall(r'(\w+)=flow\.reads\("(\w+)"\)', rule)
            assert sorted(roles) == sorted((role, role) for role in STAGES[stage[1]].inputs)
            assert "after=flow.waits_for" in rule and rule.startswith(stage[1])
            found.add(stage[1])
    assert found == set(STAGES)


def test_a_finished_run_has_its_true_graph_and_a_report(finished):
    graph = edges(finished.snakemake("--dag"))
    assert graph["hessian", "gptq"] == graph["gptq", "gumbel"] == graph["pack", "export"] == 3
    assert graph["pack", "propagate"] == graph["propagate", "gumbel"] == 2
    assert {a for a, b in graph if b == "all"} == {"evaluate", "result_file", "html_report"}

    finished.snakemake("--report", "report.zip")
    with zipfile.ZipFile(finished.folder / "report.zip") as report:
        held = {name.rpartition("/")[2]: report.read(name) for name in report.namelist()}
        pages = [report.read(name) for name in report.namelist() if name.endswith(".html")]
    for name in ("metrics.json", "layers.csv"):
        assert held[name] == (finished.output / name).read_bytes()
    assert (finished.output / "report.html").read_bytes() in pages


def test_forcing_retrains_what_the_target_needs_and_loses_nothing(finished, baseline):
    before, target = contents(finished.output), f"{OUTPUT}/{PACKED}"
    printed = finished.gsqflow("run", "-n", "-F")
    assert "Would recompute preflight" in printed and job_counts(printed)["hessian"] == 3
    assert contents(finished.output) == before

    jobs = finished.run(target, "-R", "gumbel")
    assert jobs == replay(1) | layer_jobs([0, 1], ["gumbel"])
    assert finished.printed.startswith("Recomputing layers/000/gumbel, layers/001/gumbel.\nmodel")
    assert len(list(finished.output.glob("superseded/*gumbel*-replaced/weights.*"))) == 2
    for name, data in results(baseline).items():
        if name.endswith(".safetensors"):
            assert (finished.output / name).read_bytes() == data

    before = results(finished)
    finished.snakemake(target, f"{OUTPUT}/metrics.json", "all", "--delete-all-output")
    assert not list(finished.output.rglob("*.done"))
    assert results(finished) == before


def test_forcing_all_of_a_users_workflow_retrains_nothing(finished):
    (finished.folder / "Snakefile").write_text(USERS_SNAKEFILE)
    finished.configure(wanted=[PACKED, "metrics.json", "model"])
    before = contents(finished.output)
    printed = finished.call(BIN / "snakemake", "gather", "--cores", "1", "-F")
    assert "Gathering for the user" in printed and contents(finished.output) == before
    printed = finished.call(BIN / "snakemake", "gather", "-n", "-F", "-R", "gsq_pack")
    assert "Would recompute layers/000/pack, layers/001/pack, layers/002/pack." in printed


def test_a_users_workflow_takes_results_from_the_module(finished):
    (finished.folder / "Snakefile").write_text(USERS_SNAKEFILE)
    wanted = [PACKED, "metrics.json", "report.html", "model"]
    gathered = finished.folder / "gathered"

    def run(**changes):
        finished.configure(wanted=wanted, **changes)
        return finished.call(BIN / "snakemake", "gather", "upload", "--cores", "1")

    gathered.mkdir()
    (gathered / "metrics.json").write_text("newer than the results, which are another config's")
    printed = run(eval={"windows": 3})
    assert "Gathering for the user" in printed and "The user's hook" in printed
    assert "2 jobs to run" in printed
    assert (gathered / "metrics.json").read_text() == (finished.output / "metrics.json").read_text()
    assert "3 windows" in (gathered / "report.html").read_text()
    assert contents(gathered / "model") == contents(finished.output / "model")
    (link,) = [each for each in finished.output.glob(".work/logs/evaluate-*") if each.is_symlink()]
    assert link.resolve() == finished.output / "logs/evaluate.log"
    assert "Nothing to be done" in run(eval={"windows": 3})

    # After an undo, the result that comes back must look newer than what was made from the other.
    finished.configure()
    assert finished.run() == set()
    returned, made = finished.output / "evaluate/metrics.json", gathered / "metrics.json"
    assert returned.stat().st_mtime > made.stat().st_mtime


def test_a_stamp_of_the_summary_is_a_target_of_a_dry_run(tmp_path):
    project = Project.create(tmp_path, variants={"a": {}, "b": {"seed": 1}}, export=["hf"])
    summary = project.snakemake("--summary")
    stamp = re.search(r"^.*variants/a/layers/001/gptq/\w+\.done", summary, re.M)[0]
    real = f"{OUTPUT}/variants/b/layers/000/pack/packed.safetensors"
    counts = job_counts(project.gsqflow("run", "-n", stamp, real))
    assert (counts["gptq"], counts["pack"], counts["result_file"]) == (3, 2, 1)
    assert not project.output.exists()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.gguf", "add its format to `export`"),
        ("experts.csv", "no experts, so export makes no experts.csv"),
        ("layers/003/pack/packed.safetensors", "no job that makes"),
        ("layers/000/gptq/packed.safetensors", "no job that makes"),
    ],
)
def test_a_file_that_the_config_does_not_make_is_no_target(file, message, baseline):
    with pytest.raises(GsqflowError, match=message):
        require_job_of(look_at(baseline.output), file)


def test_commands_take_overrides(baseline, monkeypatch):
    def gsqflow(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    monkeypatch.chdir(baseline.folder)
    assert gsqflow("--version") == f"gsqflow {metadata.version('gsqflow')}\n"
    overrides = "--config", "max_layers=2", "quant={bits: 4}"
    plan = json.loads(gsqflow("plan", *overrides, baseline.config, "--json"))
    assert (plan["quantized_layers"], plan["bits_per_weight"]) == (2, 4.5)
    joined = gsqflow("plan", baseline.config, "--json", "--config=" + overrides[1], overrides[2])
    assert json.loads(joined) | {"free_bytes": plan["free_bytes"]} == plan
    for command in ("plan", "status", "inspect", "report", "clean"):
        with pytest.raises(GsqflowError, match="did you mean seed"):
            gsqflow(command, baseline.config, "--config", "sed=1")
        with pytest.raises(GsqflowError, match="is an output folder"):
            gsqflow(command, baseline.output, *overrides)
    with pytest.raises(GsqflowError, match="takes KEY=VALUE"):
        gsqflow("run", baseline.config, "--config", "quant.bits=4")
