"""Files of prompts, and of questions with their answers."""

import json

import pytest
from support.chats import TEMPLATES, chat_tokenizer
from support.tiny import END

from gsqflow.config.text import Source
from gsqflow.errors import GsqflowError
from gsqflow.methods.train.examples import holds_examples, read_examples
from gsqflow.text.corpus import Corpus
from gsqflow.text.prompts import read_prompts

ASKED, ANSWERED = (
    [{"role": role, "content": c}] for role, c in (("user", "Q"), ("assistant", "A"))
)
PAIRS = [
    ({"prompt": "Q", "completion": "A"}, "Q"),
    ({"Instruction": "Q", "Response": "A"}, "Q"),
    ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, "C\n\nQ"),
    ({"question": "Q", "context": ["é", "D"], "answer": "A"}, '["é", "D"]\n\nQ'),
    ({"instruction": "Q", "input": "I", "output": "A"}, "Q\n\nI"),
    ({"prompt": "Q", "input": "I", "output": "A"}, "Q\n\nI"),
]


def saved(folder, record):
    (path := folder / "a.jsonl").write_text(json.dumps(record))
    return path


def text_of(path, template):
    tokenizer = chat_tokenizer(path.parent, template)
    corpus = Corpus(Source(source=path.name), [path], path.parent, tokenizer, 64)
    return [(passage.text, passage.is_chat) for passage in corpus.passages("calibration")]


@pytest.mark.parametrize(("record", "question"), PAIRS)
def test_both_sides_of_a_pair_are_read_for_every_use(record, question, tmp_path):
    path = saved(tmp_path, record)
    assert holds_examples(path)
    assert [(each.question, each.answer) for each in read_examples(path)] == [(question, "A")]
    assert read_prompts(path) == [question]
    assert text_of(path, TEMPLATES["brackets"]) == [(f"[user]{question}[/user]A{END}", True)]
    assert text_of(path, None) == [(f"{question}\n\nA", False)]


def test_a_pair_of_message_lists_is_a_conversation(tmp_path):
    path = saved(tmp_path, {"prompt": ASKED, "completion": ANSWERED})
    assert not holds_examples(path) and read_prompts(path) == ["Q"]
    assert text_of(path, TEMPLATES["brackets"]) == [(f"[user]Q[/user]A{END}", True)]


def test_a_column_of_text_goes_before_a_pair(tmp_path):
    path = saved(tmp_path, {"prompt": "Q", "response": "A", "content": "T"})
    assert not holds_examples(path) and text_of(path, None) == [("T", False)]


@pytest.mark.parametrize("first", ["Explain tides", "Why?", "解释潮汐"])
def test_a_table_without_a_header_keeps_its_first_prompt(first, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"{first}\nWrite a poem, please\n", "utf-8")
    assert read_prompts(path) == [first, "Write a poem, please"]


@pytest.mark.parametrize("title", ["# Exported: today", "My requests"])
@pytest.mark.parametrize("table", ["id,prompt\n1,one?\n2,two", "Prompts\none?\ntwo"])
def test_a_title_is_no_prompt(title, table, tmp_path):
    (path := tmp_path / "a.csv").write_text(table)
    assert read_prompts(path) == ["one?", "two"]
    path.write_text(f"{title}\n{table}")
    with pytest.raises(GsqflowError, match="first row must be its header"):
        read_prompts(path)


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"messages": [{"role": "system", "content": "S"}, *ASKED, *ANSWERED]}, "S\n\nQ"),
        ({"system": "S", "messages": ASKED}, "S\n\nQ"),
        ({"system": "S", "text": "Q"}, "S\n\nQ"),
        ({"context": "C", "input": "Q"}, "C\n\nQ"),
        ({"system_prompt": "S", "question": "Q", "choices": ["a", "b"]}, "S\n\nQ\na\nb"),
    ],
)
def test_a_prompt_keeps_all_its_parts(record, prompt, tmp_path):
    assert read_prompts(saved(tmp_path, record)) == [prompt]


@pytest.mark.parametrize("header", ["Prompt (en)", "user_prompt"])
def test_a_header_that_names_prompts_is_no_prompt(header, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"{header}\none?\ntwo")
    assert read_prompts(path) == ["one?", "two"]
