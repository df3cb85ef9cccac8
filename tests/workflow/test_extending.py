"""The recipes of docs/architecture.md, followed in a copy of the checkout."""

import json
import shutil

import gguf
import pytest
import torch
from support import llama_cpp
from support.direct import Direct
from support.project import CHECKOUT, contents
from support.toys import stage
from transformers import AutoModelForCausalLM

from gsqflow.formats.block import QuantizedBlock
from gsqflow.planning.cost.workload import PROCESS_BYTES
from gsqflow.tensor_files import load_tensors

ROW = '"tq2_0": GgufType(35, 37, 256, 66, TERNARY, "tq2_0.TQ2_0"),'


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def append_to(path, text):
    path.write_text(path.read_text() + text)


def add_format(checkout):
    formats = checkout / "src/gsqflow/formats"
    shutil.copy(CHECKOUT / "tests/support/toys/tq2_0.py", formats)
    replace_in(formats / "table.py", "TYPES = {", f"TYPES = {{{ROW}")


def add_stage(checkout):
    graph = checkout / "src/gsqflow/planning/graph"
    append_to(graph / "finish.py", stage.DECLARATION)
    replace_in(graph / "build.py", *stage.JOBS)
    append_to(graph / "build.py", stage.JOBS_IMPORT)
    append_to(checkout / "rules/finish.smk", stage.RULE)
    (checkout / "stages/tally.py").write_text(stage.SCRIPT)


def files_touched_by(change, checkout):
    before = contents(checkout)
    change(checkout)
    return sum(data != before.get(name) for name, data in contents(checkout).items())


@pytest.fixture
def checkout(tmp_path):
    folder, ignore = tmp_path / "checkout", shutil.ignore_patterns("__pycache__")
    for name in ("src", "stages", "rules", "profiles"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=ignore)
    shutil.copy(CHECKOUT / "Snakefile", folder)
    return folder


def test_a_new_format_takes_two_files_and_a_new_stage_four(checkout, tmp_path):
    assert files_touched_by(add_format, checkout) == 2
    assert files_touched_by(add_stage, checkout) == 4
    append_to(checkout / "src/gsqflow/planning/cost/final_costs.py", stage.COST)

    llama_cpp.make_wide_model(tmp_path / "model", layers=1)
    quant, extended = {"format": "tq2_0", "bits": "ternary"}, {"PYTHONPATH": str(checkout / "src")}
    project = Direct.around(tmp_path, quant=quant, export=["gguf", "dense"], init="random")
    project.run(**extended)

    # The format was trained, and gguf-py and llama.cpp read the weights that were packed.
    assert project.read("layers/000/gumbel/result.json")["figures"]["kept"] == "trained"
    packed = QuantizedBlock.from_packed(
        load_tensors(project.output / "layers/000/pack/packed.safetensors")
    )
    path = project.output / "model.gguf"
    stored = next(each for each in gguf.GGUFReader(path).tensors if "ffn_up" in each.name)
    assert stored.tensor_type == gguf.GGMLQuantizationType.TQ2_0
    weights = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    assert torch.equal(weights, packed.linears["mlp.up_proj"].dequantize())
    windows, theirs = llama_cpp.log_chances(path, tmp_path / "evaluation.txt")
    dense = AutoModelForCausalLM.from_pretrained(
        project.output / "model-dense", dtype=torch.float32
    )
    ours = dense(windows).logits[:, 32:-1].log_softmax(-1)
    assert (ours.exp() * (ours - theirs)).sum(-1).mean() < 1e-3

    # The stage ran and was published, and the commands know of it.
    count = sum(int((weight.codes == 1).sum()) for weight in packed.linears.values())
    assert count and (project.output / "tally.txt").read_text() == f"{count} ones"
    assert "tally" in (project.output / "report.html").read_text()
    plan = json.loads(
        project.gsqflow("plan", "--json", "--config", "hardware={host_memory: 1TB}", **extended)
    )
    assert plan["memory_bytes"] == (123 << 30) + PROCESS_BYTES
    assert "Would recompute tally" in project.gsqflow("rerun", "--stage", "tally", "-n", **extended)
