"""A text's faults show before `train`, although its windows are made after it."""

import json

import pytest
from support.chats import make_chat_model
from support.direct import Direct
from support.tiny import make_model, make_text
from support.training import GRAPHS

from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.texts import streaming_jobs

TRAIN = {"data": {"source": "calibration.jsonl", "length": 32}, "steps": 2, "batch": 2}
EXAMPLES = {"source": "train_examples"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"source": "short.txt"}}, "data.sequences and data.held_out need"),
        ({"eval": {"texts": {"own": "short.txt"}}}, "eval.texts.own.windows needs"),
        ({"distill": {"steps": 9, "data": {"source": "short.txt"}}}, "distill.data.sequences"),
        ({"data": {"source": ["self", "same.txt"]}}, "same.txt are nearly identical"),
        ({"data": {"source": "self"}, "eval": {"source": "bad.jsonl"}}, "line 2: not valid JSON"),
    ],
)
def test_a_later_texts_fault_is_found_before_training(changes, message, tmp_path):
    make_model(tmp_path / "model", layers=1)
    (tmp_path / "short.txt").write_text(make_text("short", 9))
    (tmp_path / "same.txt").write_text("again " * 900)
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text"')
    project = Direct.around(tmp_path, train=TRAIN, **changes)
    with pytest.raises(GsqflowError, match=message):
        project.finish()
    assert not project.computed


@pytest.mark.parametrize("section", ["data", "eval"])
def test_windows_too_short_for_the_examples_are_refused_before_training(section, tmp_path):
    make_model(tmp_path / "model", layers=1, max_position_embeddings=512)
    train = TRAIN | {"data": GRAPHS | {"length": 256}}
    project = Direct.around(tmp_path, train=train, **{section: EXAMPLES | {"length": 16}})
    with pytest.raises(GsqflowError, match=f"No answer in .* Raise {section}.length"):
        project.finish()
    assert not project.computed


@pytest.mark.parametrize("is_chat", [False, True], ids=["examples", "conversations"])
def test_the_default_length_may_not_cost_much_of_the_training_data(is_chat, tmp_path):
    make_chat_model(tmp_path / "model")
    records = [{"prompt": f"{n}?", "completion": "a" * (9 if n % 2 else 600)} for n in range(20)]
    if is_chat:
        records = [r | {"completion": [{"from": "gpt", "value": r["completion"]}]} for r in records]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    project = Direct.around(tmp_path, train=TRAIN | {"data": {"source": "a.jsonl"}, "steps": 20})
    with pytest.raises(GsqflowError, match=r"10 .* have more than 512 .* state it to accept"):
        project.finish("train/data")
    project.configure(train=TRAIN | {"data": {"source": "a.jsonl", "length": 512}})
    project.finish("train/data")
    assert project.computed == {"train/data"}


def test_the_trial_of_a_hub_data_set_runs_where_the_network_is(tmp_path):
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path, train=TRAIN, eval={"source": "c4", "revision": "a" * 40})
    streaming = streaming_jobs(project.survey().plan.jobs.values())
    assert [job.name for job in streaming] == ["train/data", "tokens/evaluation"]
