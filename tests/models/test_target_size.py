"""`target_size`: the real file's bytes, the measurement behind the choice, and its reuse."""

import random
from itertools import product

import pytest
import torch
import yaml
from support.families import make_family
from support.gguf_files import (
    around,
    assert_it_holds_and_runs_our_weights,
    types_of,
)
from support.llama_cpp import make_wide_model
from support.oracles import stock_scores
from support.project import LEFT_OUT, NO_QUANT
from support.tiny import make_model, rewrite

from gsqflow.config.recipe import Gptq
from gsqflow.config.schema import Config
from gsqflow.config.variants import load_sweep
from gsqflow.errors import GsqflowError
from gsqflow.formats.lookup import gguf_format
from gsqflow.methods.allocation.choice import Item, Option, choose_options
from gsqflow.methods.allocation.rounding import format_costs
from gsqflow.methods.allocation.sensitivity import Sensitivity
from gsqflow.methods.gptq.solver import Solver
from gsqflow.models.block import Block
from gsqflow.store.output import survey_all


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def test_a_gguf_file_fills_its_size_and_its_allocation_can_be_edited(tmp_path):
    make_wide_model(tmp_path / "model")
    project = around(tmp_path, **NO_QUANT, target_size="450kB", formats={0: {"mlp.up_proj": "f16"}})
    run, path = project.finish(), project.output / "model.gguf"
    assert 0.99 * 450_000 < path.stat().st_size <= 450_000
    assert project.read("allocate/result.json")["figures"]["model_bytes"] == path.stat().st_size
    assert_it_holds_and_runs_our_weights(project, run)
    chosen, allocation = (
        types_of(path),
        yaml.safe_load((project.output / "allocation.yaml").read_text()),
    )
    assert chosen["blk.0.ffn_up"] == "f16" and len(set(chosen.values())) > 3
    assert (chosen["token_embd"], chosen["output"]) == (allocation["embedding"], allocation["head"])

    allocation["types"][0]["mlp.up_proj"], allocation["types"][1]["mlp.up_proj"] = "f16", "q5_1"
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(allocation))
    project.configure(**NO_QUANT, allocation="edited.yaml", gumbel={"steps": 0})
    project.finish()
    assert "measure" not in project.computed
    assert types_of(path) == chosen | {"blk.1.ffn_up": "q5_1"}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_hf_export_stays_within_its_size_and_loads(family, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    sizes |= {"moe_intermediate_size": 128} if family == "qwen3_moe" else {}
    make_family(tmp_path / "model", family, **sizes)
    target = int(0.3 * weight_bytes(tmp_path / "model"))
    project = around(tmp_path, quant={"bits": LEFT_OUT}, target_size=target, export="hf")
    run = project.finish()
    assert 0.93 * target < weight_bytes(project.output / "model") <= target
    windows = run.tokens("evaluation").long()
    expected = stock_scores(project.output / "model", tmp_path / "model", windows)
    # Stock transformers rounds unpacked experts to bfloat16, which changes some tokens' routing.
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=0.05 if "moe" in family else 0.01)
    allocation = yaml.safe_load((project.output / "allocation.yaml").read_text())
    # Only the mixture has a head of its own.
    assert ("head" in allocation) == ("mlp.experts" in allocation["bits"][1]) == ("moe" in family)


@pytest.mark.parametrize(
    ("family", "modules"),
    [("llama", ["0.self_attn.q_proj", "0.mlp.down_proj"]), ("qwen3_moe", ["0.mlp.experts"])],
)
def test_the_measured_cost_is_near_the_kl_of_that_tensor_alone(family, modules, tmp_path):
    make_family(tmp_path / "model", family, num_hidden_layers=2)
    text = {"data": {"sequences": 64}, "probe": {"sequences": 64}, "gumbel": {"steps": 0}}
    project = around(tmp_path, quant={"bits": LEFT_OUT}, target_size="1GB", export="hf", **text)
    project.finish("measure")
    costs = project.read("measure/costs.json")["layers"]
    for module, bits in product(modules, (2, 4)):
        project.configure(quant={"bits": bits}, export="dense", include=f"layers.{module}", **text)
        windows = project.finish("export").tokens().long()
        real = stock_scores(project.output / "model-dense", tmp_path / "model", windows)["kl"]
        layer, name = module.split(".", 1)
        parts = (by_bits for part, by_bits in costs[layer].items() if part.startswith(name))
        assert sum(by_bits[str(bits)] for by_bits in parts) == pytest.approx(real, rel=0.4)


def test_a_layer_that_hardly_matters_gets_fewer_bits(tmp_path):
    make_model(tmp_path / "model", layers=2)
    rewrite(
        tmp_path / "model",
        lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(1e-3),
    )
    target = weight_bytes(tmp_path / "model") // 2
    project = around(tmp_path, quant={"bits": LEFT_OUT}, target_size=target, export="hf")
    project.finish("allocate")
    bits = yaml.safe_load((project.output / "allocate/allocation.yaml").read_text())["bits"]
    assert bits[0]["mlp.gate_up_proj"] < bits[1]["mlp.gate_up_proj"]


def test_measuring_runs_each_block_as_often_at_any_depth(tmp_path, monkeypatch):
    calls, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k))
    counts = []
    for layers in (2, 6):
        make_model(tmp_path / str(layers) / "model", layers=layers)
        project = around(
            tmp_path / str(layers), quant={"bits": LEFT_OUT}, target_size="1GB", export="hf"
        )
        project.finish("fisher")
        calls.clear()
        project.finish("measure")
        counts.append(len(calls))
    assert counts == [2 * 2, 2 * 6]  # once on the way forward, and once for the way back


def test_a_list_of_sizes_shares_one_measurement(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_wide_model(tmp_path / "model")
    project = around(tmp_path, **NO_QUANT, target_size=["0.4MB", 1_500_000])
    works = survey_all(load_sweep([project.config]))
    assert list(works) == ["400kB", "1.5MB"]
    small, large = (work.plan.jobs for work in works.values())
    assert small["measure"].key == large["measure"].key
    assert small["allocate"].key != large["allocate"].key


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_size": "100kB"}, "the export takes at least"),
        ({"target_size": "much"}, "target_size"),
        ({"target_size": []}, "needs a size"),
        ({"target_bits": 3}, "can't go with target_bits"),
        ({"export": ["hf", "gguf"]}, "one export"),
        ({"quant": {"bits": LEFT_OUT, "format": "q4_k"}}, "since it chooses the types"),
        ({"layers": {0: {"quant": {"bits": 2}}}}, "leave out quant.bits"),
        ({"head": 4}, "GGUF types, not bits"),
    ],
)
def test_what_cannot_work_is_refused_at_planning(changes, message, tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    with pytest.raises(GsqflowError, match=message):
        around(tmp_path, **NO_QUANT | {"target_size": "1MB"} | changes).survey()


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_best_of_all_that_fit(seed):
    source = random.Random(seed)
    items = [
        Item([(n, "w")], [Option(c, source.randint(1, 99), source.random()) for c in range(4)])
        for n in range(5)
    ]
    every = list(product(*(item.options for item in items)))
    budget = sum(option.size for option in source.choice(every))
    fitting = [picked for picked in every if sum(option.size for option in picked) <= budget]
    taken = tuple(choose_options(items, budget))
    assert taken == min(fitting, key=lambda picked: sum(option.kl for option in picked))


def test_one_huge_weight_in_any_row_leaves_the_types_costs_in_proportion():
    """A trained model has a few such weights, which make its attention sinks."""
    sensitivity, weight = Sensitivity((48, 256), 999, torch.device("cpu")), torch.randn(48, 256)
    sensitivity.add(torch.randn(999, 256), torch.ones(999, 48))
    formats = {name: gguf_format(name) for name in ("q3_k", "iq3_s")}

    def costs_of(matrix):
        sample = sensitivity.sample(matrix.__getitem__, None, 0)
        return format_costs([sample], formats, Solver(Gptq()))[0]

    usual = costs_of(weight)
    for row in range(4):
        spiked = weight.clone()
        spiked[row, 0] = 1000
        costs = costs_of(spiked)
        # At worst the rest of that row is lost, which costs about as much as all others do.
        assert usual["q3_k"] < costs["q3_k"] < 3 * usual["q3_k"]
        assert costs["iq3_s"] > usual["iq3_s"]


@pytest.mark.parametrize("size", ["80MB", "3.5GB", "400kB", "4GiB", "72622432B"])
def test_a_folder_names_its_size_as_it_was_written(size):
    assert Config(model="m", target_size=size).output_folder.name == f"m-{size}"
