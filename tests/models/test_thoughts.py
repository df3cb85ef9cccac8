"""Examples, latent thoughts, and the curriculum that teaches them."""

import json
import random
import re
from contextlib import chdir
from itertools import islice

import pytest
import torch
from support.chats import TEMPLATES, chat_tokenizer, make_chat_model
from support.direct import Direct
from support.llama_cpp import make_wide_model
from support.moments import EVERY_STEP
from support.project import NO_QUANT, contents
from support.stopping import killed_after
from support.tiny import make_model
from support.training import (
    CURRICULUM,
    ON_EXAMPLES,
    REASONER,
    reasoning_project,
    thoughts_one_by_one,
)
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gsqflow
from gsqflow.config.train import GRAPH_WORDS, Graphs
from gsqflow.errors import GsqflowError
from gsqflow.methods.train.examples import Example, read_examples, write_examples
from gsqflow.methods.train.graphs import WORDS, graph_examples
from gsqflow.methods.train.rows import NO_LABEL, Batch, Encoder, Row
from gsqflow.methods.train.splits import split_examples
from gsqflow.methods.train.trainer import summed_loss
from gsqflow.models.reasoning import Reasoning
from gsqflow.models.thoughts import thinking_forward
from gsqflow.planning.notices import notices
from gsqflow.report.card import card_of
from gsqflow.report.release import write_release

LATENT = 256
THOUGHTS = "<|start-latent|><|latent|><|latent|><|end-latent|>"


@pytest.mark.parametrize(
    "changes", [{}, {"family": "mistral", "sliding_window": 3, "tie_word_embeddings": True}]
)
def test_latent_passes_with_a_cache_give_the_naive_loss_and_gradients(changes, tmp_path):
    folder = make_model(tmp_path, layers=2, dtype=torch.float32, **changes)
    naive, cached = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    cached.forward, draw, rows = thinking_forward(cached, LATENT), random.Random(0), []
    for asked, answered in ((9, 2), (3, 6), (5, 4)):
        prompt = [*draw.sample(range(200), asked), *[LATENT] * 3, 255]
        reply = draw.sample(range(200), answered)
        rows.append(Row(prompt + reply, [NO_LABEL] * len(prompt) + reply, len(prompt)))

    passes = []
    cached.model.register_forward_hook(lambda *_: passes.append(None))
    actual, expected = summed_loss(cached, Batch.of(rows, torch.device("cpu"))), 0
    for row in rows:
        logits = thoughts_one_by_one(naive, torch.tensor(row.tokens), LATENT)
        expected += cross_entropy(logits[:-1], torch.tensor(row.labels[1:]), reduction="sum")
    assert len(passes) == 4
    torch.testing.assert_close(actual, expected)
    (actual + expected).backward()
    gradients = ({n: p.grad for n, p in each.named_parameters()} for each in (cached, naive))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_graphs_answer_needs_its_chain_and_the_tiny_tokenizer_knows_all_words():
    tokenizer, hops = AutoTokenizer.from_pretrained(REASONER), set()
    assert len(set(WORDS)) == GRAPH_WORDS
    examples = list(islice(graph_examples(Graphs(hops=4, chains=3), 1), 100))
    assert examples == list(islice(graph_examples(Graphs(hops=4, chains=3), 1), 100))
    for example in examples:
        facts = dict(re.findall(r"Every (\w+) is a (\w+)\.", example.question))
        word, steps = re.findall(r"Every (\w+) is what", example.question)[0], []
        while word in facts:
            steps.append(f"Every {word} is a {(word := facts[word])}.")
        assert (tuple(steps), word) == (example.steps, example.answer)
        assert len(facts) == 3 * len(steps) and len({*facts.values()} - {*facts}) == 3
        hops.add(len(steps))
        tokens = tokenizer(example.reply(0)).input_ids
        assert example.is_followed_by(tokenizer.decode(tokens), 0)
        assert tokenizer.unk_token_id not in tokenizer(example.question).input_ids
    assert hops == {2, 3, 4}


def test_examples_survive_their_file_and_no_question_is_in_two_splits(tmp_path):
    draw = random.Random(0)

    def text():
        return "a" + "".join(draw.choices('ab "\\\n\u2028é{', k=draw.randint(0, 2))) + "z"

    examples = [Example(text(), tuple(text() for _ in range(n % 3)), text()) for n in range(300)]
    write_examples(tmp_path / "a.jsonl", examples)
    assert list(read_examples(tmp_path / "a.jsonl")) == examples
    splits = [{e.question for e in own} for own in split_examples(examples, 999, 4, 99, 0).values()]
    distinct = {example.question for example in examples}
    assert [len(own) for own in splits[1:]] == [4, len(distinct) // 10]
    assert sum(map(len, splits)) == len(set().union(*splits)) == len(distinct)


def test_a_reply_is_judged_by_its_last_lines():
    example = Example("?", ("one", "two"), "Four")
    assert example.is_answered_by("three\n four.\n") and not example.is_answered_by("four\nfive")
    assert example.is_followed_by("two\nfour", 1) and not example.is_followed_by("two\nfour", 0)
    assert not example.is_answered_by("")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"steps": [1]}, "`steps` must be"),
        ({"answer": ""}, "expected an answer"),
        ({"question": 3}, "not text"),
    ],
)
def test_a_bad_example_is_named(record, message, tmp_path):
    good = {"question": "a", "steps": "b\nc", "answer": 4}
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | record)}")
    examples = read_examples(path)
    assert next(examples) == Example("a", ("b", "c"), "4")
    with pytest.raises(GsqflowError, match=f"line 2: .*{message}"):
        next(examples)


def test_lists_in_a_tables_cells_are_steps_and_answers(tmp_path, caplog):
    path = tmp_path / "a.csv"
    path.write_text('question,steps,answers,note\nq,"[""s"", ""t""]","[""a"", ""b""]",x\n')
    (example,) = read_examples(path, warn=True)
    assert example.reply(0) == "s\nt\na" and example.is_answered_by("b")
    assert "left out: note" in caplog.text
    write_examples(tmp_path / "a.jsonl", [example])
    assert list(read_examples(tmp_path / "a.jsonl")) == [example]


def test_an_example_ends_as_the_template_ends_an_answer(tmp_path):
    tokenizer = chat_tokenizer(tmp_path, TEMPLATES["chatml"])
    tokenizer.eos_token = "z"
    (row,) = Encoder(tokenizer, Reasoning()).rows([Example("q", (), "a")])
    assert tokenizer.decode(row.tokens[row.reply_at :]) == "a<|end|>"


def test_a_gguf_file_of_a_model_with_latents_is_not_released(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    rows = (f"Why {n}?,So.,yes" for n in range(30))
    (tmp_path / "qa.csv").write_text("\n".join(["question,steps,answer", *rows]))
    train = {"data": {"source": "qa.csv", "length": 48}, "steps": 1, "curriculum": {"stages": 1}}
    quant = NO_QUANT["quant"] | {"format": "q4_0"}
    changes = {"quant": quant, "export": ["gguf", "dense"], "init": "rtn"}
    scored = {"eval": ON_EXAMPLES["eval"] | {"limit": 1, "windows": 9}}
    project = Direct.around(tmp_path, **ON_EXAMPLES | scored, train=train, **changes)
    run = project.finish()
    assert run.metrics["windows"] == 3 and set(run.tasks()["questions"]) == {1}
    with chdir(tmp_path):
        write_release(project.output, {"": project.survey()})
    card = card_of(project.survey(), "gguf")
    assert "llama.cpp can't give it" in card and "ollama" not in card
    assert not (project.output / "release").exists()


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    (folder / "own.csv").write_text("question,answer\nEvery blarp is what?,blarp\n")
    scored = ON_EXAMPLES["eval"] | {"answers": "own.csv", "answer_tokens": 4}
    changes = {"eval": scored, "keep_activations": "all", "distill": {"steps": 1, "batch": 2}}
    project = reasoning_project(folder, "float32", export=["hf", "dense"], **changes)
    return project, project.finish()


def test_each_stage_replaces_one_more_step_and_the_baselines_are_settings(thinker):
    project, _ = thinker
    forms = (
        project.read(f"train/stage-{n}/model/config.json")["gsqflow_reasoning"] for n in range(3)
    )
    assert [(each["dropped_steps"], each["latents"]) for each in forms] == [
        (0, 0),
        (1, 1),
        (None, 2),
    ]
    plan = project.survey().plan
    assert any("only `gsqflow.load`" in notice for notice in notices(plan))
    assert plan.spec.model.shape.vocabulary == project.read("model/config.json")["vocab_size"]

    other = Direct(project.folder)
    other.config = project.folder / "other.yaml"
    baselines = {"chain_of_thought": [0, 0, 0], "no_latents": [0, 1, None], "no_steps": [None] * 3}
    for mode, dropped in baselines.items():
        other.configure(
            **ON_EXAMPLES, train=CURRICULUM | {"curriculum": {"stages": 2, "mode": mode}}
        )
        work = other.survey()
        stages = [job for job in work.plan.jobs.values() if job.stage == "train"]
        assert [job.settings.dropped_steps for job in stages] == dropped
        assert not any(job.settings.latents for job in stages)
        assert (stages[0] in work.finished) == (dropped[0] == 0)
        assert not any("latent" in notice for notice in notices(work.plan))


def test_calibration_and_the_kl_see_each_models_thoughts(thinker):
    project, run = thinker
    tokenizer = AutoTokenizer.from_pretrained(project.output / "trained")
    latent = tokenizer.convert_tokens_to_ids("<|latent|>")
    with pytest.raises(ValueError, match="would leave out the latent thoughts"):
        AutoModelForCausalLM.from_pretrained(project.output / "model-dense")
    original, quantized = (
        AutoModelForCausalLM.from_pretrained(project.output / name, config=config)
        for config in [AutoConfig.from_pretrained(project.output / "trained")]
        for name in ("trained", "model-dense")
    )
    tokens, seen = run.tokens()[0].long(), []
    assert (tokens == latent).sum() == 2
    with original.model.layers[0].register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        thoughts_one_by_one(original, tokens, latent)
    torch.testing.assert_close(run.activations(0)[0], seen[-1][0], atol=1e-4, rtol=1e-4)

    divergences = []
    for window in run.tokens("evaluation").long():
        p, q = (
            thoughts_one_by_one(m, window, latent).log_softmax(-1) for m in (original, quantized)
        )
        end = window.tolist().index(tokenizer.convert_tokens_to_ids("<|end-latent|>"))
        divergences.append((p.exp() * (p - q)).sum(-1)[end : end + 2])  # the answer and its end
    assert run.metrics["kl"] == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-3)


@pytest.mark.parametrize(("subject", "folder"), [("original", "trained"), ("quantized", "model")])
def test_answers_are_scored_after_thoughts_as_gsqflow_load_generates(subject, folder, thinker):
    project, _ = thinker
    tokenizer = AutoTokenizer.from_pretrained(project.output / folder)
    model, latent = (
        gsqflow.load(project.output / folder),
        tokenizer.convert_tokens_to_ids("<|latent|>"),
    )
    lines = (
        (project.output / f"tasks/{subject}/train_examples/answers.jsonl").read_text().splitlines()
    )
    assert len(lines) == 6
    for row in map(json.loads, lines[:2]):
        prompt = f"Question: {row['question']}\nAnswer:"
        asked = tokenizer(prompt, return_tensors="pt")
        written = model.generate(
            **asked, max_length=36, output_logits=True, return_dict_in_generate=True
        )
        tokens, start = written.sequences[0], len(tokenizer(prompt + THOUGHTS).input_ids)
        assert tokens[:start].tolist() == tokenizer(prompt + THOUGHTS).input_ids
        expected = thoughts_one_by_one(model, tokens, latent)
        torch.testing.assert_close(
            torch.cat(written.logits), expected[start - 1 : -1], atol=1e-4, rtol=1e-4
        )
        assert tokenizer.decode(tokens[start:], skip_special_tokens=True) == row["given"]
    loss = model(tokens[None], labels=tokens[None]).loss
    torch.testing.assert_close(loss, cross_entropy(expected[:-1], tokens[1:]))


def test_a_killed_curriculum_resumes_to_the_same_bytes(thinker, tmp_path):
    project = reasoning_project(tmp_path, "float32", **EVERY_STEP)
    with killed_after("train", 7):
        project.finish()
    project.finish("train/result")
    assert project.computed == {"train/stage-1", "train/stage-2", "train/result"}
    assert contents(project.output / "trained") == contents(thinker[0].output / "trained")


def test_a_chat_model_learns_a_files_answers_through_its_template(tmp_path):
    make_chat_model(tmp_path / "model")
    rows = [f"Why {n}?,So.,yes" for n in range(30)]
    (tmp_path / "qa.csv").write_text("\n".join(["Question,steps,Answer", *rows, "x" * 99 + ",,no"]))
    train = {"data": {"source": "qa.csv", "length": 48}, "steps": 30, "batch": 2, "rate": 1e-2}
    project = Direct.around(tmp_path, **ON_EXAMPLES, train=train, quant={"bits": 4})
    scores = project.finish().tasks()
    assert scores["metric"].tolist() == ["exact_match", "exact_match_with_steps"]
    assert scores[["questions", "original", "quantized"]].to_numpy().tolist() == [[3, 1, 1]] * 2
    assert "1 of 31 examples" in project.read("train/data/result.json")["warnings"][0]

    tokenizer = AutoTokenizer.from_pretrained(project.output / "trained")
    model = AutoModelForCausalLM.from_pretrained(project.output / "trained")
    turns = [{"role": "user", "content": "Why 77?"}]
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**asked, max_new_tokens=12)[0]).endswith(
        "So.\nyes<|end|>"
    )
