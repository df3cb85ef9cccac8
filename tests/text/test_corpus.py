"""Sources of text, through the real tokenize stage. Data sets are laid out as on the hub."""

import bz2
import gzip
import json
import re
import shutil

import pyarrow
import pytest
import yaml
from pyarrow import parquet
from support.direct import Direct
from support.tiny import END, make_model, make_text, make_tokenizer

from gsqflow.errors import GsqflowError

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
BOTH = "tokens/evaluation"


@pytest.fixture
def project(tmp_path):
    make_model(tmp_path / "model", layers=1)
    (tmp_path / "model/chat_template.jinja").write_text(TEMPLATE)
    return Direct.around(tmp_path)


def rows(letter, count=60, column="text"):
    """Documents that say in every few characters which they are."""
    words = [make_text(f"{letter}{n}", 12).split() for n in range(count)]
    return [{column: " ".join(f"{letter}{n}:{w}" for w in each)} for n, each in enumerate(words)]


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "\n".join(map(json.dumps, records)).encode()
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)


def card(folder, **subsets):
    configs = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in subsets.items()
    ]
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")


def windows(project, data, evaluation=None, **changes):
    project.configure(data=data, eval=evaluation or {}, **changes)
    run, decode = project.finish(until=BOTH), make_tokenizer().batch_decode
    return decode(run.tokens()), decode(run.tokens("evaluation"))


def documents(texts):
    return {name for text in texts for name in re.findall(r"([A-Z]\d+):", text)}


def letters(texts):
    return {name[0] for name in documents(texts)}


def test_c4(project):
    folder = project.folder / "allenai/c4"
    for name, letter in (
        ("en/c4-train.00000-of-00002", "A"),
        ("en/c4-train.00001-of-00002", "B"),
        ("en/c4-validation.00000-of-00001", "V"),
        ("realnewslike/c4-train.00000-of-00001", "X"),
    ):
        write(folder / f"{name}.json.gz", [row | {"url": "u"} for row in rows(letter)])
    splits = {"train": "en/c4-train.*.json.gz", "validation": "en/c4-validation.*.json.gz"}
    card(folder, en=splits, realnewslike={"train": "realnewslike/*"})
    calibration, evaluation = windows(project, {"source": "c4"}, {"source": "c4"})
    assert (letters(calibration), letters(evaluation)) == ({"A", "B"}, {"V"})
    other, _ = windows(project, {"source": "allenai/c4", "subset": "realnewslike"})
    assert letters(other) == {"X"}
    for data, message in (
        ({"source": "allenai/c4"}, "Name one with `subset`"),
        ({"source": "c4", "split": "tset"}, "no split tset, only train, validation"),
    ):
        with pytest.raises(GsqflowError, match=message):
            windows(project, data)


def test_fineweb_edu_has_one_split_whose_documents_are_kept_apart(project):
    folder = project.folder / "HuggingFaceFW/fineweb-edu"
    write(folder / "sample/10BT/000_00000.parquet", [row | {"score": 3.0} for row in rows("A")])
    write(folder / "data/CC-MAIN-2013-20/train-00000.parquet", rows("X"))
    card(folder, **{"default": {"train": "data/*/*"}, "sample-10BT": {"train": "sample/10BT/*"}})
    calibration, evaluation = windows(project, *2 * [{"source": "fineweb_edu"}])
    splits = [documents(each) for each in (calibration[:16], calibration[16:], evaluation)]
    assert letters(calibration + evaluation) == {"A"} and all(splits)
    assert sum(map(len, splits)) == len(set.union(*splits))


def test_open_thoughts(project):
    folder = project.folder / "open-thoughts/OpenThoughts-114k"
    (project.folder / "model/chat_template.jinja").write_text("{# <think> is known #}" + TEMPLATE)
    answer = "<|begin_of_thought|>R<|end_of_thought|><|begin_of_solution|>A<|end_of_solution|>"
    turns = [
        [{"from": "user", "value": f"{n:02}"}, {"from": "assistant", "value": answer}]
        for n in range(60)
    ]
    write(
        folder / "data/train-00000-of-00001.parquet",
        [{"system": "S", "conversations": t} for t in turns],
    )
    card(folder, default={"train": "data/train-*"})
    calibration, _ = windows(project, {"source": "open_thoughts", "length": 128})
    whole = r"\[system\]S\[user\]\d\d\[assistant\]<think>\nR\n</think>\n\nA" + re.escape(END)
    assert all(re.search(whole, text) for text in calibration)


def test_wikitext2_is_one_text_joined_as_usual(project):
    folder, lines = (
        project.folder / "Salesforce/wikitext",
        ["", " = Title = \n", "", *(r["text"] + "\n" for r in rows("T"))],
    )
    write(folder / "wikitext-2-raw-v1/train-00000-of-00001.parquet", rows("A"))
    write(folder / "wikitext-2-raw-v1/test-00000-of-00001.parquet", [{"text": x} for x in lines])
    card(
        folder, **{"wikitext-2-raw-v1": {s: f"wikitext-2-raw-v1/{s}-*" for s in ("test", "train")}}
    )
    calibration, _ = windows(project, *2 * [{"source": "wikitext2"}])
    expected = make_tokenizer()("\n\n".join(lines)).input_ids[: 4 * 48]
    assert project.finish(until=BOTH).tokens("evaluation").flatten().tolist() == expected
    assert letters(calibration) == {"A"}


def test_a_mixture_of_globs_and_files_follows_its_weights_and_the_seed(project, monkeypatch):
    monkeypatch.setenv("CORPUS", str(project.folder / "mes données"))
    write(project.folder / "mes données/1/a.jsonl", rows("A"))
    write(project.folder / "mes données/2/b.parquet", rows("B"))
    write(project.folder / "c.json.gz", [row | {"text": ""} for row in rows("C", column="story")])
    data = {"source": [{"$CORPUS/**/*.*": 3}, {"source": "c.json.gz", "text_field": "story"}]}
    calibration, _ = windows(project, data)
    assert letters(calibration) == {"A", "B", "C"}
    assert [
        sum("C" in text for text in split) for split in (calibration[:16], calibration[16:])
    ] == [4, 1]
    assert windows(project, data, seed=1)[0] != calibration
    shutil.rmtree(project.output)
    assert windows(project, data)[0] == calibration


def test_the_same_documents_give_the_same_windows_in_any_format(project):
    drawn = []
    for name in ("a.jsonl", "a.json.gz", "a.parquet"):
        write(project.folder / name, rows("A"))
        drawn.append(windows(project, {"source": name})[0])
    assert drawn[0] == drawn[1] == drawn[2]


@pytest.mark.parametrize("source", ["self", "calibration.jsonl"])
def test_windows_open_with_the_start_token_that_the_tokenizer_adds(source, project):
    make_tokenizer("^").save_pretrained(project.folder / "model")
    calibration, evaluation = windows(project, {"source": source}, {"source": "self"})
    assert {text[0] for text in calibration + evaluation} == {"^"}


def test_an_edited_chat_template_redoes_only_text_that_goes_through_it(project):
    write(
        project.folder / "chat.jsonl",
        [{"prompt": "Well?"} | row for row in rows("A", column="completion")],
    )
    for source, redone in (("chat.jsonl", True), ("calibration.jsonl", False)):
        windows(project, {"source": source})
        (project.folder / "model/chat_template.jinja").write_text(source + TEMPLATE)
        project.finish(until=BOTH)
        assert ("tokens/calibration" in project.computed) == redone


def test_too_little_text_is_refused_with_both_counts(project):
    write(project.folder / "short.jsonl", [{"text": "a" * 31}] * 6)
    with pytest.raises(
        GsqflowError, match=r"short\.jsonl gives 5 windows of 32 tokens, .* need 10\."
    ):
        windows(project, {"source": ["calibration.jsonl", "short.jsonl"]})


def test_too_few_documents_to_keep_apart_give_a_warning(project):
    write(project.folder / "two.jsonl", [{"text": make_text(n, 54)} for n in range(2)])
    windows(project, {"source": "two.jsonl"})
    assert "too few documents" in project.read("tokens/calibration/result.json")["warnings"][0]


def test_a_common_system_prompt_is_not_shared_text(project):
    system = {"role": "system", "content": "You are careful, and you answer briefly."}
    for letter in "AB":
        turns = (
            [
                system,
                {"role": "user", "content": f"{n % 7} {letter}{n}: so?"},
                {"role": "assistant", "content": make_text(f"{letter}{n}", 3)},
            ]
            for n in range(99)
        )
        write(project.folder / f"{letter}.jsonl", [{"messages": each} for each in turns])
    _, evaluation = windows(
        project, {"source": "A.jsonl", "length": 128}, {"source": "B.jsonl", "length": 128}
    )
    assert "0 B0: so?" in evaluation[0]


def test_a_plain_folder_is_read_as_its_files(project):
    (project.folder / "notes").mkdir()
    (project.folder / "notes/picture.png").write_bytes(b"\xff")
    for number, row in enumerate(rows("A")):
        (project.folder / f"notes/test-{number}.txt").write_text(
            row["text"].replace(" ", "\n"), "utf-16"
        )
    assert windows(project, {"source": "notes"}) == windows(project, {"source": "notes/*.txt"})


def test_a_guessed_column_is_reported(project):
    write(project.folder / "a.jsonl", [row | {"parts": [1]} for row in rows("A", column="url")])
    windows(project, {"source": "a.jsonl"})
    (warning,) = project.read("tokens/calibration/result.json")["warnings"]
    assert 'a.jsonl, line 1: "url" is taken for the text' in warning


def warnings(project):
    return " ".join(project.read("tokens/calibration/result.json")["warnings"])


def test_a_word_in_one_files_name_makes_no_data_set_and_skipped_files_are_named(project):
    folder = project.folder / "notes"
    for name, letter in (("a", "A"), ("b", "B"), ("blood-test", "C"), (".old/d", "D")):
        write(folder / f"{name}.jsonl", rows(letter, 8))
    (folder / "README.md").write_text("---\ntitle: Notes\n---\n")
    (folder / "linked").symlink_to(folder / ".old")
    assert letters(windows(project, {"source": "notes"})[0]) == {"A", "B", "C"}
    assert warnings(project).endswith(": .old, README.md, linked.")


@pytest.mark.parametrize("listed", [False, True], ids=["by name", "by card"])
def test_a_splits_files_have_the_same_readers_as_any_others(listed, project):
    folder = project.folder / "set"
    write(folder / "extra.jsonl", rows("X"))
    (folder / "train.csv").write_text(
        "text\n" + "".join(f"Prices fell, then rose {n}\nNA\n" for n in range(99))
    )
    (folder / "test.csv").write_text("\n".join(["text", *(row["text"] for row in rows("T"))]))
    if listed:
        card(folder, default={"train": "train.csv", "test": "test.csv"})
    calibration, evaluation = windows(project, {"source": "set", "length": 64}, {"source": "set"})
    assert all("Prices fell, then rose" in text for text in calibration)
    assert any(f"{END}NA{END}" in text for text in calibration) and letters(evaluation) == {"T"}
    assert "aren't in its split `train`: extra.jsonl, test.csv." in warnings(project)


def test_a_data_set_in_a_type_that_has_no_reader_here_is_read_by_its_library(project):
    (folder := project.folder / "set").mkdir()
    (folder / "train.jsonl.bz2").write_bytes(
        bz2.compress("\n".join(map(json.dumps, rows("A"))).encode())
    )
    card(folder, default={"train": "train.*"})
    assert letters(windows(project, {"source": "set"})[0]) == {"A"}
