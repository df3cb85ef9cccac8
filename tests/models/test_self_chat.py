"""Conversations that the model writes, and scores on several texts, against stock transformers."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.chats import TEMPLATES, THINKING, chat_tokenizer, make_chat_model
from support.direct import Direct
from support.families import make_family, stock_load
from support.moments import EVERY_STEP
from support.project import LEFT_OUT
from support.stopping import killed_after
from support.templates import SHAPES
from support.tiny import make_model, make_text

from gsqflow.errors import GsqflowError
from gsqflow.evaluation import replies
from gsqflow.jobs.running import RunningJob
from gsqflow.methods.self_chat.dialogue import PROMPT_TEMPERATURE, Conversation, Dialogue
from gsqflow.methods.self_chat.subjects import TOOLS, Start
from gsqflow.methods.self_chat.transcript import Transcript, windows_of
from gsqflow.methods.self_chat.writers import Written
from gsqflow.models import generation
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU
from gsqflow.report.writing import write_report
from gsqflow.store.output import look_at
from gsqflow.training.runtime import Supervisor

UNTRAINED = {"gumbel": {"steps": 0}, "hessian": {"sequential": False}}
CHAT = {"source": "self_chat", "sequences": 6, "held_out": 2, "length": 128}


def written(project, split="calibration"):
    data = (project.output / f"conversations/{split}/conversations.jsonl").read_bytes()
    return [json.loads(line) for line in data.splitlines()]


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        *(pytest.param(n, marks=pytest.mark.long) for n in ("gemma4", "qwen3_5", "nemotron_h")),
    ],
)
@pytest.mark.parametrize("shared", [0, 12])
def test_a_batch_of_unlike_prompts_goes_on_as_each_would_alone(
    family, shared, tmp_path, monkeypatch
):
    monkeypatch.setattr(generation, "LEAST_SHARED", 12)
    stock, system = make_family(tmp_path, family, torch.float32), list(range(1, 1 + shared))
    prompts = [system + torch.randint(1, 200, (size,)).tolist() for size in (3, 9, 4, 17, 3)]
    limits, expected = [12, 2, 20, 9, 5], []
    for prompt, limit in zip(prompts, limits, strict=True):
        tokens = list(prompt)
        for _ in range(limit):
            tokens.append(
                int(stock(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax())
            )
        expected.append(tokens[len(prompt) :])
    end = expected[0][4]
    expected = [each[: [*each, end].index(end)] for each in expected]
    with BlockModel(tmp_path, CPU).runnable(resident=99) as whole:
        assert generation.continue_prompts(whole, prompts, limits, [end]) == expected


def test_a_killed_generation_resumes_to_the_same_bytes_and_its_file_can_be_reused(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(generation, "FEW_ROWS", 4)
    make_chat_model(tmp_path / "model")
    project = Direct.around(tmp_path, data=CHAT, **UNTRAINED, **EVERY_STEP)
    windows, expected = project.finish("tokens/calibration").tokens(), written(project)
    assert windows.shape == (8, 128)
    subjects = {"chat", "code", "mathematics", "languages", "tools"}
    assert {each["subject"] for each in expected} == subjects
    assert all(each["messages"][-1]["role"] == "assistant" for each in expected)

    shutil.copy(project.output / "conversations/calibration/conversations.jsonl", tmp_path)
    shutil.rmtree(project.output)
    with killed_after("converse", 1):
        project.finish()
    with caplog.at_level("INFO", "gsqflow"):
        assert torch.equal(project.finish("tokens/calibration").tokens(), windows)
    assert "Resuming after step" in caplog.text and written(project) == expected

    data = CHAT | {"source": "conversations.jsonl", "sequences": 4, "length": 64}
    project.configure(data=data, output="again", **UNTRAINED)
    project.output = tmp_path / "again"
    starts = {tuple(row[:30].tolist()) for row in project.finish("tokens/calibration").tokens()}
    tokenizer = chat_tokenizer(tmp_path, None)
    assert all(tokenizer.decode(each).startswith(("<user>", "<system>")) for each in starts)


def test_mixed_sources_and_named_texts_are_scored_as_a_stock_model_scores_them(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(replies, "REPLY_TOKENS", 20)
    original = stock_load(make_chat_model(tmp_path / "model", dtype=torch.float32))
    (tmp_path / "prompts.txt").write_text("\n".join(f"Query {n}?" for n in range(10)))
    (tmp_path / "odd.txt").write_text("".join(map(str, range(900))))
    texts = {"chat": {"source": "self_chat", "length": 64}, "odd": {"odd.txt": 1}}
    data = {"source": ["self_chat", "self", "calibration.jsonl"], "sequences": 9, "held_out": 3}
    changes = {"data": data, "self_chat": {"prompts": "prompts.txt"}, **UNTRAINED}
    project = Direct.around(tmp_path, eval={"texts": texts, "replies": 3}, **changes)
    run = project.finish()
    tokenizer, quantized = chat_tokenizer(tmp_path, None), stock_load(project.output / "model")
    shown = [tokenizer.decode(row) for row in run.tokens()]
    assert sum(each.startswith("<user>\nQuery") for each in shown) == 4
    asked, scored = (
        {each["messages"][0]["content"] for each in written(project, split)}
        for split in ("calibration", "evaluation-chat")
    )
    assert len(asked) == 8 and len(scored) == 2 and not asked & scored

    assert list(run.metrics["texts"]) == ["chat", "odd", "calibration"]
    for name in texts:
        windows, ours = run.tokens(f"evaluation-{name}").long(), run.metrics["texts"][name]
        with torch.no_grad():
            pair = [
                torch.distributions.Categorical(logits=m(windows).logits)
                for m in (original, quantized)
            ]
        kls = torch.distributions.kl_divergence(*pair).numpy()
        if name == "chat":
            counts = answer_positions(windows, tokenizer)
            assert ours["tokens"] == counts.sum() < counts.size
        else:
            counts = np.ones_like(kls, bool)
            assert ours["kl_stderr"] == pytest.approx(kls.mean(1).std(ddof=1) / 2, rel=1e-3)
        expected = [kls[counts].mean(), *np.quantile(kls[counts], [0.99, 0.999])]
        assert [ours[key] for key in ("kl", "kl_p99", "kl_p999")] == pytest.approx(
            expected, rel=1e-3
        )
        agreeing = (pair[0].logits.argmax(-1) == pair[1].logits.argmax(-1)).numpy()
        assert ours["top1_agreement"] == pytest.approx(agreeing[counts].mean(), abs=0.01)

    prompts = [
        torch.tensor([replies.question_tokens(chat_tokenizer(tmp_path, TEMPLATES["chatml"]), q)])
        for q in replies.questions(3)
    ]
    lasts = [
        quantized.generate(each, max_new_tokens=20, do_sample=False)[0, -1] for each in prompts
    ]
    assert run.metrics["replies"]["quantized"]["unstopped"] == sum(last != 0 for last in lasts)
    page = write_report(look_at(project.output)).read_text()
    assert "chat (answers)" in page and "Answers that loop" in page

    project.configure(eval={"texts": texts | {"more": "self"}}, **changes)
    project.finish()
    assert project.computed == {"tokens/evaluation-more", "evaluate"}


def answer_positions(windows, tokenizer):
    """Mark the positions that predict a token between an answer's header and its end token."""
    header, marks = tokenizer("<assistant>\n").input_ids, np.zeros(windows.shape, bool)
    for row, tokens in enumerate(windows.tolist()):
        inside = False
        for place, token in enumerate(tokens[:-1]):
            inside = (inside and token != 0) or tokens[: place + 1][-len(header) :] == header
            marks[row, place] = inside
    marks[:, -1] = marks[:, -2]
    return marks


def test_a_text_that_fares_much_worse_than_calibration_is_named(tmp_path):
    make_model(tmp_path / "model", layers=1)
    (tmp_path / "narrow.txt").write_text("".join(random.Random(0).choices("ab ", k=2700)))
    changes = {"data": {"source": "narrow.txt"}, "gumbel": {"steps": 0}}
    project = Direct.around(tmp_path, eval={"texts": {"alike": "narrow.txt"}}, **changes)
    project.finish()
    (warning,) = project.read("evaluate/result.json")["warnings"]
    assert warning.startswith("The KL on evaluation.txt is")
    assert warning in write_report(look_at(project.output)).read_text()


def test_a_loop_is_a_run_that_comes_again_and_again():
    start, phrase = list(range(100, 140)), list(range(16))
    assert replies.loops(start + 4 * phrase) and replies.loops(start + [5] * 19)
    assert not replies.loops(start + 3 * phrase) and not replies.loops([])
    assert len(set(replies.questions(128))) == 128


class Scripted:
    """Stands in for a model. `answer` gives its words for a prompt's text."""

    def __init__(self, tokenizer, answer, message=" Oslo? And the"):
        self.tokenizer, self.answer, self.message = tokenizer, answer, message

    def write(self, requests, temperature, ends, progress):
        if temperature == PROMPT_TEMPERATURE:
            return [Written(self.message, is_cut=True) for _ in requests]
        return [Written(self.answer(self.tokenizer.decode(r.prompt)), False) for r in requests]


def calling(prompt):
    thought = "Hm.</r>" if prompt.endswith("<r>") else ""
    return thought + ("Rain." if "celsius" in prompt else TOOLS[0].name)


def held(tokenizer, writer):
    """Return a conversation in which the weather tool is offered."""
    chat = Conversation(Start("tools", "Weather in", tool=TOOLS[0]), 0)
    Dialogue(tokenizer, 4000).write(writer, [chat], lambda _: None)
    return chat


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        (THINKING, "user assistant tool assistant"),
        (TEMPLATES["chatml"], "system user assistant user assistant"),
    ],
)
def test_a_called_tool_gives_its_result_and_the_model_goes_on(template, roles, tmp_path):
    tokenizer = chat_tokenizer(tmp_path, template)
    done = held(tokenizer, Scripted(tokenizer, calling))
    assert [each["role"] for each in done.messages] == roles.split()
    assert done.messages[-4]["content"] == "Weather in Oslo?"
    assert done.messages[-1]["content"] == "Rain."


# How a family's template writes a call, and how its model does. The rest is of the same shape.
CALLS = {
    "qwen3.5": (
        "<call>\n<function={{ f.name }}>\n<parameter={{ k }}>\n{{ v }}\n</parameter>\n</call>",
        "<call>\n<function=get_weather>\n<parameter=city>\nSão Paulo\n</parameter>\n</call>",
    ),
    "gemma4": (
        "<|call>call:{{ f.name }}{{ '{' }}{{ k }}:<|q|>{{ v }}<|q|>}<call|>",
        "<|call>call:get_weather{city:<|q|>São Paulo<|q|>}<call|>",
    ),
    "gpt-oss": (
        " to=functions.{{ f.name }}<|on|>commentary json<|says|>{{ f.arguments | tojson }}",
        '<|on|>commentary to=functions.get_weather <|as|>json<|says|>{"city":"S\\u00e3o Paulo"}',
    ),
    "mistral": (
        "[CALLS]{{ f.name }}[ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        '[CALLS]get_weather[ID]a1b2c3d4e[ARGS]{"city": "São Paulo"}',
    ),
    "deepseek": (
        '<calls><invoke name="{{ f.name }}"><parameter name="{{ k }}" string="true">{{ v }}</p>',
        '<calls><invoke name="get_weather"><parameter name="city" string="true">São Paulo</p>',
    ),
    "glm": (
        "<call>{{ f.name }}\n<key>{{ k }}</key>\n<value>{{ v }}</value>\n</call>",
        "<call>get_weather<key>city</key><value>São Paulo</value></call>",
    ),
}


@pytest.mark.parametrize(("form", "call"), CALLS.values(), ids=CALLS)
def test_a_call_is_read_in_the_templates_own_marks(form, call, tmp_path):
    calls = (
        "{% for c in m.tool_calls %}{% set f = c.function %}{% for k, v in f.arguments.items() %}"
        + form
        + "{% endfor %}{% endfor %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
        "{{ raise_exception('A result without a call') }}{% endif %}"
    )
    template = THINKING.replace("{{ m.content }}", "{{ m.content }}" + calls)
    tokenizer = chat_tokenizer(tmp_path, template)
    writer = Scripted(tokenizer, lambda text: "Hm.</r>" + ("Rain." if "celsius" in text else call))
    _, calling, result, last = held(tokenizer, writer).messages
    function = {"name": "get_weather", "arguments": {"city": "São Paulo"}}
    assert [each["function"] for each in calling["tool_calls"]] == [function]
    assert (calling["reasoning"], calling["content"], last["content"]) == ("Hm.", "", "Rain.")
    assert result["tool_call_id"] == calling["tool_calls"][0]["id"]

    mentioning = Scripted(tokenizer, lambda _: "Hm.</r>I won't use get_weather for that city.")
    assert len(held(tokenizer, mentioning).messages) == 2


def test_an_answer_behind_a_result_has_its_own_reasoning_where_no_mark_opens_it(tmp_path):
    tokenizer = chat_tokenizer(tmp_path, SHAPES["mistral"])
    call = '[MIND]Ask.[/MIND][CALL]get_weather a1b2c3d4e {"city": "Oslo"}'
    writer = Scripted(tokenizer, lambda p: "[MIND]Tell.[/MIND]Rain." if "celsius" in p else call)
    last = held(tokenizer, writer).messages[3]
    assert last == {"role": "assistant", "reasoning": "Tell.", "content": "Rain."}


def test_a_users_message_ends_where_the_template_opens_the_answer(tmp_path):
    tokenizer = chat_tokenizer(tmp_path, TEMPLATES["brackets"])
    writer = Scripted(tokenizer, lambda _: "Rain.", message=" Oslo[/user]It is sunny. And")
    assert held(tokenizer, writer).messages[1]["content"] == "Weather in Oslo"


def test_batches_that_are_shorter_than_a_window_add_up(tmp_path):
    tokenizer = chat_tokenizer(tmp_path, TEMPLATES["chatml"])
    transcript = Transcript(tokenizer, windows=3, length=200)
    writer = Scripted(tokenizer, calling)
    transcript.write(Dialogue(tokenizer, 200), writer, ["Hello?"], 1, 0, Supervisor())
    counts = (len(list(windows_of(transcript.lines[:stop], tokenizer, 200))) for stop in (-1, None))
    assert list(counts) == [2, 3] and len(transcript.lines) > 9


def test_only_a_prompt_that_fills_the_context_is_left_out(tmp_path):
    make_chat_model(tmp_path / "model")
    lines = [make_text(n, 300)[: (4, 200, 1000)[n % 3]].replace("\n", " ") for n in range(12)]
    (tmp_path / "p.txt").write_text("\n".join(lines))
    data = CHAT | {"length": 64}
    project = Direct.around(tmp_path, data=data, self_chat={"prompts": "p.txt"})
    project.finish("conversations/calibration")
    assert 64 < max(len(each["messages"][0]["content"]) for each in written(project)) <= 200
    assert "left out" in project.read("conversations/calibration/result.json")["warnings"][0]


def test_behind_a_system_prompt_longer_than_a_window_the_model_answers_and_progress_shows(
    tmp_path, monkeypatch
):
    make_chat_model(tmp_path / "model", make_text("rules", 80)[:300] + TEMPLATES["chatml"])
    shown = []
    monkeypatch.setattr(RunningJob, "report", lambda _, done, total: shown.append(done / total))
    project = Direct.around(tmp_path, data=CHAT, **UNTRAINED)
    project.finish("conversations/calibration")
    assert len(written(project)) == 14  # for eight windows, so all this was within one batch
    assert shown == sorted(shown) and len(set(shown)) > 50 and shown[-1] <= 1
    assert max(len(each["messages"][-1]["content"]) for each in written(project)) > 24
    windows = project.finish("tokens/calibration").tokens()
    assert len(windows.unique(dim=0)) == 8


def test_generation_gives_up_early_with_the_templates_own_error(tmp_path):
    refusing = "{% if messages[-1].content == 'Rain.' %}{{ raise_exception('No rain') }}{% endif %}"
    tokenizer, asked = chat_tokenizer(tmp_path, refusing + TEMPLATES["chatml"]), []
    writer = Scripted(tokenizer, lambda prompt: asked.append(prompt) or "Rain.")
    transcript = Transcript(tokenizer, windows=1000, length=200)
    with pytest.raises(GsqflowError, match=r"gets nowhere: 8 of 8 .* No rain"):
        transcript.write(Dialogue(tokenizer, 200), writer, ["Hello?"], 8, 0, Supervisor())
    assert len(asked) == 8


def test_a_model_whose_logits_are_not_finite_is_named_as_the_cause(tmp_path):
    model = stock_load(make_model(tmp_path, layers=1))
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(GsqflowError, match="logits aren't finite"):
        generation.continue_prompts(model, [[1]], [4], [], 1.0, [0])


@pytest.mark.parametrize("source", ["self", "self_chat"])
def test_a_draft_scores_the_held_out_windows_of_its_own_text(tmp_path, source):
    make_chat_model(tmp_path / "model")
    text = {"source": source, "length": 64}
    draft = {"effort": "draft", "data": text | {"sequences": 3, "held_out": 3}}
    project = Direct.around(tmp_path, **draft, eval=text | {"windows": 2}, gumbel={"steps": 0})
    project.finish(until="tokens/evaluation")
    calibration, scored = (
        load_file(project.output / "tokens" / split / "tokens.safetensors")
        for split in ("calibration", "evaluation")
    )
    assert "conversations/evaluation" not in project.survey().plan.jobs
    assert scored.keys() == calibration.keys() - {"documents"}
    assert all(torch.equal(scored[name], calibration[name][4:]) for name in scored)
    # Training chooses its best weights by those windows, and more than there are can't be had.
    for windows, steps in ((2, 1), (4, 0)):
        project.configure(**draft, eval=text | {"windows": windows}, gumbel={"steps": steps})
        assert not project.survey().plan.jobs["tokens/evaluation"].settings.is_held_out


def test_effort_chats_only_with_a_chat_model_and_bad_settings_are_refused(tmp_path):
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path, effort="quick")
    assert project.survey().plan.config.eval.replies == 0
    refused = {
        "needs a chat template": {"data": {"source": "self_chat"}},
        "no text uses this": {"self_chat": {"prompts": "evaluation.txt"}},
        "a text's name": {"eval": {"texts": {"../x": "self"}}},
        "did you mean eval.texts.a.windows": {
            "eval": {"texts": {"a": {"source": "self", "window": 1}}}
        },
        "eval.texts.a.source: there is no file": {"eval": {"texts": {"a": "a.txt"}}},
    }
    for message, changes in refused.items():
        project.configure(**changes)
        with pytest.raises(GsqflowError, match=message):
            project.survey()

    make_chat_model(tmp_path / "model")
    project.configure(effort="quick")
    assert project.survey().plan.config.eval.replies == 32
    unnamed = {"data": {"source": LEFT_OUT}, "eval": {"source": LEFT_OUT}}
    for changes, source in (({"effort": "quick"}, "self_chat"), ({}, "self")):
        project.configure(**unnamed, **changes)
        config = project.survey().plan.config
        assert config.data.source == config.eval.source == source
    project.configure(
        effort="draft",
        data={"source": LEFT_OUT, "held_out": LEFT_OUT},
        eval={"source": LEFT_OUT, "windows": LEFT_OUT},
    )
    config = project.survey().plan.config
    assert config.eval.replies == 0 and config.data.held_out == config.eval.windows
    project.configure(data={"source": "self_chat"}, self_chat={"prompts": "evaluation.txt"})
    with pytest.raises(GsqflowError, match="at least two prompts"):
        project.survey()
