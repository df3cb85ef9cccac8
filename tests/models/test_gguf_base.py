"""Files that start from another program's. test_gguf_families.py tries the real converter."""

import random
import shutil

import gguf
import numpy as np
import pytest
import torch
from support import llama_cpp
from support.families import edit_config, stock_load
from support.gguf_files import NAMES, around, assert_it_holds_and_runs_our_weights, tensors_of
from support.llama_cpp import make_wide_model
from support.tiny import make_model, rewrite

from gsqflow.errors import GsqflowError
from gsqflow.gguf.assembly import GgufFile, split_parts
from gsqflow.gguf.converting import run_converter
from gsqflow.gguf.header import read_header

Q4 = {"format": "q4_0", "bits": 4}
BASE = {"gguf": {"base": "base.gguf"}, "quant": Q4}
NARROW = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with a model, and with a base file of it that llama.cpp runs."""
    folder = tmp_path_factory.mktemp("base")
    make_wide_model(folder / "model", **NARROW)
    project = around(folder, quant={"format": "bf16", "bits": 3})
    project.finish(until="export")
    shutil.copyfile(project.output / "export/model.gguf", folder / "base.gguf")
    shutil.rmtree(project.output)
    return folder


@pytest.fixture
def folder(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


def named_as_in_a_file(model):
    return {
        NAMES.get_name(name, (".weight",)): each.detach().numpy()
        for name, each in model.named_parameters()
    }


def write_base(path, tensors):
    writer = gguf.GGUFWriter(path, "imagined")
    llama_cpp.describe(writer, path.parent / "model")
    writer.add_array("imagined.list", ["a", "é"])
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType["BF16" if values.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def reshaped(tensors, seed):
    """All that converters are known to do, at random, under names that say nothing."""
    chance, own, made = random.Random(seed), dict(tensors), {}
    for layer in range(2):
        q, k, v, out, gate, up, down = (
            own.pop(f"blk.{layer}.{name}.weight")
            for name in [
                "attn_q",
                "attn_k",
                "attn_v",
                "attn_output",
                "ffn_gate",
                "ffn_up",
                "ffn_down",
            ]
        )
        cut, rows = chance.randrange(1, 64), np.concatenate([q, k])
        found = [
            rows[chance.sample(range(len(rows)), len(rows))],
            *(v[:cut], v[cut:]),
            np.roll(out, 32, axis=1),
            np.stack([up, gate]),
            down,
            own.pop(f"blk.{layer}.attn_norm.weight") + 1,
            own.pop(f"blk.{layer}.ffn_norm.weight"),
        ]
        chance.shuffle(found)
        made |= {f"blk.{layer}.{number}": values for number, values in enumerate(found)}
    return made | own | {"output.weight": own["output.weight"][:340]}


@pytest.mark.parametrize("seed", range(2))
def test_our_weights_are_reshaped_as_the_base_has_the_originals(tmp_path, seed, monkeypatch):
    llama_cpp.hide(monkeypatch)
    make_wide_model(tmp_path / "model", **NARROW)

    def with_equal_rows(tensors):
        for name in ("self_attn.v_proj", "mlp.up_proj", "mlp.down_proj"):
            tensors[f"model.layers.0.{name}.weight"][3:6] = 0

    rewrite(tmp_path / "model", with_equal_rows)
    model = stock_load(tmp_path / "model")
    write_base(tmp_path / "base.gguf", reshaped(named_as_in_a_file(model), seed))
    run = (project := around(tmp_path, **BASE, embedding="bf16", head="q8_0")).finish()

    with torch.no_grad():
        for layer, block in enumerate(model.model.layers):
            for name, values in run.block(layer).parameters().items():
                block.get_parameter(name).copy_(values)
    expected, path = reshaped(named_as_in_a_file(model), seed), project.output / "model.gguf"
    written = {n: gguf.dequantize(t.data, t.tensor_type) for n, t in tensors_of(path).items()}
    head = written.pop("output.weight")
    assert np.allclose(head, expected.pop("output.weight"), atol=0.01)
    assert list(written) == list(expected)
    assert all(np.array_equal(written[name], expected[name]) for name in expected)
    assert gguf.GGUFReader(path).fields["imagined.list"].contents() == ["a", "é"]

    model.lm_head.weight.data[:340] = torch.tensor(head)
    windows = run.tokens("evaluation").long()
    perplexity = float(model(windows, labels=windows).loss.detach().exp())
    assert run.metrics["perplexity"] == pytest.approx(perplexity, rel=1e-4)


def transposed(tensors):
    return tensors | {"blk.1.ffn_down.weight": tensors["blk.1.ffn_down.weight"].T}


def with_reversed_norm(tensors):
    return tensors | {"blk.0.ffn_norm.weight": tensors["blk.0.ffn_norm.weight"][::-1]}


def with_single_columns_moved(tensors):
    return tensors | {"blk.0.ffn_up.weight": tensors["blk.0.ffn_up.weight"][:, ::-1]}


@pytest.mark.parametrize(
    ("change", "stated", "refusal", "remedy"),
    [
        (transposed, {}, "those of layer 1's mlp.down_proj", {"exclude": "mlp.down_proj"}),
        (with_reversed_norm, {}, "clearly layer 0's post_", {"gumbel": {"train_norms": False}}),
        (with_single_columns_moved, {}, "in runs of 1,", {"exclude": "up_proj"}),
        (
            lambda tensors: reshaped(tensors, 0),
            {"formats": {1: {"mlp.up_proj": "q8_0"}}},
            "layer 1's mlp.up_proj and mlp.gate_proj in one tensor",
            {},
        ),
    ],
)
def test_what_has_no_place_is_refused_before_the_first_layer(
    folder, change, stated, refusal, remedy, monkeypatch
):
    llama_cpp.hide(monkeypatch)
    write_base(folder / "base.gguf", change(named_as_in_a_file(stock_load(folder / "model"))))
    with pytest.raises(GsqflowError, match=refusal):
        around(folder, **BASE | stated).finish(until="preflight")
    (project := around(folder, **BASE | remedy)).finish(until="preflight")
    assert project.computed == {"preflight"}


def test_a_base_of_another_model_is_refused(folder):
    make_model(folder / "model", **llama_cpp.WIDE | NARROW | {"initializer_range": 0.05}, layers=2)
    with pytest.raises(GsqflowError, match="none of the matrices of the model's first layer"):
        around(folder, **BASE).finish()


@pytest.mark.parametrize(
    ("stated", "refusal"),
    [
        ({"gguf": {"base": "base.gguf"}}, "gguf.base needs gguf in `export`"),
        (BASE | {"gguf": {"base": "none.gguf"}}, "Can't read none.gguf"),
        (BASE | {"gguf": {"base": "scored.txt"}}, "is not a GGUF file"),
        (BASE | {"gguf": {"converter": "model"}}, "there is no file model"),
        (BASE | {"gguf": {"base": "base.gguf", "converter": "c.py"}}, "not both"),
    ],
)
def test_planning_refuses(folder, stated, refusal):
    with pytest.raises(GsqflowError, match=refusal):
        around(folder, **stated).survey()


def test_a_converters_complaint_is_passed_on(folder):
    (folder / "convert.py").write_text("raise SystemExit('Model Llama is not supported')")
    with pytest.raises(GsqflowError, match="converter failed: Model Llama is not supported"):
        around(folder, **BASE | {"gguf": {"converter": "convert.py"}}).finish()


@pytest.mark.parametrize("loader", ["AutoConfig", "AutoTokenizer"])
def test_the_converter_runs_no_code_of_the_model_unasked(folder, loader, monkeypatch):
    code = f"open({str(folder / 'ran')!r}, 'w')\nraise SystemExit"
    (folder / "model/own.py").write_text(code)
    edit_config(folder / "model", lambda values: values.update(auto_map={"AutoConfig": "own.C"}))
    (script := folder / "convert.py").write_text(
        f"import sys, transformers\n"
        f"transformers.{loader}.from_pretrained(sys.argv[1], trust_remote_code=True)"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "cache"))
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(folder / "cache")
    run_converter(script, [str(folder / "model")], trust_remote_code=False)
    assert not (folder / "ran").exists()
    with pytest.raises(SystemExit):
        run_converter(script, [str(folder / "model")], trust_remote_code=True)
    assert (folder / "ran").exists()


@pytest.mark.long
def test_a_split_base_takes_a_whole_ones_place_without_any_training(folder):
    size = {"target_size": 90_000, "quant": {"bits": 3}, "probe": {"sequences": 2}}
    run = (project := around(folder, **BASE | size)).finish()
    assert_it_holds_and_runs_our_weights(project, run)
    assert run.metrics["llama_cpp"]["kl"] < 0.005 and not run.metrics["llama_cpp"]["problem"]
    whole = (project.output / "model.gguf").read_bytes()
    assert 0.97 * 90_000 < len(whole) <= 90_000

    llama_cpp.call("llama-gguf-split", "--split-max-tensors", 8, folder / "base.gguf", folder / "p")
    (folder / "model/LICENSE").write_text("Another licence")
    project = around(folder, **size, gguf={"base": "p-00001-of-00003.gguf"})
    project.finish()
    assert "match" in project.computed and not any("gumbel" in n for n in project.computed)
    assert (project.output / "model.gguf").read_bytes() == whole

    with pytest.raises(GsqflowError, match="Name the first, which must end in -00001-of-00003"):
        around(folder, **size, gguf={"base": "p-00002-of-00003.gguf"}).survey()
    (folder / "p-00003-of-00003.gguf").unlink()
    with pytest.raises(GsqflowError, match="Can't read p-00003-of-00003"):
        around(folder, **size, gguf={"base": "p-00001-of-00003.gguf"}).survey()


@pytest.mark.long
def test_a_split_file_is_refined(folder):
    llama_cpp.call("llama-quantize", folder / "base.gguf", folder / "stock.gguf", "q4_0")
    llama_cpp.call(
        "llama-gguf-split", "--split-max-tensors", 12, folder / "stock.gguf", folder / "p"
    )
    with pytest.raises(GsqflowError, match="is already quantized"):
        around(folder, **BASE | {"gguf": {"base": "stock.gguf"}}).survey()
    results = []
    for name in ("stock.gguf", "p-00001-of-00002.gguf"):
        project = around(folder, init={"gguf": name}, max_layers=1)
        project.finish(until="export")
        results.append((project.output / "export/model.gguf").read_bytes())
    assert results[0] == results[1]


def test_a_refined_file_keeps_its_header_and_its_alignment(folder):
    llama_cpp.call("llama-quantize", folder / "base.gguf", folder / "stock.gguf", "q4_0")
    stock, start = gguf.GGUFReader(folder / "stock.gguf"), folder / "start.gguf"
    writer = gguf.GGUFWriter(start, "llama")
    for key, field in stock.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_custom_alignment(1024)
    writer.add_uint16("split.count", 0)  # as llama-gguf-split leaves it in a merged file
    for tensor in stock.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(GsqflowError, match=r"Leave out gguf\.base"):
        around(folder, gguf={"base": "base.gguf"}, init={"gguf": "start.gguf"}).survey()
    project = around(folder, init={"gguf": "start.gguf"}, max_layers=1, data={"sequences": 48})
    project.finish(until="export")

    before, after = (bytearray(p.read_bytes()) for p in (start, project.output / "model.gguf"))
    assert before != after
    for name, tensor in tensors_of(start).items():
        if not name.startswith("blk.1.") and len(tensor.shape) == 2:
            span = slice(tensor.data_offset, tensor.data_offset + tensor.n_bytes)
            after[span] = before[span]
    assert before == after


@pytest.mark.parametrize("most", [1, 20_000, 70_000])
def test_llama_cpp_joins_our_parts_into_the_same_tensors(folder, most):
    parts = split_parts(folder / "base.gguf", "p", most)
    for name, data in parts.items():
        (folder / name).write_bytes(b"".join(data()))
        assert len(tensors_of(folder / name)) <= 1 or (folder / name).stat().st_size <= most
    first = folder / next(iter(parts))
    llama_cpp.call("llama-gguf-split", "--merge", first, folder / "theirs.gguf")
    theirs, base = tensors_of(folder / "theirs.gguf"), tensors_of(folder / "base.gguf")
    assert list(theirs) == list(base) == list(read_header(first).tensors)
    assert all(np.array_equal(theirs[name].data, base[name].data) for name in base)
    assert llama_cpp.tokenize(first, "in 2024") == llama_cpp.tokenize(
        folder / "base.gguf", "in 2024"
    )
    GgufFile.open(first).write(folder / "ours.gguf")
    assert (folder / "ours.gguf").read_bytes() == (folder / "base.gguf").read_bytes()
