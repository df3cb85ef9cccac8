"""Runs that export for MLX, against stock mlx-lm. test_mlx_families.py has the other families."""

import json
from importlib import import_module

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from support.direct import Direct
from support.families import edit_config, make_family, stock_load
from support.mlx import load_in_mlx, mlx_logits, mlx_modules
from support.project import BIN, LEFT_OUT, NO_QUANT, OUTPUT, Project
from support.sizes import UNTRAINED, assert_the_range_is_true, exported_bytes
from support.tiny import make_jsonl, make_model

import gsqflow
from gsqflow.config.recipe import Gptq, Quant
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.evaluation import mlx_check
from gsqflow.export import mlx
from gsqflow.export.stock import is_same
from gsqflow.formats.affine import from_mlx, to_mlx
from gsqflow.formats.lookup import code_format
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.methods.gptq.solver import Solver
from gsqflow.models.shape import read_shape
from gsqflow.planning.resolve.engine_memory import mlx_memory
from gsqflow.report.release_files import files_of, offers_of

WIDE = {"hidden_size": 128, "intermediate_size": 192, "layers": 2}
SIZED = NO_QUANT | {"export": "mlx", "gumbel": {"steps": 0}}


@pytest.fixture
def unchecked(monkeypatch):
    """As on a machine without MLX."""
    monkeypatch.setattr(mlx_check, "PACKAGE", "no_such_package")


def rounded(weight, **scheme):
    own = code_format(Quant(**scheme), weight.shape[1], torch.float32)
    return LayerSolver({"w": weight}, {"w": own}, Solver(Gptq())).round_to_nearest("w").weight


@pytest.mark.parametrize("scales", ["affine", "signed"])
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", [1, "ternary", 2, 3, 4, 5, 6, 8])
def test_mlx_dequantizes_our_codes_to_our_weights(bits, group_size, scales):
    mx, _ = mlx_modules()
    weight = rounded(torch.randn(5, 384) + 0.3, bits=bits, group_size=group_size, scales=scales)
    stored = 2 if bits in (1, "ternary") else bits
    parts = to_mlx(weight, stored)
    theirs = mx.dequantize(*(mx.array(p.numpy()) for p in parts.values()), group_size, stored)
    torch.testing.assert_close(torch.from_numpy(np.array(theirs)), weight.dequantize())
    assert is_same(from_mlx(parts, stored).dequantize(), weight.dequantize())


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_fitted_biases_round_better_than_mlxs_own_and_than_none(bits):
    mx, _ = mlx_modules()
    weight = torch.randn(64, 256) + torch.randn(64, 1)
    theirs = mx.dequantize(*mx.quantize(mx.array(weight.numpy()), 64, bits), 64, bits)
    ours, plain = (rounded(weight, bits=bits, scales=s).dequantize() for s in ("affine", "signed"))
    errors = [(each - weight).norm() for each in (ours, torch.tensor(np.array(theirs)), plain)]
    assert errors[0] < min(errors[1:])


@pytest.mark.parametrize("tied", [True, False])
def test_a_size_chooses_bits_and_groups_and_mlx_lm_gives_the_score(tmp_path, unchecked, tied):
    model = make_model(tmp_path / "model", tie_word_embeddings=tied, **WIDE)
    project = Direct.around(tmp_path, **SIZED, target_size="4.2bpw")
    run, folder = project.finish(), project.output / "model-mlx"
    most = project.survey().plan.config.target_bytes
    assert 0.85 * most < exported_bytes(project) == run.metrics["model_bytes"] <= most
    modules = {name: m for name, m in load_in_mlx(folder).named_modules() if hasattr(m, "bits")}
    assert "model.embed_tokens" in modules and ("lm_head" in modules) != tied
    assert all(
        len({getattr(m, key) for m in modules.values()}) > 1 for key in ("bits", "group_size")
    )

    tokens = load_file(project.output / "tokens/evaluation/tokens.safetensors")["tokens"].long()
    with torch.no_grad():
        expected = stock_load(model)(tokens).logits.log_softmax(-1)
    kl = (expected.exp() * (expected - mlx_logits(folder, tokens).log_softmax(-1))).sum(-1).mean()
    assert run.metrics["kl"] == pytest.approx(float(kl), rel=1e-3)
    assert "mlx_lm" not in run.metrics

    # The allocation gives the same export without a size.
    (tmp_path / "copy.yaml").write_bytes((project.output / "allocation.yaml").read_bytes())
    again = Direct.around(tmp_path, **SIZED, allocation="copy.yaml", output="again")
    again.output = tmp_path / "again"
    assert again.finish().metrics["kl"] == run.metrics["kl"]


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gemma4", "deepseek_v3"])
def test_the_plans_range_is_true(tmp_path, family):
    """Most of the slack is that each expert counts as a header entry, though they are stacked."""
    make_family(tmp_path / "model", family)
    assert_the_range_is_true(Direct.around(tmp_path, **SIZED | UNTRAINED), slack=45_000)


@pytest.mark.parametrize("changes", [{"gumbel": {"steps": 12}}, {"distill": {"steps": 8}}])
def test_training_and_distillation_move_the_biases_on_their_own(tmp_path, unchecked, changes):
    make_model(tmp_path / "model", layers=1, dtype=torch.float32)
    ratios, start = [], {"export": "mlx", "init": "random", "gumbel": {"steps": 0}}
    for values in (start, start | changes):
        (project := Direct.around(tmp_path, **values)).finish("export")
        stored = load_file(project.output / "export/model-mlx/model.safetensors")
        biases, scales = (stored[f"model.layers.0.mlp.up_proj.{n}"] for n in ("biases", "scales"))
        ratios.append(biases / scales)
    assert ((ratios[1] - ratios[0]).abs() > 1e-4).float().mean() > 0.8


def test_adding_mlx_to_an_hf_run_retrains_nothing_and_scores_alike(
    tmp_path, unchecked, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "model", layers=1)
    Direct.around(tmp_path).finish()
    project = Direct.around(tmp_path, export=["hf", "mlx"])
    scores = project.finish().metrics["exports"]
    assert scores["mlx"]["kl"] == pytest.approx(scores["hf"]["kl"], rel=1e-4)
    assert not [name for name in project.computed if name.startswith("layers")]
    sizes = project.read("export/result.json")["figures"]
    assert (sizes["bits_per_weight"], sizes["mlx"]["bits_per_weight"]) == (2.5, 3)
    released = {}
    for offer in offers_of({"": project.survey()}):
        released |= files_of(offer)
    weights = {name: file.sha256 for name, file in released.items() if "safetensors" in name}
    assert weights.keys() == {"model-hf/model.safetensors", "model-mlx/model.safetensors"}
    assert len({*weights.values()}) == 2
    with pytest.raises(GsqflowError, match=r"open it with `mlx_lm\.load`"):
        gsqflow.load(project.output / "model-mlx")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "other"}, "doesn't know how mlx-lm lays out phi models"),
        ({"quant": {"group_size": "row"}}, "needs a group_size of 32, 64 or 128"),
        ({"quant": {"scale_type": "float16"}}, "leave out quant.scale_type"),
        ({"quant": {"format": "q4_0", "bits": LEFT_OUT}}, "neither GGUF's types"),
        ({"export": ["hf", "mlx"], "quant": {"scales": "affine"}}, "hf has no biases"),
        ({"export": ["gguf", "mlx"], "target_size": "1MB"}, "the size of one export"),
        ({"export": "hf", "target_size": "1MB", "probe": {"group_sizes": [32]}}, "only mlx can"),
        ({"target_size": "1MB", "probe": {"group_sizes": [128]}}, "None of probe.group_sizes"),
        ({"target_size": "1MB", "head": "q4_0"}, "give bits in place of GGUF types"),
    ],
)
def test_planning_refuses_what_mlx_cannot_hold(tmp_path, changes, message):
    make_model(tmp_path / "model", layers=1)
    make_model(tmp_path / "other", "phi", layers=1)
    with pytest.raises(GsqflowError, match=message):
        Direct.around(tmp_path, **{"export": "mlx"} | changes).survey()


def test_fit_leaves_room_for_what_mlx_lm_allocates(tmp_path):
    mx, mlx_lm = mlx_modules()
    make_model(tmp_path / "model", max_position_embeddings=4096, **WIDE)
    fit = {"memory": "30MB", "context": 768}
    project = Direct.around(tmp_path, **SIZED | UNTRAINED, fit=fit)
    project.finish("export")
    spec = project.survey().plan.spec
    besides = mlx_memory(spec.model.shape, spec.model.folder, 768).total
    assert spec.config.target_bytes == 30_000_000 - besides
    model, _ = mlx_lm.load(str(project.output / "export/model-mlx"))
    before, steps = mx.get_active_memory(), import_module("mlx_lm.generate").generate_step
    mx.reset_peak_memory()
    list(steps(mx.ones(760, mx.int32), model, max_tokens=8))
    assert besides / 3 < mx.get_peak_memory() - before <= besides


@pytest.mark.long
def test_a_folder_that_mlx_lm_reads_otherwise_is_not_released(tmp_path, monkeypatch):
    mlx_modules()
    make_model(tmp_path / "model", layers=1)
    write = mlx.MlxExporter.write

    def with_other_rotation(self, packed, path):
        write(self, packed, path)
        edit_config(path, lambda values: values.update(rope_traditional=True))

    monkeypatch.setattr(mlx.MlxExporter, "write", with_other_rotation)
    with pytest.raises(GsqflowError, match="failed its check in mlx-lm: its logits are at a KL"):
        Direct.around(tmp_path, export="mlx").finish()


@pytest.mark.long
def test_one_command_gives_a_checked_release_that_mlx_lm_generates_from(tmp_path):
    mlx_modules()
    make_model(tmp_path / "model", **WIDE)
    make_jsonl(tmp_path / "text.jsonl")
    project, text = Project(tmp_path), "{source: text.jsonl, length: 32}"
    words = "model", "--for", "mlx", "--size", "5bpw", "--config", f"data={text}", f"eval={text}"
    printed = project.call(BIN / "gsqflow", "quantize", "--output", OUTPUT, *words)
    assert "Checked in mlx-lm" in printed and "mlx_lm.chat --model" in printed
    release = project.output / "release"
    _, header, card = (release / "README.md").read_text().split("---\n", 2)
    assert "mlx" in yaml.safe_load(header)["tags"] and "library_name: mlx" in header
    assert "mlx_lm.generate --model USER/REPO" in card and "checked in mlx-lm" in card
    config = (release / "config.json").read_text()
    assert json.loads(config)["quantization"]["mode"] == "affine" and str(tmp_path) not in config
    generating = BIN / "mlx_lm.generate", "--model", release, "--prompt", "a", "--max-tokens", "2"
    assert "Generation: " in project.call(*generating)

    project.call(BIN / "gsqflow", "init", *words)
    assert yaml.safe_load((tmp_path / "gsqflow.yaml").read_text())["export"] in ("mlx", ["mlx"])


@pytest.mark.parametrize(("head_size", "scores"), [(64, 0), (256, 2 * 2 * 4 * 2048 * 32768)])
def test_fit_counts_attention_scores_only_where_metal_holds_them(tmp_path, head_size, scores):
    folder = make_model(tmp_path / "model", head_dim=head_size, num_attention_heads=4, layers=1)
    memory = mlx_memory(read_shape(folder), folder, 32768)
    assert 0 < memory.total - 2 * memory.cache - scores < 30_000_000


def test_a_dense_copy_leaves_the_default_output_where_it_is():
    exports = ["mlx"], ["mlx", "dense"], ["dense", "mlx"], ["gguf"]
    folders = [Config(model="m", target_size="4bpw", export=e).output_folder.name for e in exports]
    assert folders == ["m-4bpw-mlx"] * 3 + ["m-4bpw"]
