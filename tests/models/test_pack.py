"""What a packed layer reports of its formats."""

import csv

import pytest
import torch
from support.direct import Direct
from support.families import make_family
from support.tiny import make_model

from gsqflow.commands import inspect, status
from gsqflow.models.block_model import BlockModel
from gsqflow.planning.graph.selection import Selection
from gsqflow.report.charts import charts
from gsqflow.store.output import look_at
from gsqflow.store.overview import overview

UNTRAINED = {"init": "rtn", "gumbel": {"steps": 0}, "export": "dense"}


def layer_rows(project):
    project.finish()
    with (project.output / "layers.csv").open() as file:
        return list(csv.DictReader(file))


def test_only_a_layer_with_a_gguf_type_names_its_types(tmp_path):
    make_model(tmp_path / "model")
    formats = {1: {"mlp.up_proj": "q4_0"}}
    rows = layer_rows(Direct.around(tmp_path, quant={"bits": 3}, formats=formats, **UNTRAINED))
    assert (rows[0]["bits"], rows[0]["types"]) == ("3", "")
    assert rows[1]["bits"] == "" and sorted(rows[1]["types"].split()) == ["3-bit", "q4_0"]


def test_experts_report_their_own_bits(tmp_path):
    make_family(tmp_path / "model", "qwen3_moe", torch.float32)
    include = ["self_attn", {"pattern": "experts", "bits": 2}]
    project = Direct.around(tmp_path, quant={"bits": 3}, include=include, max_layers=1, **UNTRAINED)
    (row,) = layer_rows(project)
    assert (row["bits"], row["expert_bits"]) == ("3", "2")


def test_without_steps_no_loss_is_taken_and_all_can_still_be_shown(tmp_path, monkeypatch, capsys):
    make_family(tmp_path / "model", "qwen3_moe", torch.float32)
    project = Direct.around(tmp_path, max_layers=1, **UNTRAINED)
    project.finish("layers/000/gptq")
    with monkeypatch.context() as patched:
        patched.setattr(BlockModel, "__init__", lambda *_: pytest.fail("It opened the model."))
        project.finish("layers/000/gumbel")
    assert project.computed == {"layers/000/gumbel"}
    (row,) = layer_rows(project)
    assert (row["kept"], row["gptq_loss"], row["expert_loss"]) == ("gptq", "", "")

    work = look_at(project.output)
    status.show(overview(work))
    assert "GPTQ kept" in capsys.readouterr().out
    inspect.show(inspect.gather(work, Selection(layer=0)))
    assert "gptq_loss none" in " ".join(capsys.readouterr().out.split())
    assert [title for title, _ in charts(work)] == ["Bits per weight by layer"]
