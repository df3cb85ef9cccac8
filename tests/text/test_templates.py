"""Reasoning, tools, answers and long openings, under templates in the shapes of real ones."""

import json
import re

import pytest
from support.chats import TEMPLATES, chat_tokenizer
from support.direct import Direct
from support.templates import SHAPES
from support.tiny import END, make_model, make_text, make_tokenizer

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.replies import question_tokens
from gsqflow.text.chat import apply_template, render_chat
from gsqflow.text.documents import Passage
from gsqflow.text.turns import Turns
from gsqflow.text.windows import cut_windows, window_tokens, without_boilerplate

TOOLS = [{"type": "function", "function": {"name": "find"}}]
# Each family's text of `conversation`, with what the model itself writes in « ».
WRITTEN = {
    "qwen": "<def>find</def><user>Q1$<assistant>«<think> R1 </think> A1$»<user>Q2$"
    "<assistant>«<think> R2 </think> <call find n=7>$»<tool>F$"
    "<assistant>«<think> R3 </think> A3$»",
    "gemma": "<on><def>find</def><|user>Q1$<|assistant>«<|mind>thought R1<mind|>A1$»<|user>Q2$"
    "<|assistant>«<|mind>thought R2<mind|><|call>find:n:7<call|>$»F<result|>"
    "«<|mind>thought R3<mind|>A3$»",
    "gpt_oss": "<def>find</def><from>user<says>Q1<over>"
    "<from>assistant«<on>analysis<says>R1<over><from>assistant<on>final<says>A1»<over>"
    "<from>user<says>Q2<over>"
    '<from>assistant«<on>analysis<says>R2<over><from>assistant to=find<says>{"n": 7}$»'
    "<from>tool<says>F<over>"
    "<from>assistant«<on>analysis<says>R3<over><from>assistant<on>final<says>A3$»",
    "mistral": "<def>find</def>[user]Q1[/user]«[MIND]R1[/MIND]A1$»[user]Q2[/user]"
    '«[MIND]R2[/MIND][CALL]find call00000 {"n": 7}$»[tool]call00000 F[/tool]«[MIND]R3[/MIND]A3$»',
    "deepseek": "<User>Q1<Bot>«<think>R1</think>A1$»<User>Q2"
    '<Bot>«<think>R2</think><call>find<sep>{"n": 7}$»<out>F</out>«<think>R3</think>A3$»',
    "glm": "<def>find</def><|user|>Q1<|assistant|>«<think>R1</think>A1»<|user|>Q2"
    "<|assistant|>«<think>R2</think><call>find<key>n<value>7</call>$»F"
    "<|assistant|>«<think>R3</think>A3»",
}


def conversation(arguments):
    call = {"id": "call_of_any_length", "function": {"name": "find", "arguments": arguments}}
    return [
        {"role": "user", "content": "Q1"},
        {"role": "assistant", "content": "<think>R1</think>A1"},
        {"role": "user", "content": "Q2"},
        {"role": "assistant", "content": None, "thinking": "R2", "tool_calls": [call]},
        {"role": "tool", "content": "F", "tool_call_id": call["id"]},
        {"role": "assistant", "content": "A3", "reasoning_content": "R3"},
    ]


@pytest.mark.parametrize("arguments", [{"n": 7}, '{"n": 7}'])
@pytest.mark.parametrize("family", SHAPES)
def test_reasoning_and_calls_are_in_the_templates_marks_and_count_as_answers(
    family, arguments, tmp_path
):
    tokenizer, written = chat_tokenizer(tmp_path, SHAPES[family]), WRITTEN[family].replace("$", END)
    text = render_chat(tokenizer, conversation(arguments), {"tools": TOOLS})
    assert text == re.sub("[«»]", "", written)
    spans = Turns(tokenizer).answer_spans(text)
    assert [text[start:stop] for start, stop in spans] == re.findall("«(.*?)»", written)


@pytest.mark.parametrize("family", SHAPES)
def test_a_prompt_takes_a_servers_call_as_it_came(family, tmp_path):
    tokenizer = chat_tokenizer(tmp_path, SHAPES[family])
    as_text, as_object = (
        apply_template(tokenizer, conversation(each)[2:5], TOOLS, add_generation_prompt=True)
        for each in ('{"n": 7}', {"n": 7})
    )
    assert as_text == as_object and "7" in as_text and "\\" not in as_text


@pytest.mark.parametrize("family", SHAPES)
def test_reasoning_without_an_answer_is_kept(family, tmp_path):
    turns = [conversation("")[0], {"role": "assistant", "content": "", "reasoning": "R1"}]
    text = render_chat(chat_tokenizer(tmp_path, SHAPES[family]), turns, {})
    assert "R1" in text and text.isascii()


def test_further_results_are_no_answer(tmp_path):
    tokenizer, turns = chat_tokenizer(tmp_path, SHAPES["mistral"]), conversation("{}")[2:]
    turns[1]["tool_calls"].insert(0, {"id": "other", "function": {"name": "look"}})
    turns.insert(3, {"role": "tool", "content": "G", "tool_call_id": "other"})
    text = render_chat(tokenizer, turns, {})
    assert "[tool]call00001 F[/tool][tool]call00000 G[/tool]" in text
    assert not any("[tool]" in text[slice(*span)] for span in Turns(tokenizer).answer_spans(text))


def test_calls_and_reasoning_are_read_in_other_data_sets_forms(tmp_path):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}
    turns = [
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": '{"name": "find", "arguments": {"n": 7}}'},
        {"role": "function", "content": "F"},
        {"role": "assistant", "content": [thinking, {"type": "text", "text": "A"}]},
    ]
    text = render_chat(chat_tokenizer(tmp_path, SHAPES["glm"]), turns, {})
    assert text.endswith(f"<value>7</call>{END}F<|assistant|><think>R</think>A")
    # A template that knows no calls would leave the answer empty.
    plain = render_chat(chat_tokenizer(tmp_path, TEMPLATES["plain"]), turns, {})
    assert 'assistant: {"name": "find", "arguments": {"n": 7}}\n' in plain


RULES = "".join(f"Rule {letter}: be kind. " for letter in "abcdefghijklmnopqrstuvwxyz") * 20


def chat(number, question=3, answer=30):
    """Only answers have digits."""
    digits = "".join(str(ord(each) % 10) for each in make_text(f"a{number}", answer))[:answer]
    return [
        {"role": "user", "content": re.sub(r"\d", "", make_text(f"q{number}", question))},
        {"role": "assistant", "content": digits},
    ]


@pytest.mark.parametrize("long", ["system prompt", "question"])
@pytest.mark.parametrize("family", SHAPES)
def test_a_long_opening_leaves_every_window_room_for_answers(family, long, tmp_path):
    tokenizer = chat_tokenizer(tmp_path, SHAPES[family])
    record, question = ({"system": RULES}, 3) if long == "system prompt" else ({}, 900)
    texts = [render_chat(tokenizer, chat(n, question, 70), record) for n in range(12)]
    passages = [Passage(text, n, is_chat=True) for n, text in enumerate(texts)]
    windows = list(cut_windows(passages, tokenizer, 256))
    assert len(windows) >= 4
    for window in windows:
        text, scored = (tokenizer.decode(window.tokens[m]) for m in (slice(None), ~window.unscored))
        assert text.startswith(texts[0][:6])
        assert len(re.findall(r"\d", scored)) == len(re.findall(r"\d", text)) >= 70
        assert "kind" not in scored and text.count("kind") <= 8
    assert window_tokens(texts[0], tokenizer, Turns(tokenizer), 256) < 256


@pytest.mark.parametrize("family", SHAPES)
def test_fixed_instructions_give_way_to_the_text_between_them(family, tmp_path):
    tokenizer, fixed = chat_tokenizer(tmp_path, SHAPES[family]), make_text("instructions", 200)
    items = [f"<{make_text(n, 4)}>" for n in range(12)]
    chats = (
        [{"role": "user", "content": fixed + item + fixed}, {"role": "assistant", "content": "1"}]
        for item in items
    )
    passages = (
        Passage(render_chat(tokenizer, c, {}), n, is_chat=True) for n, c in enumerate(chats)
    )
    shortened = list(without_boilerplate(passages, tokenizer, 700))
    texts = [tokenizer.decode(w.tokens) for w in cut_windows(shortened[1:], tokenizer, 700)]
    assert len(texts) > 2 and all(any(item in text for item in items) for text in texts)
    assert all(len(Turns(tokenizer).answer_spans(each.text)) == 1 for each in shortened)


@pytest.fixture
def project(tmp_path):
    make_model(tmp_path / "model", layers=1, max_position_embeddings=256)
    (tmp_path / "model/chat_template.jinja").write_text(f"[rules]{RULES}" + SHAPES["mistral"])
    return Direct.around(tmp_path)


def use(project, chats, **changes):
    lines = (json.dumps({"messages": each}) for each in chats)
    (project.folder / "chats.jsonl").write_text("\n".join(lines))
    text = {"source": "chats.jsonl", "length": 128}
    project.configure(data=text, eval=text, **changes)


def test_every_use_of_conversations_gets_windows_of_its_own_with_answers(project):
    distill = {"steps": 1, "data": {"source": "chats.jsonl", "sequences": 8}}
    use(project, [chat(n, answer=90) for n in range(150)], distill=distill)
    run, decode = project.finish(until="tokens/distillation"), make_tokenizer().batch_decode
    texts = [*decode(run.tokens()), *decode(run.tokens("evaluation"))]
    assert len(set(texts)) == len(texts) == 24
    distilled = decode(run.tokens("distillation"))
    assert len(set(distilled)) == len(distilled)
    assert all(re.search(r"\[/user\]\d{20}", text) for text in texts + distilled)
    assert not project.read("tokens/calibration/result.json")["warnings"]


@pytest.mark.parametrize(
    ("chats", "message"),
    [
        ([chat(0, answer=200) + chat(n) for n in range(40)], "chats.jsonl are nearly identical"),
        ([chat(n)[:1] for n in range(40)], "No answer is in any of a text's first 40"),
    ],
    ids=["a common example", "only questions"],
)
def test_text_that_gives_the_same_windows_or_no_answers_is_refused(chats, message, project):
    use(project, chats)
    with pytest.raises(GsqflowError, match=message):
        project.finish()
    assert project.computed == {"preflight"}


@pytest.mark.parametrize(
    "family, ending",
    [
        ("qwen", "<assistant><think>  </think> "),
        ("gemma", "<|mind>thought <mind|>"),
        ("gpt_oss", "assistant<on>final<says>"),
        ("mistral", "Q[/user]"),
        ("deepseek", "<Bot></think>"),
        ("glm", "<|assistant|><think></think>"),
    ],
)
def test_a_scored_question_is_answered_at_once_even_by_a_model_that_always_thinks(family, ending):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = SHAPES[family]
    assert tokenizer.decode(question_tokens(tokenizer, "Q")).endswith(ending)
