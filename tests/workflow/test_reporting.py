"""The report, the model card and Weights & Biases, at the end of real runs."""

import base64
import json
import os
import shutil
import signal
from collections import Counter
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard
from support import llama_cpp
from support.direct import Direct
from support.families import stock_load
from support.gguf_files import around, tensors_of
from support.moments import paused, publishing
from support.project import NO_QUANT
from support.server import greedy
from support.tasks import write_tasks
from support.tiny import make_model, make_tokenizer, read_weights

import gsqflow
from gsqflow.report import facts
from gsqflow.report.card import card_of
from gsqflow.store.output import look_at

HOSTILE = '</td><script>alert("é")</script> & <img src=x>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.texts = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def logged(folder):
    """Return the rows of history in an offline run's file."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    data, place, piece, rows = path.read_bytes(), 7, b"", []
    while place + 7 <= len(
        data
    ):  # LevelDB's log: blocks of 32 KiB, with records split between them
        place += (room := -place % 32768) * (room < 7)
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        piece, place = piece + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            items, piece = Record.FromString(piece).history.item, b""
            rows.append(
                {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            )
    return rows


def perplexity_of(metrics):
    return f"{metrics['perplexity']:.2f} ± {metrics['perplexity_stderr']:.2f}"


def test_a_stopped_and_a_finished_run_are_reported_and_logged_as_one(tmp_path):
    original = stock_load(make_model(tmp_path / "model", layers=2))
    (tmp_path / "model/README.md").write_text("---\nlicense: apache-2.0\n---\nA model.")
    tasks = write_tasks(tmp_path, original, make_tokenizer()) | {
        "every": 1,
        "prompts": HOSTILE,
        "samples": True,
    }
    project = Direct.around(
        tmp_path, eval=tasks, distill={"steps": 3}, wandb={"project": "p", "mode": "offline"}
    )
    with paused(project, publishing("layers/001/gptq")) as (run, _):
        os.killpg(run.pid, signal.SIGINT)
    run.communicate(timeout=300)
    page = Page(project.output / "report.html")
    assert (
        any("This run is unfinished" in text for text in page.texts)
        and "Bits per weight by layer" in page.texts
    )

    project.run()
    page, run = Page(project.output / "report.html"), gsqflow.open_run(project.output)
    assert not any("This run is unfinished" in text for text in page.texts)
    assert HOSTILE in page.texts and "script" not in page.tags
    assert len(page.addresses) == 5 and {"Layer 0", "Layer 1", "2-bit codes"} <= {*page.texts}
    for address in page.addresses:
        ElementTree.fromstring(base64.b64decode(address.removeprefix("data:image/svg+xml;base64,")))
    assert perplexity_of(run.metrics) in page.texts and len(run.tasks()) == 3
    card = ModelCard.load(project.output / "model/README.md")
    for row in run.tasks().itertuples():
        label = f"{row.task}: {row.metric}, {row.questions} questions"
        assert page.texts[page.texts.index(label) + 2].startswith(f"{row.quantized:.3f}")
        assert label in project.printed and label in card.text.replace("\\", "")
    assert card.data.license == "apache-2.0" and str(tmp_path) not in card.content

    folders = sorted((project.output / "wandb").glob("offline-run-*"))
    assert len(folders) == 2 and len({folder.name.rpartition("-")[2] for folder in folders}) == 1
    rows = [row for folder in folders for row in logged(folder)]

    def series(name):
        return [row[name] for row in rows if name in row]

    assert series("layer/gumbel/trained_loss") == list(run.layers()["trained_loss"])
    assert series("layers/001/gumbel/loss") == list(run.losses(1)["loss"])
    assert series("evaluate/kl") == [run.metrics["kl"]]


def test_a_card_follows_its_export_unless_it_was_edited(finished):
    project, path = Direct(finished.folder), finished.output / "model/README.md"
    assert "state no licence" in path.read_text() and "3 of 3" in path.read_text()
    assert not (finished.output / "wandb").exists()
    project.configure(max_layers=2)
    project.finish()
    assert not path.exists() and not (finished.output / "leftovers").exists()
    project.gsqflow("report")
    assert "2 of 3" in path.read_text()
    path.write_text(edited := path.read_text().replace("quantized", "mine"))
    project.gsqflow("report")
    assert path.read_text() == edited


def test_a_changed_config_leaves_the_report_that_of_the_results(finished):
    assert "has changed since" in finished.gsqflow("report", "--config", "seed=1")
    texts = Page(finished.output / "report.html").texts
    assert perplexity_of(finished.read("metrics.json")) in texts


def test_samples_go_through_the_chat_template(tmp_path):
    original, tokenizer = stock_load(make_model(tmp_path / "model", layers=1)), make_tokenizer()
    tokenizer.chat_template = "[{{ messages[0].content }}]{{ '>' if add_generation_prompt }}"
    tokenizer.save_pretrained(tmp_path / "model")
    asked = {"samples": True, "prompts": "Why?"}
    project = Direct.around(tmp_path, eval=asked, init="rtn", gumbel={"steps": 0})
    project.finish()
    (sample,) = project.read("evaluate/samples.json")["samples"]
    assert sample["prompt"] == "Why?"
    assert sample["original"] == greedy(original, tokenizer, tokenizer("[Why?]>").input_ids, 64)


def test_the_bytes_by_type_are_those_of_the_tensors(baseline):
    sizes, expected = facts.bytes_by_type(look_at(baseline.output))["model/"], Counter()
    for name, tensor in read_weights(baseline.output / "model").items():
        expected[name.rpartition(".")[2]] += tensor.nbytes
    assert (sizes["2-bit codes"], sizes["BF16"]) == (expected["weight_packed"], expected["weight"])
    assert sum(sizes.values()) == baseline.read("metrics.json")["model_bytes"]


def test_a_refined_file_is_counted_whole(tmp_path):
    llama_cpp.make_wide_model(tmp_path / "model", layers=2)
    start = {"quant": NO_QUANT["quant"] | {"format": "q4_0"}, "init": "rtn", "gumbel": {"steps": 0}}
    start |= {"embedding": "bf16", "head": "bf16"}
    project = around(tmp_path, formats={1: {"mlp.down_proj": "q8_0"}}, **start)
    project.finish("export")
    shutil.copy(project.output / "model.gguf", tmp_path / "secret.gguf")
    refining = {"init": {"gguf": "secret.gguf"}, "max_layers": 1, "gumbel": {"steps": 0}}
    project = around(tmp_path, **NO_QUANT | refining)
    project.finish()

    work, before = look_at(project.output), tensors_of(tmp_path / "secret.gguf")
    after = tensors_of(project.output / "model.gguf")
    rows = {label: own for label, _, own in facts.quality_rows(work)}
    changed = {n.split(".")[1] for n in before if (before[n].data != after[n].data).any()}
    assert rows["Layers refined"] == f"{len(changed)} of 2" and rows["GGUF types"] == "Q4_0, Q8_0"
    quantized = [each for each in after.values() if each.tensor_type.name.startswith("Q")]
    bits = 8 * sum(t.n_bytes for t in quantized) / sum(t.n_elements for t in quantized)
    assert float(rows["Bits per quantized weight"]) == pytest.approx(bits, abs=1e-3)
    by_type = facts.bytes_by_type(work)["model.gguf"]
    assert by_type["Q8_0"] == after["blk.1.ffn_down.weight"].n_bytes
    assert "secret" not in card_of(work, "gguf")
