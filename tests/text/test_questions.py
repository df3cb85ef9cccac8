import json

import pytest

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.questions import read_questions


@pytest.mark.parametrize(
    ("name", "text", "question", "answers"),
    [
        (
            "a.csv",
            'question,answer\nWho?,"[""Jane Austen"", ""Austen""]"',
            "Who?",
            ["Jane Austen", "Austen"],
        ),
        (
            "a.tsv",
            'question\tanswer\nWho?\t["Jane Austen", "Austen"]',
            "Who?",
            ["Jane Austen", "Austen"],
        ),
        ("a.tsv", "question\tanswer\nSort\t[1, 2]", "Sort", ["[1, 2]"]),
        ("a.tsv", "question\tanswers\nPick\t[1, 2.50]", "Pick", ["1", "2.50"]),
        ("a.csv", "question,answer\nPrice?,1.50", "Price?", ["1.50"]),
        ("a.jsonl", '{"question": "Price?", "answer": 1.50}', "Price?", ["1.50"]),
        (
            "a.json",
            '[{"question": "Price?", "answer": [1.50, 4.0]}]',
            "Price?",
            ["1.50", "4.0", "4"],
        ),
        ("a.csv", "Instruction,input,output\nAdd these.,2 and 3,5", "Add these.\n\n2 and 3", ["5"]),
        ("a.jsonl", '{"instruction": "Count", "input": "", "output": 3}', "Count", ["3"]),
        ("a.jsonl", '{"instruction": "Count", "output": 3}', "Count", ["3"]),
        (
            "a.jsonl",
            '{"question": "Who?", "context": "I did.", "answer": "I"}',
            "I did.\n\nWho?",
            ["I"],
        ),
    ],
)
def test_a_question_and_its_answers_are_read_whole(name, text, question, answers, tmp_path):
    (tmp_path / name).write_text(text)
    assert [(q.text, q.answers) for q in read_questions(tmp_path / name)] == [(question, answers)]


@pytest.mark.parametrize(
    ("choices", "answer", "shown"),
    [
        (["Tom", "Ann"], "Ann", "Tom\nAnn"),
        (["Tom", "Ann"], "B", "A. Tom\nB. Ann"),
        (["1", "0"], 1, "0. 1\n1. 0"),
        ({"text": ["Tom", "Ann"], "label": ["x", "y"]}, "y", "x. Tom\ny. Ann"),
        ("Tom or Ann", "Ann", "Tom or Ann"),
    ],
)
def test_a_question_comes_with_its_choices(choices, answer, shown, tmp_path):
    record = {"question": "Who?", "choices": choices, "answer": answer}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert next(read_questions(tmp_path / "a.jsonl")).text == f"Who?\n\n{shown}"


def test_what_is_left_out_or_unclear_is_named(tmp_path, caplog):
    (tmp_path / "a.tsv").write_text("question\thint\tanswer\nWho?\ta or b\ta\nWho?\t\t['a' 'b']")
    with pytest.raises(GsqflowError, match="line 3: a list in a cell must be JSON"):
        list(read_questions(tmp_path / "a.tsv", warn=True))
    assert "left out: hint." in caplog.text
