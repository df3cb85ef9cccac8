"""Tiny models, tokenizers and text, built without a network."""

import json
import random
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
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


def make_tokenizer():
    """One token per byte, so that tests can count tokens without it."""
    symbols = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def make_model(folder, family="llama", layers=3, dtype=torch.bfloat16, shard="1GB", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(SIZES | {"num_hidden_layers": layers} | changes))
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # or gains of one and biases of zero would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    make_tokenizer().save_pretrained(folder)
    return folder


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
