"""Text files as people really save them."""

import csv
import gzip
import io
import json
import random
import re

import pyarrow
import pytest
from pyarrow import parquet

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.text import json_files
from gsqflow.text.documents import file_passages
from gsqflow.text.files import read_records


def texts(path, field=None, size=10**6):
    return [each.text for each in file_passages(path, field, lambda turns, _: str(turns), size)]


def documents(seed=0):
    source = random.Random(seed)
    return ["x" + "".join(source.choices('a é\n\u2028"😀,;\t[]{}\\', k=30)) for _ in range(10)]


def as_table(rows, delimiter, quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(rows[0]), delimiter=delimiter, lineterminator="\n", quoting=quoting
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "blank lines.JSONL": lambda rows: "\n\n  \n".join(["", *map(json.dumps, rows), ""]),
    "joined.jsonl": lambda rows: "\n\ufeff".join(map(json.dumps, rows)),
    "wrapped.json": lambda rows: json.dumps({"version": "1", "data": rows}),
    "array.json": lambda rows: json.dumps(rows, indent=2),
    "objects.json": lambda rows: "".join(json.dumps(row, indent=2) for row in rows),
    "strings.json": lambda rows: json.dumps([row["body"] for row in rows]),
    "lines.json.gz": lambda rows: "\n".join(map(json.dumps, rows)),
    "a.csv": lambda rows: as_table(rows, ","),
    "é;.csv": lambda rows: "\n;\n" + as_table(rows, ";") + ";\n",
    "excel.csv": lambda rows: "sep=|\n" + as_table(rows, "|"),
    "one.csv": lambda rows: as_table([{"Text": row["body"]} for row in rows], ","),
    # With two columns, a text that has a tab on its second line would look like two rows.
    "a.tsv.gz": lambda rows: as_table([{"n": 0} | row for row in rows], "\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_reads_the_same_however_it_was_saved(name, tmp_path):
    for seed, encoding in enumerate(["utf-8", "utf-8-sig", "utf-16", "utf-32"]):
        rows = [{"id": n, "body": body} for n, body in enumerate(documents(seed))]
        for newline in ("\n", "\r\n"):
            data = WRITERS[name](rows).replace("\n", newline).encode(encoding)
            (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
            assert texts(tmp_path / name) == documents(seed)


def test_a_null_is_an_empty_text_and_says_nothing_of_the_column(tmp_path):
    for column, value, expected in (
        ("text", "a", "a"),
        ("body", [{"role": "a"}], "[{'role': 'a'}]"),
    ):
        rows = [{column: None}, {column: value}, {column: None}]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        assert texts(tmp_path / "a.jsonl") == [expected]


def test_a_conversation_is_found_in_a_cell_of_any_column(tmp_path):
    turns = [{"role": "user", "content": "a, b"}]
    rows = [{"id": 0, "log": ""}, {"id": 1, "log": json.dumps(turns, indent=1)}]
    (tmp_path / "a.csv").write_text(as_table(rows, ","))
    assert texts(tmp_path / "a.csv", "log") == [str(turns)]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_table_of_one_column_keeps_its_cells_as_they_stand(name, tmp_path):
    rows = ["Prices fell, then rose", "NA", "null", "007", 'a "b" c', 'a screen of 15"', " a; b"]
    (tmp_path / name).write_text("\n".join(["text", *rows]))
    assert texts(tmp_path / name) == rows


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_the_header_shows_the_delimiter(name, delimiter, tmp_path):
    rows = [{"the user's name, in full": "a", "text": "b, c; d", "the user's town": "e"}]
    (tmp_path / name).write_text(as_table(rows, delimiter, csv.QUOTE_ALL))
    assert texts(tmp_path / name) == ["b, c; d"]
    rows = [{"user's name": "a", "text": "b, c; d", "user's town": "e"}]
    (tmp_path / name).write_text(as_table(rows, delimiter))
    assert [row for _, row in read_records(tmp_path / name)] == rows


@pytest.mark.parametrize("delimiter", ",;\t")
def test_random_tables_come_back_as_a_library_wrote_them(delimiter, tmp_path):
    source, path = random.Random(0), tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
    refused = 0
    for _ in range(300):
        names = ["text", "b", "c"][: source.randint(1, 3)]
        rows = [
            {
                name: "x" + "".join(source.choices('ab "",;\t\n\\é', k=source.randrange(8)))
                for name in names
            }
            for _ in range(4)
        ]
        path.write_text(
            as_table(rows, delimiter if len(names) > 1 else "\t" if delimiter == "\t" else ",")
        )
        try:
            assert [record for _, record in read_records(path)] == rows
        except GsqflowError as error:  # only a TSV can be read in two ways
            assert delimiter == "\t" and "several rows with stray quotes" in str(error)
            refused += 1
    assert refused < 90


def test_a_repeated_column_name_hides_no_column(tmp_path):
    (tmp_path / "a.csv").write_text("text,text\nfirst,second\n")
    assert [row for _, row in read_records(tmp_path / "a.csv")] == [
        {"text": "first", "text.1": "second"}
    ]


def test_random_tables_without_quoting_keep_every_row_or_are_refused(tmp_path):
    source, path = random.Random(0), tmp_path / "a.tsv"
    pieces = ["word", '"word', 'word"', '"a," b', "a, b", "NA"]
    read = 0
    for _ in range(500):
        names = ["text", "b", "c"][: source.randint(1, 3)]
        rows = [[source.choice(pieces) for _ in names] for _ in range(6)]
        path.write_text("\n".join("\t".join(row) for row in [names, *rows]))
        try:
            assert [list(record.values()) for _, record in read_records(path)] == rows
            read += 1
        except GsqflowError as error:
            assert re.search(r"a\.tsv, line \d: .*quote.* \.jsonl", str(error))
    assert read


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "wrapped.json", "a.csv"])
def test_the_limit_is_on_a_record_and_not_on_the_file(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 200)
    monkeypatch.setattr(json_files, "BUFFER", 50)
    rows = [{"id": n, "body": body} for n, body in enumerate(documents())]
    (tmp_path / name).write_text(WRITERS[name](rows))
    assert texts(tmp_path / name) == documents()
    (tmp_path / name).write_text(WRITERS[name]([*rows, {"id": 0, "body": "word\n" * 60}]))
    with pytest.raises(GsqflowError, match="a record may have 200 characters at most"):
        texts(tmp_path / name)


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
        ("a.jsonl", FINE + b'{"text": 7}', 'line 2: "text" is 7'),
        pytest.param("a.jsonl", FINE + b"[" * 100_000, "line 2: .* nested more", id="deep lines"),
        pytest.param("a.json", b"[" * 100_000, "record 1: .* nested more", id="deep array"),
        ("a.json", b'["a",\n"caf\xe9"]', "line 2: this is not UTF-8"),
        ("a.jsonl", FINE + b'["x"]', "line 2: expected an object"),
        ("a.jsonl", FINE + b'{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
        ("a.jsonl", b'{"q": "a", "r": "b"}', "line 1: can't tell which column .* `text_field`"),
        ("a.json", b"[" + FINE + b",\n{'text': 1}]", "record 2: not valid JSON"),
        ("a.json", b"[" + FINE + b"," + FINE, "record 3: not valid JSON"),
        ("a.json.gz", gzip.compress(FINE * 9, mtime=0)[:-9], "Can't read"),
        ("a.json.gz", FINE, "Not a gzipped file"),
        (
            "a.csv",
            b'id,text\n1,"a\nb"\n2,c, d\n',
            "line 4: 3 cells, where the header on line 1 has 2",
        ),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is unbalanced"),
        ("a.csv", b'text\na\n"Stop," she said.', "line 3: a quote is unbalanced.* double the"),
        ("a.tsv", b'id\ttext\n1\t"Go\n2\ta\n3\t15"', "line 2: this could be one quoted cell"),
        ("a.tsv", b'text\n"Go\na\n15"', "line 2: this could be one quoted cell"),
        ("a.json", FINE + b'{"text": "a", "n": NaN}', "record 2: .* name the file .jsonl"),
        ("a.json", b'{"data": ["a"], "text": "b"}', 'could be in "data" or in "text"'),
        ("a.csv", b"id;size, cm;text\n1;2;a", "line 2: .* If ',' isn't the delimiter, take it out"),
        ("a.tsv", b'text\n"Go\na\tb\n15"', "line 2: this could be one quoted cell"),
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
    (tmp_path / "b.txt").write_text(text)
    assert passages == list(file_passages(tmp_path / "b.txt", None, None, 50))
