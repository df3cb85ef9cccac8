"""Tasks, answers and scores along the way, against stock transformers."""

import json

import numpy as np
import pytest
import torch
from support.direct import Direct
from support.families import make_family, stock_load
from support.oracles import stock_scores
from support.server import greedy, serving
from support.tasks import continuations, picks, write_tasks
from support.tiny import make_model, make_tokenizer

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.questions import Question

UNTRAINED = {"gumbel": {"steps": 0}, "quant": {"bits": 4}}


def test_tasks_score_the_export_and_the_original_here_or_through_a_server(tmp_path, monkeypatch):
    original, tokenizer = stock_load(make_model(tmp_path / "model", layers=2)), make_tokenizer()
    tasks = write_tasks(tmp_path, original, tokenizer) | {"samples": True}
    twin = (
        (tmp_path / "tasks/pick.yaml")
        .read_text()
        .replace("doc_to_target: label", "doc_to_target: 0")
    )
    for name in ("a", "z"):
        (tmp_path / f"tasks/{name}.yaml").write_text(twin)
    project = Direct.around(tmp_path, eval=tasks, **UNTRAINED)
    scores, export = (
        project.finish().tasks().set_index("task"),
        stock_load(project.output / "model"),
    )
    assert list(scores["original"]) == [1, 1, 1] and 0 < scores["quantized"].mean() < 1
    for task, replies in (("pick", picks), ("go_on", continuations)):
        agreeing = np.equal(replies(original, tokenizer), replies(export, tokenizer))
        assert scores["quantized"][task] == pytest.approx(agreeing.mean())
    samples = project.read("evaluate/samples.json")["samples"]
    assert len(samples) == 3
    for sample in samples:
        prompt = tokenizer(sample["prompt"]).input_ids
        assert sample["quantized"] == greedy(export, tokenizer, prompt, 32)

    monkeypatch.setenv("OUR_KEY", "secret")
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    with serving(export, tokenizer) as (url, requests):
        server = {"url": url, "model": "ours", "api_key_env": "OUR_KEY"}
        project.configure(eval=tasks | {"server": server}, **UNTRAINED)
        assert project.finish().tasks().set_index("task").equals(scores)
    assert project.computed == {"preflight", *(f"tasks/quantized/{name}" for name in scores.index)}
    assert {(path, key, body["model"]) for path, key, body in requests} == {
        ("/v1/completions", "Bearer secret", "ours")
    }

    project.configure(eval=tasks | {"server": {"url": url, "model": "ours"}}, **UNTRAINED)
    assert [job.name for job in project.survey().pending] == ["preflight"]

    # The original is scored once, and the server is now gone.
    project.configure(eval=tasks | {"server": {"url": url, "model": "ours"}}, gumbel={"steps": 0})
    assert not any("original" in job.name for job in project.survey().pending)
    with pytest.raises(GsqflowError, match="can't be reached"):
        project.finish()
    assert "evaluate" in project.computed
    (tmp_path / "rows.jsonl").write_text((tmp_path / "rows.jsonl").read_text() + "\n")
    assert {"tasks/original/pick"} < {job.name for job in project.survey().pending}


def test_questions_go_through_a_chat_template(tmp_path):
    model, tokenizer = stock_load(make_model(tmp_path / "model", layers=1)), make_tokenizer()
    tokenizer.chat_template = "<{{ messages[0].content }}>"
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "answers.csv").write_text("Question,Answer\nabc,1\ndef,2\n")
    with serving(model, tokenizer) as (url, requests):
        asking = {
            "answers": "answers.csv",
            "limit": 1,
            "answer_tokens": 2,
            "server": {"url": url, "model": "m"},
        }
        project = Direct.around(tmp_path, eval=asking, **UNTRAINED)
        project.finish()
    assert (
        requests[-1][0] == "/v1/chat/completions"
        and requests[-1][2]["messages"][0]["content"] == "abc"
    )
    (line,) = (project.output / "tasks/original/answers/answers.jsonl").read_text().splitlines()
    assert (
        json.loads(line)["given"]
        == greedy(model, tokenizer, tokenizer("<abc>").input_ids, 2).strip()
    )


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (" Paris.\nQuestion: more", "paris", True),
        ('"New  York."', "New York", True),
        ("\n**4**", "4", True),
        ("-4", "4", False),
        ("3.5", "35", False),
        (".5", "5", False),
        ("It is Paris", "Paris", False),
        ("", "no", False),
    ],
)
def test_a_match_ignores_only_case_spacing_and_what_is_around_it(reply, answer, right):
    assert Question("?", [answer]).is_answered_by(reply) == right


def test_faults_in_tasks_are_found_before_any_layer(tmp_path):
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path)
    (tmp_path / "bad.jsonl").write_text('{"question": "a", "answer": 1}\n{"question": "b"}')
    (tmp_path / "lost.yaml").write_text(
        "task: a\nx: !function b\ndataset_kwargs: {data_files: gone.json}"
    )
    (tmp_path / "long.csv").write_text('question,answer\na,"b\nc"\n')
    (tmp_path / "empty.yaml").write_text("task: empty\n")
    for settings, message in [
        ({"answers": "bad.jsonl"}, "line 2: there is no field called answer"),
        ({"tasks": "lost.yaml"}, "gone.json, which isn't there"),
        ({"answers": "long.csv"}, "line 2: an answer has several lines"),
        ({"tasks": "a; b"}, "can't be a task's name"),
        ({"tasks": "empty.yaml"}, "eval.tasks: "),
        ({"server": {"url": "http://127.0.0.1/v1", "model": "m"}}, "nothing to do"),
    ]:
        project.configure(eval=settings)
        with pytest.raises(GsqflowError, match=message):
            project.finish("preflight")
    project.configure(eval={"tasks": ["standard", "piqa"]})
    assert list(project.survey().plan.spec.tasks) == [
        "arc_easy",
        "arc_challenge",
        "hellaswag",
        "piqa",
        "winogrande",
        "gsm8k",
    ]


def test_a_score_along_the_way_is_that_of_an_export_of_those_layers(tmp_path):
    make_family(tmp_path / "model", "qwen3_moe", torch.float32, num_hidden_layers=3)
    project = Direct.around(tmp_path, eval={"every": 2}, **UNTRAINED)
    run = project.finish("layers/001/score")
    project.configure(max_layers=2, export="dense", **UNTRAINED)
    figures, windows = run.record(1, "score").figures, run.tokens("evaluation").long()
    project.finish("export")
    expected = stock_scores(
        project.output / "model-dense", tmp_path / "model", windows, with_spread=True
    )
    assert figures == pytest.approx(expected, rel=1e-3)


def test_a_server_gets_the_start_token_that_a_local_model_gets(tmp_path):
    model, tokenizer = stock_load(make_model(tmp_path / "model", layers=1)), make_tokenizer("^")
    tokenizer.save_pretrained(tmp_path / "model")
    tasks = write_tasks(tmp_path, model, tokenizer)["tasks"]
    with serving(model, tokenizer) as (url, requests):
        asking = {"tasks": tasks, "limit": 2, "base_server": {"url": url, "model": "m"}}
        scores = Direct.around(tmp_path, eval=asking, **UNTRAINED).finish().tasks()
    prompts = [body["prompt"] for *_, body in requests if body.get("seed")]  # as lm-eval's have
    assert len(prompts) == 2 * 4 + 2 and list(scores["original"]) == [1, 1]
    assert all(p[0] == tokenizer.bos_token_id != p[1] for p in prompts)
