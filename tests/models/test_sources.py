"""Checkpoints as publishers save them: quantized, stacked, with code, or of an unlisted family."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import save_file
from support.direct import Direct
from support.families import edit_config, make_family, stock_load
from support.oracles import with_packed_layers
from support.tiny import VOCABULARY, make_model, read_weights, rewrite
from torch import nn

import gsqflow
from gsqflow.errors import GsqflowError
from gsqflow.models.sources.checkpoint import Checkpoint

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
SCHEMES = {
    "int4": ("pack-quantized", INT4),
    "int4 with zero points": ("pack-quantized", INT4 | {"symmetric": False}),
    "fp8 by tensor": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8 by channel": ("float-quantized", FP8 | {"strategy": "channel"}),
    "fp8 by block": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [16, 16]}),
}
UNTRAINED = {"gumbel": {"steps": 0}}


def is_projection(key):
    return ".layers." in key and "vision" not in key and key.endswith(("proj.weight", "mqa.weight"))


def compress(folder, form, weights):
    """Quantize with compressed-tensors itself. Return the weights as it decompresses them."""
    tensors = read_weights(folder)
    keys = list(filter(is_projection, tensors))
    linears = nn.Sequential(*(nn.Linear(*tensors[key].shape[::-1], bias=False) for key in keys))
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "format": form}}
    config = QuantizationConfig(config_groups=groups, format=form)
    apply_quantization_config(linears, config)
    for key, linear in zip(keys, linears, strict=True):
        linear.weight.data = tensors.pop(key).float()
        linear.weight_scale.data.uniform_(0.03, 0.05)
        if not weights.get("symmetric", True):
            linear.weight_zero_point.data.random_(-3, 3)
    compressor = ModelCompressor(quantization_config=config)
    compressor.compress_model(linears)
    for key, linear in zip(keys, linears, strict=True):
        stem = key.removesuffix("weight")
        tensors |= {stem + part: value.clone() for part, value in linear.state_dict().items()}
    rewrite(folder, lambda stored: (stored.clear(), stored.update(tensors)))
    described = config.model_dump(mode="json")
    edit_config(folder, lambda c: c.get("text_config", c).update(quantization_config=described))
    compressor.decompress_model(linears)
    return {key: linear.weight.detach() for key, linear in zip(keys, linears, strict=True)}


def to_deepseek_fp8(folder, block=48):
    """FP8 with a scale for each square block, which needn't divide the matrix."""
    dense = {}

    def change(tensors):
        for key in list(filter(is_projection, tensors)):
            rows, columns = (torch.arange(size) // block for size in tensors[key].shape)
            scales = 0.01 + 0.01 * torch.rand(rows[-1] + 1, columns[-1] + 1)
            each = scales[rows][:, columns]
            tensors[key] = (tensors[key] / each).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"], dense[key] = scales, tensors[key].float() * each

    rewrite(folder, change)
    described = {"quant_method": "fp8", "weight_block_size": [block, block]}
    edit_config(folder, lambda values: values.update(quantization_config=described))
    return dense


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_weights_are_read_as_their_library_reads_them(scheme, tmp_path):
    expected = compress(make_model(tmp_path, layers=1), *SCHEMES[scheme])
    checkpoint = Checkpoint.of_model(tmp_path)
    assert checkpoint.quantized == set(expected)
    assert not any("_scale" in key or "zero" in key for key in checkpoint.keys)
    torch.testing.assert_close({key: checkpoint.read(key) for key in expected}, expected)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("kimi_k25", lambda folder: compress(folder, *SCHEMES["int4"])),
        ("deepseek_v3", to_deepseek_fp8),
    ],
)
def test_a_quantized_source_gives_what_its_dequantized_copy_gives(family, quantize, tmp_path):
    for name in ("quantized", "dense"):
        make_family(tmp_path / name / "model", family, torch.float32)
    weights = quantize(tmp_path / "quantized/model")
    rewrite(tmp_path / "dense/model", lambda tensors: tensors.update(weights))
    exports = []
    for name in ("quantized", "dense"):
        project = Direct.around(tmp_path / name, include="experts")
        assert project.finish().metrics["stock_loader"]["model"]["refusal"] is None
        exports.append(project.export())
    assert exports[0] == exports[1]


@pytest.mark.parametrize(
    "described",
    [
        {"quant_method": "awq"},
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"a": {"weights": {"num_bits": 4, "type": "float"}}},
        },
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"a": {"weights": INT4 | {"actorder": "group"}}},
        },
    ],
)
def test_other_quantized_sources_are_refused_at_planning(described, tmp_path):
    edit_config(make_model(tmp_path / "model"), lambda c: c.update(quantization_config=described))
    with pytest.raises(GsqflowError, match="is already quantized"):
        Direct.around(tmp_path).survey()


def check_export(project, original, load=stock_load):
    run, tokens = project.finish(), torch.randint(VOCABULARY, (2, 20))
    expected = with_packed_layers(original, run)(input_ids=tokens).logits
    for folder in run.metrics["stock_loader"]:
        actual = load(project.output / folder)(input_ids=tokens).logits
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_stacked_experts_are_exported_one_by_one(tmp_path):
    """Qwen3.5's published checkpoints hold the stacks, which transformers can't unpack."""
    model = make_family(tmp_path / "model", "qwen3_5_moe", torch.float32)
    rewrite(
        tmp_path / "model", lambda tensors: (tensors.clear(), tensors.update(model.state_dict()))
    )
    check_export(Direct.around(tmp_path, **UNTRAINED, export=["hf", "dense"]), model)


@pytest.mark.parametrize(
    "options",
    [
        {"family": "phi3"},  # fused projections
        {"family": "olmo2"},  # norms after the linears
        {
            "family": "glm4_moe",
            "n_routed_experts": 4,
            "moe_intermediate_size": 32,
            "num_experts_per_tok": 2,
        },
    ],
)
def test_an_unlisted_family_can_work(options, tmp_path):
    source = make_model(tmp_path / "model", layers=2, dtype=torch.float32, **options)
    check_export(Direct.around(tmp_path, **UNTRAINED), stock_load(source))


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"family": "jetmoe", "num_local_experts": 4}, {}, "lacks a known kind of the experts"),
        (
            {"family": "phi3"},
            {"include": "q_proj"},
            "`q_proj` matches nothing .* self_attn.qkv_proj",
        ),
        (
            {"family": "phi3"},
            {"exclude": ["qkv_proj", "o_proj", "layers.1.mlp"]},
            "exclude `layers.1`",
        ),
    ],
)
def test_an_unlisted_family_is_otherwise_refused_before_any_work(
    options, changes, message, tmp_path
):
    make_model(tmp_path / "model", layers=2, **options)
    with pytest.raises(GsqflowError, match=message):
        Direct.around(tmp_path, **changes).finish(until="preflight")


REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from torch import nn

pathlib.Path({mark!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.narrow = nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, hidden_states, gain):
        return (hidden_states + gain * self.narrow(self.widen(hidden_states).relu()),)


class Own(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, 64)
        self.layers = nn.ModuleList(Layer() for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(64, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, use_cache=False):
        hidden = self.embed_tokens(input_ids)
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, 1 + number)[0]
        return CausalLMOutput(logits=self.lm_head(hidden))
"""


def test_remote_code_runs_only_when_trusted(tmp_path):
    source, mark = make_model(tmp_path / "model", layers=2, dtype=torch.float32), tmp_path / "ran"
    (source / "own.py").write_text(REMOTE_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_config(source, lambda values: values.update(model_type="own", auto_map=classes))
    shapes = {"lm_head": (VOCABULARY, 64)}
    shapes |= {
        f"layers.{n}.{name}": s
        for n in (0, 1)
        for name, s in (("widen", (96, 64)), ("narrow", (64, 96)))
    }
    tensors = {f"{name}.weight": 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items()}
    save_file(
        tensors | {"embed_tokens.weight": torch.randn(VOCABULARY, 64)}, source / "model.safetensors"
    )

    with pytest.raises(GsqflowError, match="set `trust_remote_code: true`"):
        Direct.around(tmp_path).finish()
    assert not mark.exists()

    def load(folder):
        return gsqflow.load(folder, trust_remote_code=True)

    project = Direct.around(tmp_path, trust_remote_code=True, exclude="layers.0.widen")
    check_export(project, load(source), load)
    assert (
        mark.exists() and project.read("metrics.json")["stock_loader"]["model"]["refusal"] is None
    )
    with pytest.raises(GsqflowError, match="trust_remote_code"):
        gsqflow.load(project.output)


def test_pickled_weights_are_never_opened(tmp_path):
    source = make_model(tmp_path / "model")
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    for attempt in (Direct.around(tmp_path).finish, lambda: gsqflow.load(source)):
        with pytest.raises(GsqflowError, match="Only safetensors"):
            attempt()
