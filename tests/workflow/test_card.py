"""The card says what was done and measured, and names nothing private."""

import hashlib
import json
import re
import shutil
from contextlib import chdir
from unittest.mock import patch

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from support import llama_cpp
from support.direct import Direct
from support.gguf_files import around
from support.project import NO_QUANT
from support.tiny import make_model, make_text

from gsqflow.config.completion import completed
from gsqflow.config.schema import Config
from gsqflow.config.variants import load_sweep
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.llama_cpp import build_of
from gsqflow.report import baseline as comparison
from gsqflow.report import facts, recipe
from gsqflow.report.card import card_of
from gsqflow.report.recipe import as_yaml, public_text_name, recipe_values, runnable_recipe
from gsqflow.report.release import write_release
from gsqflow.stage_io.overlap import count_seen
from gsqflow.store.idle_keys import refuse_idle_keys
from gsqflow.store.survey import survey

QUICK = {"gumbel": {"steps": 0}, "init": "rtn"}
CHAT = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SECRET = "/home/secret/x.txt"


def settled(**values):
    return completed(Config.model_validate(values | {"model": "m"}))


def test_scores_on_trainings_text_arent_given_as_those_of_unseen_text(tmp_path):
    make_model(tmp_path / "model", layers=1)
    (tmp_path / "taught.txt").write_text(make_text("taught", 100))
    data = {"source": "taught.txt", "length": 48, "held_out": 1}
    stated = QUICK | {"train": {"data": data, "steps": 4, "batch": 4, "rate": 1e-3}}
    project = Direct.around(tmp_path, **stated, eval={"texts": {"old": "taught.txt"}})
    run, work = project.finish(), project.survey()
    assert run.metrics["seen_in_training"] == 0
    assert "unseen in training and calibration" in card_of(work, "hf")
    assert [row[0] for row in facts.text_rows(work) if "seen" in row[0]] == [
        "old (seen in training)"
    ]

    project.configure(**stated, eval={"source": "taught.txt"})
    project.finish()
    card = card_of(project.survey(), "hf")
    assert not {name for name in project.computed if name.startswith(("train", "layers"))}
    assert "the model was trained on in 4 of them" in card and "unseen in" not in card
    assert "| The trained model |" in card and "original" not in card


def test_examples_that_training_saw_are_found_in_a_plain_text(tmp_path):
    make_model(tmp_path / "model", layers=1)
    answers = [make_text(number, 12) for number in range(12)]
    lines = (json.dumps({"question": f"{n}?", "answer": each}) for n, each in enumerate(answers))
    (tmp_path / "examples.jsonl").write_text("\n".join(lines))
    (tmp_path / "answers.txt").write_text("\n".join(answers))
    data = {"source": "examples.jsonl", "length": 128, "sequences": 10, "held_out": 1, "test": 1}
    train = {"data": data, "steps": 2, "batch": 2, "rate": 1e-3}
    scored = {"source": "answers.txt", "answers": "examples.jsonl"}
    project = Direct.around(tmp_path, **QUICK, train=train, eval=scored)
    assert project.finish("evaluate").metrics["seen_in_training"] >= 2
    assert "trained on a task's questions" in card_of(project.survey(), "hf")


def test_a_window_is_seen_by_a_run_of_32_tokens_that_ends_in_a_scored_one_or_by_a_short_row():
    windows = torch.arange(200).view(2, 100)
    assert count_seen(windows, None, [[0, *range(110, 142), 0]]) == 1
    assert count_seen(windows, None, [[0, *range(110, 141), 0], list(range(80, 120))]) == 0
    assert count_seen(windows, None, [[5, 6, 7], [105, 106]]) == 2
    answers = windows % 100 >= 49  # whose first token is the 51st
    assert count_seen(windows, answers, [list(range(50)), list(range(100, 151))]) == 1


def test_the_card_gives_the_kls_error_and_the_method_that_ran(baseline, tmp_path):
    metrics, card = baseline.read("metrics.json"), baseline.output / "release/README.md"
    assert f"| {metrics['kl']:.4f} ± {metrics['kl_stderr']:.4f} |" in card.read_text()
    assert "with Gumbel-Softmax" in card.read_text() and "| The original |" in card.read_text()

    make_model(tmp_path / "model", layers=1)
    (tmp_path / "model/README.md").write_text(f"---\nlicense: other\nlicense_link: {SECRET}\n---")
    (project := Direct.around(tmp_path, **QUICK, eval={"windows": 1})).finish()
    card = card_of(project.survey(), "hf")
    assert "with plain rounding" in card and "Gumbel" not in card
    assert "One window gives no estimate of the error" in card
    assert "license: other" in card and SECRET not in card


def test_a_stock_file_whose_score_lacks_tensors_says_so():
    file = {"name": "Q2_K", "bytes": 1, "perplexity": 2, "kl": 0.5, "top1_agreement": 0.5}
    rows = comparison.rows([], [file | {"unscored": ["a", "b"]}, file | {"unscored": []}])
    names = ["llama-quantize Q2_K (2 tensors unscored)", "llama-quantize Q2_K"]
    assert [row[0] for row in rows] == names


def test_a_text_is_named_by_its_data_set_by_its_hash_or_as_the_publisher_says(tmp_path):
    make_model(tmp_path / "model", layers=1)
    (tmp_path / "notes").mkdir()
    for name in ("notes/a.txt", "notes/b.txt", "named.txt"):
        (tmp_path / name).write_text(make_text(name, 100))
    sources = ["wikitext2", "owner/set", "notes", "evaluation.txt", "named.txt"]
    stated = {"data": {"source": sources}, "card": {"texts": {"named.txt": "My notes"}}}
    project = Direct.around(tmp_path, **stated)
    with patch("gsqflow.models.sources.hub.check_dataset", return_value="0" * 40):
        spec = project.survey().plan.spec
    digest = hashlib.sha256((tmp_path / "evaluation.txt").read_bytes()).hexdigest()
    assert public_text_name(spec.config.data, spec).split(" + ") == [
        *("Salesforce/wikitext (wikitext-2-raw-v1)", "owner/set", "2 text files"),
        *(f"a text file (SHA-256 {digest[:12]}…)", "My notes"),
    ]
    mistyped = Config(model="m", card={"texts": {"name.txt": "My notes"}})
    with pytest.raises(GsqflowError, match=r"card\.texts\.name\.txt has no effect"):
        refuse_idle_keys([mistyped], [])


def planned_recipe(folder, values):
    """Plan it as a reader would, who has the model and nothing else."""
    (elsewhere := folder / "reader").mkdir()
    (elsewhere / "model").symlink_to(folder / "model")
    (elsewhere / "recipe.yaml").write_text(values)
    with chdir(elsewhere):
        configs = load_sweep([elsewhere / "recipe.yaml"]).configs
        return [survey(config).plan.config for config in configs.values()]


@pytest.mark.parametrize(
    "stated",
    [
        {"effort": "draft", "target_size": "4.5bpw", "gguf": {"types": ["q3_k", "q8_0"]}},
        {"fit": {"memory": "1GB", "context": 64}, "gguf": {"converter": "evaluation.txt"}},
        {"quant": {"format": "q4_k_m"}, "formats": {0: {"mlp.up_proj": "q8_0"}}},
        {"quant": {"format": "q4_0"}, "formats": {"blk.1.ffn_up": "q5_0", "ffn_": "q8_0"}},
        {"formats": {"blk.1.ffn_up": "q5_k", "token_embd": "q8_0"}, "gptq": {"damping": 0.2}},
        {"quant": {"format": "bf16"}, "layers": {1: {"quant": {"format": "q5_k_m"}}}},
        {"quant": {"bits": 4}, "distill": {"steps": 3, "data": {"source": "evaluation.txt"}}},
        {"data": {"source": {"self": 3, "calibration.jsonl": 1}, "text_field": "text"}},
    ],
)
def test_a_cards_recipe_plans_as_it_is_and_gives_the_runs_settings(tmp_path, stated):
    llama_cpp.make_wide_model(tmp_path / "model", layers=2)
    quant = NO_QUANT["quant"] | stated.get("quant", {})
    spec = Direct.around(tmp_path, **stated | {"quant": quant}).survey().plan.spec
    values, notes = runnable_recipe(spec)
    (again,) = planned_recipe(tmp_path, as_yaml(values))
    shaping = {
        *recipe.SHAPING,
        "typed_recipe",
        "formats",
        "layers",
        "target_size",
        "fit",
        "embedding",
        "head",
        "export",
    }
    assert again.model_dump(include=shaping) == spec.config.model_dump(include=shaping)
    assert (again.gguf.types, again.distill.steps) == (
        spec.config.gguf.types,
        spec.config.distill.steps,
    )
    assert "leaves out the run's own text files" in notes[0]


def test_the_commands_for_a_file_that_fits_a_memory_keep_to_its_context(tmp_path):
    llama_cpp.make_wide_model(tmp_path / "model", layers=1, hidden_size=64, intermediate_size=64)
    stated = NO_QUANT | QUICK | {"fit": {"memory": "1GB", "context": 64}, "probe": {"sequences": 1}}
    (project := around(tmp_path, **stated)).finish()
    with chdir(tmp_path):
        write_release(project.output, {"": project.survey()})
    card = (project.output / "release/README.md").read_text()
    commands = re.findall(r"^llama-server .*", card, re.MULTILINE)
    assert len(commands) == 2 and all(each.endswith(" --ctx-size 64") for each in commands)
    assert "not llama-quantize's mix" in card


@pytest.mark.long
def test_a_list_of_sizes_has_a_card_to_upload_as_it_is(tmp_path):
    tokenizer = llama_cpp.make_wide_model(tmp_path / "model", layers=1)
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model/README.md").write_text("---\nlicense: mit\n---\n")
    (tmp_path / "code.txt").write_text(make_text("code", 100))
    card = {"repo": "me/model-GGUF", "texts": {"evaluation.txt": "Essays", "code.txt": "Code"}}
    stated = NO_QUANT | QUICK | {"card": card, "probe": {"sequences": 2}}
    stated |= {"eval": {"texts": {"code": "code.txt"}}}
    works = {}
    for size in ("400kB", "600kB"):
        project = around(tmp_path, **stated, target_size=size, output=size)
        project.output = tmp_path / size
        project.finish()
        works[size] = project.survey()
    with chdir(tmp_path):
        (tmp_path / "sweep").mkdir()
        write_release(tmp_path / "sweep", works)
    text = ModelCard.load(tmp_path / "sweep/release/README.md").text

    files = sorted(path.name for path in (tmp_path / "sweep/release").glob("*.gguf"))
    offered = re.findall(r"^\| `(\S+)` \|.*-hf me/model-GGUF:(\S+)` \|$", text, re.MULTILINE)
    assert sorted(name for name, _ in offered) == files and len(files) == 2
    for name, tag in offered:  # as llama.cpp looks for it
        assert [n for n in files if re.search(f"{tag}[.-]", n, re.IGNORECASE)] == [name]
    assert f"llama-server -hf me/model-GGUF:{offered[-1][1]}\n" in text and "USER" not in text
    messages = [
        {"role": "system", "content": "{system_prompt}"},
        {"role": "user", "content": "{prompt}"},
    ]
    assert (
        tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) in text
    )
    assert "Measured on Essays" in text and ".txt" not in text and ".jsonl" not in text
    for work in works.values():
        scores = facts.metrics_of(work, "evaluate")
        assert f"{scores['perplexity']:.2f} ± {scores['perplexity_stderr']:.2f}" in text
        assert f"{scores['top1_agreement']:.1%} ± {scores['top1_agreement_stderr']:.1%}" in text
        assert re.search(rf"\| Code \|.* {scores['texts']['code']['kl']:.4f} ± ", text)
    if shutil.which("llama-perplexity"):
        assert "Each file was checked in llama.cpp" in text
    (values,) = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert [each.target_bytes for each in planned_recipe(tmp_path, values)] == [400_000, 600_000]


@pytest.mark.parametrize(
    ("printed", "package", "build"),
    [
        ("version: 9300 (0a1b2c3)", "llama.cpp-9222-cpu_0.json", "b9300 (0a1b2c3)"),
        ("version: 1 (3c585b3)", "llama.cpp-9222-cpu_0.json", "b9222"),
        ("version: 0 (unknown)", "other-1-0.json", None),
    ],
)
def test_a_build_is_named_only_by_its_true_number(tmp_path, monkeypatch, printed, package, build):
    for name in ("bin", "conda-meta"):
        (tmp_path / name).mkdir()
    (tmp_path / "conda-meta" / package).touch()
    (program := tmp_path / "bin/llama-perplexity").write_text(f"#!/bin/sh\necho '{printed}' >&2\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    assert build_of(program.name) == build


@pytest.mark.parametrize(
    "stated",
    [
        {"distill": {"steps": 0, "data": {"source": SECRET}}, "self_chat": {"prompts": SECRET}},
        {"distill": {"steps": 1, "ray_address": "secret:1", "data": {"source": {SECRET: 1}}}},
        {"data": {"source": ["secret/folder", "c4"], "text_field": "secret", "split": SECRET}},
        {"train": {"data": {"graphs": True, "subset": SECRET}}, "allocation": SECRET},
        {"train": {"data": SECRET}, "init": {"gguf": SECRET}, "gguf": {"base": SECRET}},
        {"exclude": [f"re:mlp|{SECRET}"], "formats": {0: {SECRET: None}}},
    ],
)
def test_a_recipe_names_nothing_local_whether_or_not_the_run_used_it(stated):
    assert "secret" not in as_yaml(recipe_values(settled(**stated), ()))


def test_a_key_that_joins_the_recipe_later_cant_leak(monkeypatch):
    monkeypatch.setattr(recipe, "SHAPING", recipe.SHAPING | {"output", "eval", "wandb"})
    server = {"url": "http://secret:8000/v1", "model": "secret"}
    config = settled(output=SECRET, eval={"server": server, "windows": 3}, wandb={"name": "secret"})
    values = recipe_values(config, ())
    assert values["eval"]["windows"] == 3 and "secret" not in as_yaml(values)


def test_a_recipe_with_public_text_gives_the_whole_config_again():
    data = {"source": {"owner/set": 3, "c4": 1}, "subset": "en", "held_out": 9}
    stated = {"data": data, "exclude": ["k_proj"], "activation_type": "int8"}
    config = settled(**stated, gumbel={"epochs": 2}, export=["hf", "gguf"])
    again = settled(**yaml.safe_load(as_yaml(recipe_values(config, {"owner/set"}))))
    assert again.model_dump() == config.model_dump()


@pytest.mark.parametrize("format_name", ["q5_k", "q5_k_m"])
def test_a_file_with_few_quantized_layers_isnt_named_as_a_mix(tmp_path, format_name):
    llama_cpp.make_wide_model(tmp_path / "model", layers=2)
    quant = NO_QUANT["quant"] | {"format": format_name}
    (project := around(tmp_path, **QUICK, quant=quant, max_layers=1)).finish()
    with chdir(tmp_path):
        write_release(project.output, {"": project.survey()})
    (path,) = (project.output / "release").glob("*.gguf")
    assert path.name == "model-Q5_K-BF16.gguf"
