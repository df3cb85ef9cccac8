import pytest
import torch
from support.oracles import stock_scores
from support.tiny import VOCABULARY, make_model
from transformers import AutoModelForCausalLM

from gsqflow.config.schema import Quant
from gsqflow.export import hf
from gsqflow.models import scoring
from gsqflow.models.adapter import BlockModel
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.gptq import factorize, gptq
from gsqflow.quant.grid import Grid

CPU = torch.device("cpu")


def export(source, target, widths):
    """Export with the given bits by layer, and return the dense parameters that it stands for."""
    model, packed, dense = BlockModel(source, CPU), {}, {}
    for layer, bits in widths.items():
        with model.block(layer) as block:
            dtype = model.stored_dtype(layer, "mlp.up_proj.weight")
            linears = {
                name: gptq(
                    each.weight, factorize(torch.eye(each.in_features), 0.01), Grid(bits), 32, dtype
                ).weight
                for name, each in block.linears.items()
            }
            norms = {name: (1.1 * norm).to(dtype) for name, norm in block.norms.items()}
        quantized = QuantizedBlock(linears, norms)
        packed[layer] = quantized.packed(bits)
        dense |= {
            f"model.layers.{layer}.{name}": value for name, value in quantized.parameters().items()
        }
    schemes = {layer: Quant(bits=bits, group_size=32) for layer, bits in widths.items()}
    hf.export_hf(model, schemes, packed.get, target)
    return dense


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({"tie_word_embeddings": True}, {0: 3, 1: 3, 2: 3}),
        ({"attention_bias": True, "dtype": torch.float16}, {0: 2, 1: 4, 2: 3}),
        ({"family": "qwen3", "layers": 12, "dtype": torch.float32}, {1: 4}),
        ({"family": "gemma3_text"}, {0: 2, 1: 2, 2: 2}),
    ],
)
@torch.no_grad()
def test_stock_transformers_loads_exactly_our_weights(options, widths, tmp_path, monkeypatch):
    monkeypatch.setattr(hf, "SHARD_BYTES", 40_000)
    source, target = make_model(tmp_path / "source", **options), tmp_path / "export"
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert not expected.load_state_dict(
        export(source, target, widths), strict=False
    ).unexpected_keys
    actual, report = AutoModelForCausalLM.from_pretrained(
        target, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokens = torch.randint(VOCABULARY, (2, 20))
    torch.testing.assert_close(actual(tokens).logits, expected(tokens).logits)
    assert len(list(target.glob("*.safetensors"))) > 1
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (target / name).read_bytes() == (source / name).read_bytes()


def test_scores_match_stock_transformers_however_the_work_is_split(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "HIDDEN_BYTES", 2 * 4 * 25 * 64)
    monkeypatch.setattr(scoring, "POSITIONS_PER_SLICE", 8)
    source, target = make_model(tmp_path / "source"), tmp_path / "export"
    export(source, target, {0: 2, 2: 3})
    windows = torch.randint(VOCABULARY, (5, 25))
    scores = scoring.score(
        BlockModel(target, CPU), BlockModel(source, CPU), windows, lambda *_: None
    )
    assert scores == pytest.approx(stock_scores(target, source, windows), rel=1e-4)
