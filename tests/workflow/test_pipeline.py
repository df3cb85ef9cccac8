import csv
import json
import re

import pytest
import torch
from support.direct import Direct
from support.oracles import stock_scores
from support.project import BIN, CHECKOUT, Project, contents, layer_jobs
from support.tiny import make_tokenizer
from transformers import AutoModelForCausalLM

import gsqflow

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}


def test_metrics_agree_with_stock_transformers(baseline):
    tokens = make_tokenizer()((baseline.folder / "evaluation.txt").read_text()).input_ids
    windows = torch.tensor(tokens[: 4 * 48]).view(4, 48)
    expected = stock_scores(baseline.output / "model", baseline.folder / "model", windows)
    metrics = baseline.read("metrics.json")
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert (metrics["bits_per_weight"], metrics["text"]) == (2.5, "evaluation.txt")


def test_progress_and_the_summary_are_printed(baseline):
    assert re.search(r"layer 001 \(2 of 3\) gumbel .* held-out loss 0\.\d+", baseline.printed)
    assert f"{baseline.read('metrics.json')['perplexity']:.2f}" in baseline.printed
    assert "Measured on evaluation.txt" in baseline.printed
    assert "localrule" not in baseline.printed
    assert "Step 12 of 12" in (baseline.output / "logs/layers/001/gumbel.log").read_text()


def test_the_jobs_of_layers_share_a_process_and_each_has_its_own_log(baseline):
    def process_of(job):
        log = (baseline.output / f"logs/{job}.log").read_text()
        (process,) = re.findall(r"in process (\d+)", log)
        assert log.count("Finished in") == 1
        return process

    stages = ("hessian", "gptq", "gumbel", "pack")
    assert len({process_of(f"layers/00{n}/{stage}") for n in range(3) for stage in stages}) == 1
    assert len(set(map(process_of, ("preflight", "layers/000/pack", "evaluate")))) == 3


def test_training_is_kept_where_it_helps(tmp_path):
    """It does where GPTQ has seen little of the text, which is so in the last layer here."""
    project = Direct.create(tmp_path)
    project.configure(layers={2: {"hessian": {"sequences": 1}}})
    project.finish()
    with (project.output / "layers.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["layer"] for row in rows] == ["0", "1", "2"]
    assert any(row["kept"] == "trained" for row in rows)
    for row in rows:
        assert (row["kept"] == "trained") == (float(row["trained_loss"]) < float(row["gptq_loss"]))


@pytest.mark.parametrize("gumbel", [{"steps": 0}, {"scale_rate": 1.0}])
def test_gptq_is_kept_without_training_or_after_a_bad_one(gumbel, finished):
    finished.configure(gumbel=gumbel, max_layers=1)
    finished.run()
    start, result = (
        finished.output / "layers/000" / s / "weights.safetensors" for s in ("gptq", "gumbel")
    )
    assert result.read_bytes() == start.read_bytes()
    # A layer that isn't trained takes no loss, and so has no choice to report.
    assert ("GPTQ kept" in finished.printed) == (gumbel != {"steps": 0})


def test_a_second_run_does_nothing(finished):
    before = contents(finished.output)
    assert "Nothing to be done" in finished.snakemake()
    assert contents(finished.output) == before


def test_the_manifest_and_the_records_say_where_results_came_from(baseline):
    manifest, record = baseline.read("manifest.json"), baseline.read("layers/001/gptq/result.json")
    assert manifest["signature"] == baseline.read("evaluate/result.json")["key"]
    assert manifest["config"]["gptq"]["damping"] == record["settings"]["gptq"]["damping"] == 0.1
    assert manifest["versions"]["torch"] == torch.__version__
    assert [attempt["status"] for attempt in manifest["attempts"]] == ["finished"]
    hessian = gsqflow.open_run(baseline.output).record(1, "hessian")
    assert record["inputs"] == {"layers/001/hessian": hessian.digest}
    assert record["usage"]["seconds"] > 0 and record["usage"]["peak_memory"] > 1e7


@torch.no_grad()
def test_both_streams_match_full_forward_passes(finished):
    finished.configure(keep_activations=2)
    assert finished.run() == {"capture"} | layer_jobs([0, 1], ["propagate"])
    assert [path.name[:3] for path in sorted(finished.output.glob("activations/*"))] == [
        "000",
        "002",
    ]
    run = gsqflow.open_run(finished.output)
    for stream, folder in (("original", finished.folder), ("quantized", finished.output)):
        model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
        expected = model(run.tokens().long(), output_hidden_states=True).hidden_states[2]
        # The streams are rounded to bfloat16 after each layer.
        assert (run.activations(2, stream) - expected).norm() / expected.norm() < 0.01


def test_generated_text_and_a_partial_run(tmp_path):
    text = {"source": "self"}
    project = Project.create(
        tmp_path, data=text, eval=text, start_layer=1, max_layers=1, quant={"bits": 4}
    )
    assert {name for name in project.run() if "layers" in name} == layer_jobs([1]) | {
        "layers/000/propagate"
    }
    run = gsqflow.open_run(project.output)
    expected = stock_scores(
        project.output / "model", tmp_path / "model", run.tokens("evaluation").long()
    )
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=1e-3)
    assert (run.metrics["quantized_layers"], run.metrics["bits_per_weight"]) == (1, 4.5)
    openings = [
        {tuple(row[:8]) for row in run.tokens(s).tolist()} for s in ("calibration", "evaluation")
    ]
    assert len(openings[0] | openings[1]) == 20 + 4


def test_a_failure_names_its_cause_and_its_log(tmp_path):
    project = Project.create(tmp_path, eval={"source": "calibration.jsonl", "windows": 90})
    printed = project.gsqflow("run", ok=False)
    assert re.search(
        r"tokenize evaluation failed: Too little text: .* gives \d+ windows .* 90\.", printed
    )
    log = tmp_path / re.search("Its log: (.*)", printed)[1]
    assert "Traceback" in log.read_text()
    assert "capture" not in project.statuses()
    assert project.attempts()[-1]["status"] == "failed"


def test_a_bad_config_starts_nothing(tmp_path):
    project = Project.create(tmp_path, gumbel={"step": 1})
    assert "did you mean gumbel.steps?" in project.snakemake(ok=False)
    assert not project.output.exists()


@pytest.mark.parametrize("layers", [80, 126])
def test_a_dry_run_needs_only_config_json_and_no_torch(layers, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": layers}))
    command = [BIN / "snakemake", "-n", "-s", CHECKOUT / "Snakefile", "--config", "model=."]
    printed = Project(tmp_path).call(*command, PYTHONPROFILEIMPORTTIME="1")
    assert re.search(rf"^gumbel +{layers}$", printed, re.MULTILINE)
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", printed, re.MULTILINE))
    assert "gsqflow" in imported and not imported & {"torch", "transformers"}
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("flags", "threads"),
    [
        (["--cores", "3"], 3),
        (["-j", "1"], 1),
        (["--cores", "1", "--config", "threads=5"], 5),
    ],
)
def test_the_threads_of_a_job(flags, threads, tmp_path):
    printed = Project.create(tmp_path, threads=None).gsqflow("run", "-n", "-p", *flags)
    assert set(re.findall(r"--key \w+ --threads (\d+)", printed)) == {str(threads)}


def test_a_run_that_cannot_fit_its_disk_is_refused(tmp_path):
    project = Project.create(tmp_path, data={"sequences": 10**9, "length": 128})
    assert "is free" in project.gsqflow("run", ok=False)
    assert not project.statuses()


@pytest.mark.parametrize(("schedule", "limit"), [("sequential", 2), ("parallel", 3)])
@pytest.mark.long
def test_the_number_of_activation_sets_does_not_grow_with_depth(schedule, limit, tmp_path):
    peaks = []
    for layers in (4, 8):
        options = {"schedule": schedule, "max_activation_sets": 3, "gumbel": {"steps": 1}}
        project, counts = (
            Project.create(tmp_path / str(layers), layers, **options),
            tmp_path / f"{layers}.txt",
        )
        fault = {"action": "count_siblings", "path": r"activations/\d+-\w+$", "file": str(counts)}
        project.run("--cores", "4", fault=fault)
        assert len(counts.read_text().split()) == layers
        assert not list(project.output.glob("activations/*"))
        peaks.append(max(map(int, counts.read_text().split())))
    assert peaks == [limit, limit]


def test_job_order_leaves_the_bytes_alone(tmp_path):
    exports = []
    for cores in ("1", "4"):
        project = Project.create(tmp_path / cores, schedule="parallel")
        project.run("--cores", cores)
        exports.append(project.export())
    assert exports[0] == exports[1]
