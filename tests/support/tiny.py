"""Tiny models, tokenizers and text, built without a network."""

import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<|end|>"
VOCABULARY = 257
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
    "initializer_range": 0.1,
}


def make_tokenizer(start=None):
    """One token per byte, so that tests can count tokens without it."""
    symbols = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if start:  # a symbol that it puts before each text
        marks = [(start, symbols.index(start))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", None, marks)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=start or END, eos_token=END
    )


def roughen(model):
    """Or gains of one and biases of zero would hide mistakes."""
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn_like(tensor)
    return model


def make_model(folder, family="llama", layers=3, dtype=torch.bfloat16, shard="1GB", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(SIZES | {"num_hidden_layers": layers} | changes))
    model = roughen(AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    make_tokenizer().save_pretrained(folder)
    return folder


def read_weights(folder):
    shards = sorted(folder.glob("*.safetensors"))
    return {name: each.clone() for path in shards for name, each in load_file(path).items()}


def rewrite(folder, change):
    """Change a model's tensors, and save them in one file."""
    tensors = read_weights(folder)
    change(tensors)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")


def make_text(seed, words):
    source = random.Random(seed)
    return " ".join(
        "".join(source.choices("abcdefghé", k=source.randint(2, 7))) for _ in range(words)
    )


def make_jsonl(path, seed=0, documents=30):
    lines = [json.dumps({"text": make_text(f"{seed} {n}", 20)}) for n in range(documents)]
    path.write_text("\n".join(lines) + "\n")
    return path


if __name__ == "__main__":
    make_model(Path(sys.argv[1]))
