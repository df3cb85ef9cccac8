"""The tiny random models, texts and configs that `gsqflow check` takes through the stages."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from gsqflow.config.defaults import Values

END, TEXT, QUESTIONS = "<|end|>", "text.jsonl", "questions.jsonl"
PLAIN_FILE = "dense/variants/plain/model.gguf"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_SIZES = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 258,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
MODELS: dict[str, Values] = {
    "llama": _SIZES | {"hidden_size": 224, "intermediate_size": 256},  # which gets padded
    "qwen3_moe": _SIZES
    | {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": _SIZES
    | {"hidden_size": 64, "intermediate_size": 64, "global_head_dim": 32}
    | {"layer_types": ["sliding_attention", "full_attention"]}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 258},
}
_USUAL: Values = {
    "data": {"source": TEXT, "sequences": 8, "held_out": 2, "length": 64},
    "gumbel": {"steps": 4},
    "eval": {"source": TEXT, "windows": 2, "length": 64, "samples": False},
}
_SIZED: Values = {
    "target_size": "3.5bpw",
    "rewrite": ["hidden"],
    "data": {"source": {TEXT: 2, "self": 1, "self_chat": 1}},
    "eval": {"every": 1},
    "distill": {"steps": 2, "batch": 2, "teacher": "cached", "rate": 1e-4},
}
_TRAINED: Values = {
    "train": {"data": {"source": TEXT, "length": 64, "sequences": 8}, "steps": 2, "batch": 2},
    "quant": {"bits": 2, "group_size": 32},
    "eval": {"answers": QUESTIONS},
}
RUNS: dict[str, Values] = {
    "dense": _USUAL
    | {
        "model": "llama",
        "variants": {"gguf": _SIZED, "factors": {"quant": {"method": "littlebit", "bits": 1}}},
    },
    "refined": _USUAL | {"model": "llama", "init": {"gguf": PLAIN_FILE}, "baseline": [PLAIN_FILE]},
    "embeddings by layer": _USUAL
    | {"model": "gemma4_text", "quant": {"group_size": 32}, "export": "dense"}
    | {"per_layer_embedding": "q8_0"},
    "experts": _USUAL | {"model": "qwen3_moe", "variants": {"trained": _TRAINED}},
}
RUNS["dense"]["variants"]["plain"] = {"quant": {"format": "q4_0"}, "gumbel": {"steps": 0}}


def prepare(values: Values, folder: Path) -> None:
    """Write the config's model and texts into the folder."""
    source = random.Random(0)

    def words(count: int) -> str:
        return " ".join("".join(source.choices("abcdefgh", k=5)) for _ in range(count))

    _write_records(folder / TEXT, [{"text": words(40)} for _ in range(40)])
    _write_records(folder / QUESTIONS, [{"question": words(3), "answer": words(1)}] * 2)
    if not (model := folder / values["model"]).exists():
        torch.manual_seed(0)
        disable_progress_bar()
        config = AutoConfig.for_model(values["model"], **MODELS[values["model"]])
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(model)
        _tokenizer().save_pretrained(model)


def _write_records(path: Path, records: list[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


def _tokenizer() -> PreTrainedTokenizerFast:
    """One token for each byte, and one merge, without which it can't go into a GGUF file."""
    symbols = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    numbers = {symbol: number for number, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.BPE(numbers, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=END, eos_token=END, chat_template=CHAT_TEMPLATE
    )
