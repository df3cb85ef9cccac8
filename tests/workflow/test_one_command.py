"""`gsqflow quantize` and `gsqflow.run` from start to end, and the time left on the way."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from support.llama_cpp import make_wide_model
from support.project import BIN, CONFIG, OUTPUT, Project
from support.tiny import make_jsonl

import gsqflow
from gsqflow.errors import GsqflowError
from gsqflow.planning.cost.estimates import JOB_SECONDS
from gsqflow.store.output import look_at
from gsqflow.store.overview import overview
from gsqflow.store.records import Usage
from gsqflow.store.status import JobStatus
from gsqflow.store.timing import Forecast

TINY = [
    "data={source: text.jsonl, sequences: 4, length: 32, held_out: 1}",
    "eval={source: text.jsonl, windows: 2, length: 32, replies: 0, samples: false}",
]


def quantize(project, *words, **options):
    return project.call(BIN / "gsqflow", "quantize", "model", "--output", OUTPUT, *words, **options)


@pytest.fixture
def project(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    make_jsonl(tmp_path / "text.jsonl")
    return Project(tmp_path)


def test_one_command_makes_a_file_and_typed_again_it_only_says_how_to_use_it(project):
    words = "--size", "5bpw", "--config", *TINY, "gguf={types: [q4_0, q8_0]}"
    printed = quantize(project, *words)
    assert re.search(r"The run fits.*About .* left.*preflight .* left", printed, re.DOTALL)
    again = quantize(project, *words)
    assert len(project.attempts()) == 1 and "The run fits" not in again
    for text in (printed, again):
        assert shlex.split(re.search(r"llama-cli .*", text)[0])[2] == f"{OUTPUT}/model.gguf"
    assert (project.output / "model.gguf").read_bytes().startswith(b"GGUF")

    # An output that has no such config, as `gsqflow run` leaves it, goes on as it began.
    for name in ("gsqflow.yaml", ".work/quantize.json"):
        (project.output / name).unlink()
    quantize(project)
    assert len(project.attempts()) == 1


@pytest.mark.long
def test_a_time_gives_a_better_run_in_the_same_output(project):
    quantize(project, "--size", "5bpw", "--config", *TINY, "gumbel={batch: 2}")
    words = "--time", "1d", "--config", "distill=false", "gumbel={steps: 2}"
    assert "On the same 2 windows" in quantize(project, *words)
    written = yaml.safe_load((project.output / "gsqflow.yaml").read_text())
    assert written["effort"] == "best"
    assert project.statuses()["preflight"]["attempt"] == 1


@pytest.mark.long
def test_run_from_a_thread_returns_the_run_or_raises(finished, monkeypatch, capsys):
    monkeypatch.chdir(finished.folder)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(gsqflow.run, CONFIG | {"max_layers": 1}).result()
    assert len(run.layers()) == 1 and run.metrics["kl"] == finished.read("metrics.json")["kl"]
    assert "The report is in" in capsys.readouterr().out
    finished.configure(data={"sequences": 100_000})
    with pytest.raises(GsqflowError, match=r"data\.sequences and data\.held_out need"):
        gsqflow.run(finished.config)


def took(job, seconds):
    memory = {"peak_memory": 0, "peak_gpu_memory": 0}
    usage = Usage(seconds=seconds, loading_seconds=0, device="cpu", threads=1, **memory)
    return JobStatus(key=job.key, attempt=1, state="finished", usage=usage)


def test_the_time_left_starts_at_the_plans_and_follows_the_finished_jobs(finished, monkeypatch):
    monkeypatch.chdir(finished.folder)
    finished.configure(output="new")
    work = look_at(finished.config)
    projected = gsqflow.plan(finished.config)["seconds"]
    assert overview(work)["seconds_left"] == pytest.approx(projected)
    forecast, seconds = Forecast([work, work]), work.estimates().seconds  # as two equal variants
    assert forecast.seconds_left() == pytest.approx(projected)

    last = [job for job in work.pending if job.layer == 2]
    for job in work.pending:
        if job not in last:
            forecast.note(job, took(job, 3 * seconds(job) - JOB_SECONDS))
            rest = sum(map(seconds, {*last, *work.pending[work.pending.index(job) + 1 :]}))
            assert rest < forecast.seconds_left() <= 3.001 * rest
    assert forecast.seconds_left() == pytest.approx(3 * sum(map(seconds, last)))


def test_an_output_folder_tells_its_time_left_without_planning(finished, monkeypatch):
    monkeypatch.chdir(finished.folder)
    (finished.output / "evaluate/result.json").unlink()
    by_folder, by_config = (overview(look_at(path)) for path in (finished.output, finished.config))
    assert by_folder["seconds_left"] == pytest.approx(by_config["seconds_left"], rel=0.05)
