"""Text files as people really save them."""

import csv
import gzip
import io
import json
import random

import pyarrow
import pytest
from pyarrow import parquet

from gsqflow.errors import GsqflowError
from gsqflow.text import files
from gsqflow.text.documents import file_passages


def texts(path, field=None, size=10**6):
    return [each.text for each in file_passages(path, field, lambda turns, _: str(turns), size)]


def documents(seed=0):
    source = random.Random(seed)
    return ["x" + "".join(source.choices('a é\n\u2028"😀,;\t[]{}\\', k=30)) for _ in range(10)]


def as_table(rows, delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "blank lines.JSONL": lambda rows: "\n\n  \n".join(["", *map(json.dumps, rows), ""]),
    "joined.jsonl": lambda rows: "\n\ufeff".join(map(json.dumps, rows)),
    "wrapped.json": lambda rows: json.dumps({"version": "1", "data": rows}),
    "array.json": lambda rows: json.dumps(rows, indent=2),
    "strings.json": lambda rows: json.dumps([row["body"] for row in rows]),
    "lines.json.gz": lambda rows: "\n".join(map(json.dumps, rows)),
    "a.csv": lambda rows: as_table(rows, ","),
    "é;.csv": lambda rows: "\n;\n" + as_table(rows, ";") + ";\n",
    "excel.csv": lambda rows: "sep=|\n" + as_table(rows, "|"),
    "one.csv": lambda rows: as_table([{"Text": row["body"]} for row in rows], ","),
    "a.tsv.gz": lambda rows: as_table(rows, "\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_reads_the_same_however_it_was_saved(name, tmp_path, monkeypatch):
    for seed, encoding in enumerate(["utf-8", "utf-8-sig", "utf-16", "utf-32"]):
        monkeypatch.setattr(files, "READ_CHARACTERS", 1 + 7 * seed)
        rows = [{"id": n, "body": body} for n, body in enumerate(documents(seed))]
        for newline in ("\n", "\r\n"):
            data = WRITERS[name](rows).replace("\n", newline).encode(encoding)
            (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
            assert texts(tmp_path / name) == documents(seed)


def test_json_is_read_the_same_wherever_the_buffer_ends(tmp_path, monkeypatch):
    rows = [{"text": body, "n": -1.5e-30, "ok": [True, None]} for body in documents()]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    for size in range(1, 200):
        monkeypatch.setattr(files, "READ_CHARACTERS", size)
        records = list(files.read_records(tmp_path / "a.json"))
        assert [record for _, record in records] == rows
        assert [int(place.split()[-1]) for place, _ in records] == list(range(2, 82, 8))


def test_parquet_is_read_without_its_nulls(tmp_path):
    table = pyarrow.table({"url": ["u"] * 11, "content": [None, *documents()]})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    assert texts(tmp_path / "a.parquet") == documents()
    assert texts(tmp_path / "a.parquet", "url") == ["u"] * 11


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"content": "b", "text": "a"}, "a"),
        ({"id": 1, "story": "a"}, "a"),
        ({"id": "x", "conversations": [{"from": "a"}]}, "[{'from': 'a'}]"),
        ({"messages": '[{"role": "a"}]'}, "[{'role': 'a'}]"),
        ({"text": "[1] is no chat"}, "[1] is no chat"),
    ],
)
def test_the_column_is_found(record, expected, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert texts(tmp_path / "a.jsonl") == [expected]


FINE = b'{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", FINE + b'{"text": "cut', "line 2: not valid JSON"),
        ("a.jsonl", FINE + b'{"content": "x"}', 'line 2: there is no "text" field, only content'),
        ("a.jsonl", FINE + b'{"text": null}', 'line 2: "text" is null'),
        ("a.jsonl", FINE + b'["x"]', "line 2: expected an object"),
        ("a.jsonl", FINE + b'{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
        ("a.jsonl", b'{"q": "a", "r": "b"}', "line 1: can't tell which column .* `text_field`"),
        ("a.json", b"[" + FINE + b",\n{'text': 1}]", "line 3: not valid JSON"),
        ("a.json", b"[" + FINE + b"," + FINE, "line 3: not valid JSON"),
        ("a.json.gz", gzip.compress(FINE * 9, mtime=0)[:-9], "Can't read"),
        ("a.json.gz", FINE, "Not a gzipped file"),
        (
            "a.csv",
            b'id,text\n1,"a\nb"\n2,c, d\n',
            "line 4: 3 cells, where the header on line 1 has 2",
        ),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is unbalanced"),
        ("a.csv", b"My export\nid,text\n1,a\n", "first row must be its header"),
        ("a.csv", b"```csv\nid,text\n1,a\n```\n", "first row must be its header"),
        ("a.parquet", FINE, "is not a readable Parquet file"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(GsqflowError, match=message) as raised:
        texts(tmp_path / name)
    assert str(tmp_path / name) in str(raised.value)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_long_document_comes_in_bounded_passages(name, tmp_path):
    text = "".join(documents()) + "no line ends " * 50
    (tmp_path / name).write_text(text if name == "a.txt" else json.dumps({"text": text}))
    passages = list(file_passages(tmp_path / name, None, None, 50))
    assert "".join(each.text for each in passages) == text
    assert max(len(each.text) for each in passages) <= 100
    assert [each.opens for each in passages] == [True] + [False] * (len(passages) - 1)
    assert len({each.document for each in passages}) == 1
