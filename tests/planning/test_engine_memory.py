"""The compute buffer at real models' sizes, against llama.cpp's dry run on files without data."""

import json
import math
import re
import subprocess

import pytest
from support.llama_cpp import call

from gsqflow.gguf.assembly import FileTensor, GgufFile
from gsqflow.models.shape import read_shape
from gsqflow.planning.resolve.engine_memory import engine_memory

pytestmark = pytest.mark.long
# Few layers, for a model that exceeds the memory makes the program exit before its log is written.
LAYERS, HEAD, KEY_HEADS = 3, 128, 8
# The family, the widths of the model and of an MLP, heads, vocabulary, experts and active ones.
MODELS = {
    "Llama 3 8B": ("llama", 4096, 14336, 32, 128256, 0, 0),
    "Mixtral": ("llama", 4096, 14336, 32, 32000, 8, 2),
    "Qwen3 0.6B": ("qwen3", 1024, 3072, 16, 151936, 0, 0),
    "Qwen3 32B": ("qwen3", 5120, 25600, 64, 151936, 0, 0),
    "Qwen3 30B-A3B": ("qwen3moe", 2048, 768, 32, 151936, 128, 8),
}


def tensor(*shape):
    is_matrix = len(shape) > 1
    return FileTensor(int(is_matrix), [*shape], math.prod(shape) * (2 if is_matrix else 4), list)


def write_hollow(folder, family, width, inner, heads, vocabulary, experts, active):
    """Write config.json, and a GGUF file whose tensors are a hole."""
    config = {"model_type": family, "num_hidden_layers": LAYERS, "hidden_size": width}
    config |= {"intermediate_size": inner, "num_attention_heads": heads, "head_dim": HEAD}
    config |= {"vocab_size": vocabulary, "num_experts": experts, "num_experts_per_tok": active}
    (folder / "config.json").write_text(json.dumps(config))

    block = {"attn_norm": [width], "ffn_norm": [width], "attn_q": [heads * HEAD, width]}
    block |= {name: [KEY_HEADS * HEAD, width] for name in ("attn_k", "attn_v")}
    block |= {"attn_output": [width, heads * HEAD]}
    block |= {"attn_q_norm": [HEAD], "attn_k_norm": [HEAD]} if family != "llama" else {}
    mlp = {"ffn_gate": [inner, width], "ffn_up": [inner, width], "ffn_down": [width, inner]}
    routed = {f"{name}_exps": [experts, *shape] for name, shape in mlp.items()}
    block |= routed | {"ffn_gate_inp": [experts, width]} if experts else mlp
    shapes = {f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in block.items()}
    shapes |= {name: [vocabulary, width] for name in ("token_embd", "output")}
    shapes["output_norm"] = [width]
    values = {
        "block_count": LAYERS,
        "context_length": 2**18,
        "vocab_size": vocabulary,
        "embedding_length": width,
        "feed_forward_length": inner,
        "expert_feed_forward_length": inner,
        "expert_count": experts,
        "expert_used_count": active,
        "attention.head_count": heads,
        "attention.head_count_kv": KEY_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    file = GgufFile({}, {f"{name}.weight": tensor(*shape) for name, shape in shapes.items()})
    file = file.with_values({"general.architecture": family, "tokenizer.ggml.model": "none"})
    file = file.with_values({f"{family}.{key}": value for key, value in values.items()})
    with (folder / "model.gguf").open("wb") as written:
        written.write(next(file.data()))
        written.truncate(file.size)


@pytest.mark.parametrize("name", MODELS)
def test_the_buffers_are_never_counted_low_and_at_most_250_mb_high(name, tmp_path):
    call("llama-fit-params", "--version")
    write_hollow(tmp_path, *MODELS[name])
    for context in (512, 8192, 32768, 40960, 65536, 131072):
        command = f"llama-fit-params -m model.gguf -c {context} -ngl 0 -lv 4".split()
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
        real = float(re.findall(r"compute buffer size = +([\d.]+) MiB", printed)[0]) * 2**20
        assert 0 <= engine_memory(read_shape(tmp_path), tmp_path, context).buffers - real <= 250e6
