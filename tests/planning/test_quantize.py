"""The config that `gsqflow quantize` writes, typed once and typed again. No job runs here."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from recipes import SHAPES
from typer.testing import CliRunner

import gsqflow
from gsqflow import cli
from gsqflow.commands import measuring, quantize
from gsqflow.config.loading import read_values
from gsqflow.config.variants import load_sweep
from gsqflow.config.writing import as_read, write_values
from gsqflow.errors import GsqflowError
from gsqflow.jobs import speed
from gsqflow.jobs.server import ENVIRONMENT
from gsqflow.planning.cost.speeds import SWITCH, Speed
from gsqflow.store.layout import SWEEP_MARK, Layout
from gsqflow.store.output import exclusive, look_at

SMALL = {"num_hidden_layers": 2, "vocab_size": 1024}
ROOMY = "hardware={disk: 1TB, host_memory: 1TB}"
FILE = Path("out/gsqflow.yaml")


@pytest.fixture(autouse=True)
def launched(tmp_path, monkeypatch):
    """The configs that Snakemake would have been given. The model has no weights."""
    monkeypatch.chdir(tmp_path)
    make_model("model")
    files = []
    monkeypatch.setattr(cli, "launch", lambda file, *_: files.append(file))
    monkeypatch.setattr(quantize, "show_next_steps", lambda _: None)
    return files


@pytest.fixture
def measurements(monkeypatch, tmp_path):
    """A device that is found ten times as quick each time that it is measured."""
    found = []

    def measure(*_):
        found.append(10.0 ** len(found))
        return Speed(flops=1e12 * found[-1], float32_flops=1e12 * found[-1])

    monkeypatch.setattr(measuring, "measure_speed", measure)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(SWITCH)
    return found


def make_model(name, **changes):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(SHAPES["llama-3.1-8b"] | SMALL | changes))


def typed(*words, model="model"):
    words = ["quantize", model, "--config", ROOMY, "device=cpu", *words]
    return CliRunner().invoke(cli.app, words, catch_exceptions=False).output


def into_out(*words, size="200MB"):
    printed = typed("--size", size, "--output", "out", *words)
    return load_sweep([FILE]).configs[""], " ".join(printed.split())


def hours(effort):
    values = read_values([FILE], {"effort": effort})
    return gsqflow.plan(values)["seconds"] / 3600


def test_it_writes_a_draft_and_shows_its_plan_without_any_weights(launched):
    printed = typed("--size", "200MB")
    assert launched == [Path("results/model-200MB/gsqflow.yaml")]
    written = yaml.safe_load(launched[0].read_text())
    assert (written["effort"], written["target_size"]) == ("draft", "200MB")
    assert "The run fits." in printed and "Exports: gguf" in printed


@pytest.mark.parametrize(
    ("words", "folder", "sizes"),
    [
        (["--size", "200MB", "3.2bpw"], "sweep", {"200MB", "3.2bpw"}),
        (["--size=200MB,0.3GB", "--size", "200MB"], "sweep", {"200MB", "300MB"}),
        (["--size", "200M", "0.3G"], "sweep", {"200MB", "300MB"}),
        (["--size", "3.2bpw"], "3.2bpw", {""}),
        (["--config", "fit={memory: 1GB, context: 4096}"], "fit-1GB-4096", {""}),
    ],
)
def test_a_size_is_given_in_the_users_terms(words, folder, sizes, launched):
    typed(*words)
    assert launched[0].parent.name == f"model-{folder}"
    assert load_sweep(launched).configs.keys() == sizes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Say how large"),
        (["--size", "3,5GB"], "expected a size"),
        (["--size", "Q4_K_M"], "add --config 'quant={format: q4_k_m}'"),
        (["--size", "1MB"], "least"),
        (["--size", "200MB", "--time", "8"], "--time takes"),
        (["--size", "200MB", "--time", "0h"], "--time takes"),
        (["--size", "200MB", "--config", "efort=best"], "did you mean effort"),
        (["--size", "200MB", "--config", "target_size=1GB"], "given twice"),
        (["--size", "200MB", "--config", "hardware={host_memory: 10MB}"], "No config fits"),
        (["--size", "200MB", "--time", "1s"], "Even a draft is projected to take"),
    ],
)
def test_bad_input_writes_nothing(words, message, measurements):
    with pytest.raises(GsqflowError, match=message):
        typed(*words)
    assert not Path("results").exists()


def test_a_dry_run_writes_nothing(launched):
    assert "The run fits." in typed("--size", "200MB", "--dry-run")
    assert not launched and not Path("results").exists()


@pytest.mark.parametrize("effort", ["draft", "best", "null"])
def test_windows_suit_a_model_with_few_positions(effort):
    make_model("short", max_position_embeddings=100)
    typed("--size", "200MB", "--output", "out", "--config", f"effort={effort}", model="short")
    config = gsqflow.open_run(FILE).config
    assert (config.data.length, config.eval.length) == (100, 100)


def test_edits_and_earlier_arguments_outlast_later_commands():
    into_out("--config", "seed=3")
    edited = FILE.read_text().replace("effort: draft", "effort: quick")
    FILE.write_text(edited := edited + "# why\ngumbel:\n  steps: 7  # enough\nlayers: {1: {}}\n")
    into_out()
    assert FILE.read_text() == edited
    config, printed = into_out("--config", "gumbel={batch: 4}", size="250MB")
    assert (config.effort, config.seed, config.target_bytes) == ("quick", 3, 250_000_000)
    assert (config.gumbel.steps, config.gumbel.batch) == (7, 4)
    assert 'It now has target_size: "250MB", gumbel.batch: 4.' in printed
    typed("--output", "out", "--config", "fit={memory: 1GB, context: 4096}", "seed=null")
    assert not {"target_size", "seed"} & read_values([FILE], None).keys()
    assert "# why\n" in FILE.read_text() and "# enough" in FILE.read_text()


def test_the_config_stays_as_it_is_for_another_model_a_bad_size_or_a_run_in_progress():
    into_out()
    before = FILE.read_text()
    make_model("other")
    with pytest.raises(GsqflowError, match="is the output of model, and not of other"):
        typed("--output", "out", model="other")
    with pytest.raises(GsqflowError, match="least"):
        into_out(size="1MB")
    with exclusive(Layout(FILE.parent)), pytest.raises(GsqflowError, match="Another run"):
        into_out(size="250MB")
    assert FILE.read_text() == before


def test_a_sweep_that_run_began_isnt_replaced_by_drafts():
    Path("out/variants").mkdir(parents=True)
    Path("out/variants", SWEEP_MARK).touch()
    with pytest.raises(GsqflowError, match="holds a sweep that `gsqflow run` began"):
        typed("--size", "200MB", "250MB", "--output", "out")
    assert not FILE.exists()


def test_time_picks_the_most_effort_that_fits_and_keeps_to_it(measurements):
    config, printed = into_out("--time", "1000d")
    assert config.effort == "best" and "at 1 TFLOP/s, as measured" in printed
    between = f"{(hours('quick') + hours('standard')) / 2:.2f}h"
    assert into_out("--time", between)[0].effort == "quick"
    chosen = FILE.read_text()
    for words in (["--time", between], [], ["--time", between]):
        into_out(*words)
        assert FILE.read_text() == chosen
    assert into_out("--time", between, "--config", "seed=1")[0].effort == "quick"
    assert into_out("--config", "effort=draft")[0].effort == "draft"
    assert into_out("--time", between)[0].effort == "quick" and measurements == [1]
    assert "at 10 TFLOP/s" in into_out("--time", between, "--config", "threads=64")[1]


def test_a_plan_for_another_machine_says_that_it_guesses(measurements):
    printed = into_out("--time", "1000d", "--config", "slurm={partition: far}")[1]
    assert "which is a guess" in printed and not measurements


def test_time_takes_a_stated_speed_and_no_effort_that_the_text_is_too_short_for(measurements):
    Path("text.txt").write_text("Some words. " * 200_000)
    words = "--config", "data={source: text.txt}", "hardware={tflops: 5}"
    config, _ = into_out("--time", "1000d", *words)
    assert (config.effort, config.hardware.tflops, measurements) == ("quick", 5, [])


def test_what_was_chosen_for_one_effort_goes_with_it():
    make_model("large", **{key: SHAPES["llama-3.1-8b"][key] for key in SMALL})
    words = "--size", "4GB", "--output", "out", "--config", "data={sequences: 1}"
    typed(*words, "data={sequences: 4096}", "effort=standard", model="large")
    assert read_values([FILE], None)["data"]["source"] == "fineweb_edu"  # writing would take days
    typed(*words, "effort=draft", "threads=64", model="large")
    assert read_values([FILE], None)["data"] == {"sequences": 1}


def test_times_are_read_as_people_write_them():
    source = random.Random(0)
    for _ in range(100):
        days, half_hours, minutes = (source.randrange(1, 99) for _ in range(3))
        text = f"{days}d{half_hours / 2:g}H {minutes}{source.choice(['m', 'min', ' min'])}"
        assert quantize.parse_time(text) == days * 86400 + half_hours * 1800 + minutes * 60


def test_a_rewritten_file_holds_the_very_values(tmp_path):
    source, path = random.Random(0), tmp_path / "a.yaml"
    leaves = [7, 1e-5, 0.5, True, None, "007", "1.10", "no", "a: b #c", "é*", ["1e3", 2], {}]

    def drawn(depth):
        names = source.sample(["model", "data", "effort", "x"], source.randint(1, 4))
        is_deeper = (depth and source.random() < 0.4 for _ in names)
        return {n: drawn(depth - 1) if next(is_deeper) else source.choice(leaves) for n in names}

    for _ in range(60):
        write_values(path, values := drawn(2), "A heading")
        assert as_read(read_values([path], None)) == as_read(values)
    assert path.read_text().count("# A heading") == 1


def test_the_measured_speed_is_the_matmuls_operations_over_their_time(monkeypatch):
    calls, linear = [], torch.nn.Linear.forward
    monkeypatch.setattr("gsqflow.models.cpu_linear.speed_up_linears", lambda _: None)
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda *a: calls.append(1) or linear(*a))
    monkeypatch.setattr(speed.time, "thread_time", lambda: 0.1 * len(calls))
    monkeypatch.setitem(speed.SIZES, "cpu", (1024, 64))
    assert speed.time_matmuls("cpu", "float32", 1).flops == pytest.approx(2 * 1024 * 64 * 64 / 0.1)


def test_the_speed_is_measured_in_the_environment_of_a_job(monkeypatch):
    def run(command, env, **_):
        found = Speed(flops=env["GOMP_SPINCOUNT"], float32_flops=1)
        return SimpleNamespace(returncode=0, stdout=found.model_dump_json())

    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setattr(speed, "subprocess", SimpleNamespace(run=run))
    assert speed.measure_speed("cpu", "auto", 1).flops == float(ENVIRONMENT["GOMP_SPINCOUNT"])


def test_a_gguf_file_in_the_models_place_is_told_what_belongs_there():
    Path("model-f16.gguf").touch()
    with pytest.raises(GsqflowError, match=r"is a file\. Name the original model"):
        typed("--size", "200MB", model="model-f16.gguf")


def test_plan_from_python_is_what_the_command_prints():
    typed("--size", "200MB", "250MB", "--output", "out")
    printed = json.loads(CliRunner().invoke(cli.app, ["plan", str(FILE), "--json"]).stdout)
    values = yaml.safe_load(FILE.read_text()) | {"model": Path("model")}
    assert gsqflow.plan(FILE) == gsqflow.plan(values) == printed
    alone = gsqflow.plan(str(FILE), "250MB")
    assert alone.pop("total")["seconds"] < printed["250MB"].pop("total")["seconds"]
    assert alone == printed["250MB"]
    for wrong in ({"model": "model", "sed": 1}, {"model": object()}, "none.yaml"):
        for function in (gsqflow.plan, gsqflow.run):
            with pytest.raises(GsqflowError):
                function(wrong)


def test_a_better_run_shares_the_drafts_conversion_match_and_preflight():
    Path("gemma").mkdir()
    Path("gemma/config.json").write_text(json.dumps(SHAPES["gemma-3-27b"]))
    keys = []
    for effort in ("draft", "quick"):
        typed("--size", "14GB", "--output", "out", "--config", f"effort={effort}", model="gemma")
        keys.append({(job.name, job.key) for job in look_at(FILE).plan.jobs.values()})
    assert {name for name, _ in keys[0] & keys[1]} == {"convert", "match", "trim", "preflight"}
