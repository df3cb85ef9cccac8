"""Another program's GGUF file, held to the model: repaired where the right value is clear.

This reads only the header and any rotary factors, and needs no llama.cpp.
"""

import math
import re
from pathlib import Path
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.gguf.assembly import GgufFile
from gsqflow.gguf.chat import TOKENS, with_chat_settings
from gsqflow.gguf.checkpoint import values_of
from gsqflow.gguf.header import read_header
from gsqflow.gguf.local_paths import without_paths
from gsqflow.gguf.metadata import rope_factors
from gsqflow.gguf.names import TABLE_NAMES
from gsqflow.gguf.rewrite_note import with_rewrite_note
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.tokenizer import load_tokenizer

# The numbers that mean the same in every family, by their keys in a file and in config.json.
HYPERPARAMETERS = {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_used_count": "num_experts_per_tok",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
MOST_RESPELLED = 0.05  # of a tokenizer's tokens, by a converter
USUAL_ROPE_BASE = 10_000.0  # which llama.cpp takes if a file states none
ROPE_TENSORS = {"llama3": "rope_freqs.weight", "longrope": "rope_factors_long.weight"}


def repaired(path: Path, model: BlockModel) -> GgufFile:
    """Describe the file with the metadata that an export of it has, or refuse it."""
    file, tokenizer = _completed(path, model), load_tokenizer(model.folder, model.trust_remote_code)
    if fault := _fault(path, file, model, tokenizer):
        raise GsqflowError(
            f"llama.cpp wouldn't run {path.name} as transformers runs the model: {fault}. Name a "
            "converter that knows this family as `gguf.converter`."
        )
    return with_rewrite_note(without_paths(with_chat_settings(file, tokenizer)), model.folder)


def other_metadata(path: Path, model: BlockModel) -> str | None:
    """Say how a file's layers, settings or tokens differ from the model's, if they do."""
    file, tokenizer = _completed(path, model), load_tokenizer(model.folder, model.trust_remote_code)
    return _fault(path, file, model, tokenizer) or _lacking_tokens(file, tokenizer)


def _completed(path: Path, model: BlockModel) -> GgufFile:
    return _with_rope(_without_absent_mtp(GgufFile.open(path)), model.config)


def _fault(path: Path, file: GgufFile, model: BlockModel, tokenizer: Any) -> str | None:
    return (
        _missing_part(file, len(model.blocks))
        or _other_rope_tensors(path, model)
        or _disagreement(file, model.config)
        or _moved_token(file, tokenizer)
    )


def _key(file: GgufFile, name: str) -> str:
    return f"{file.value('general.architecture')}.{name}"


def _blocks(file: GgufFile) -> set[int]:
    return {int(found[1]) for name in file.tensors if (found := re.match(r"blk\.(\d+)\.", name))}


def _without_absent_mtp(file: GgufFile) -> GgufFile:
    """transformers saves no layers for multi-token prediction, and yet goes on declaring them."""
    count_key, mtp_key = _key(file, "block_count"), _key(file, "nextn_predict_layers")
    count, mtp = file.value(count_key, 0), file.value(mtp_key, 0)
    if not mtp or any(block >= count - mtp for block in _blocks(file)):
        return file
    values = (file.value(key) for key in file.entries if key.startswith(_key(file, "")))
    by_layer = [value for value in values if isinstance(value, list) and len(value) == count]
    # Qwen3.5's rotary sections are four numbers, and a list by layers would have to be cut too.
    if any(value != file.value(_key(file, "rope.dimension_sections")) for value in by_layer):
        return file
    return file.with_values({count_key: count - mtp, mtp_key: 0})


def _rope(config: Any) -> dict[str, Any]:
    """Return the settings of the rotary embedding, or of that of the layers with full attention."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention") or rope


def _rope_values(config: Any) -> dict[str, Any]:
    rope = _rope(config)
    kind = rope.get("rope_type")
    # A converter may fold the settings of other kinds into the base.
    is_known = kind in ("default", "linear", "yarn", *ROPE_TENSORS)
    if not is_known or not isinstance(rope.get("rope_theta"), int | float):
        return {}
    values: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn") and rope.get("factor"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        values["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return values


def _with_rope(file: GgufFile, config: Any) -> GgufFile:
    """Add what a converter leaves out if it doesn't know config.json's `rope_parameters`."""
    values = {_key(file, name): value for name, value in _rope_values(config).items()}
    if values.get(base := _key(file, "rope.freq_base")) == USUAL_ROPE_BASE:
        del values[base]
    return file.with_values({key: values[key] for key in values if key not in file.entries})


def _missing_part(file: GgufFile, layers: int) -> str | None:
    count, mtp = (file.value(_key(file, n), 0) for n in ("block_count", "nextn_predict_layers"))
    if count - mtp != layers:
        return f"it declares {count - mtp} layers, and the model has {layers}"
    if absent := sorted(set(range(count)) - _blocks(file)):
        kind = "a multi-token (MTP) layer" if absent[0] >= layers else "a layer"
        return f"it declares {kind}, blk.{absent[0]}, and has no tensors for it"
    embedding, tokens = file.tensors.get(TABLE_NAMES["embedding"]), file.value(TOKENS, [])
    if not embedding or embedding.shape[0] != len(tokens):
        rows = embedding.shape[0] if embedding else 0
        return f"it lists {len(tokens)} tokens, and its embedding has {rows} rows"
    return None


def _other_rope_tensors(path: Path, model: BlockModel) -> str | None:
    """These bear on long texts, where no check of the logits would show them."""
    kind, tensors = _rope(model.config).get("rope_type"), read_header(path).tensors
    present = [name for name in ROPE_TENSORS.values() if name in tensors]
    if kind in ("default", "linear", "yarn") and present:
        return f"it has {present[0]}, which the model's {kind} rotary embedding lacks"
    if kind in ROPE_TENSORS and ROPE_TENSORS[kind] not in present:
        return f"it lacks {ROPE_TENSORS[kind]}, for the model's {kind} rotary embedding"
    if model.config.model_type == "llama" and (ours := rope_factors(model)) is not None:
        theirs = values_of(tensors[ROPE_TENSORS["llama3"]]).flatten()
        if theirs.shape != ours.shape or not theirs.allclose(ours, rtol=1e-3):
            return f"its {ROPE_TENSORS['llama3']} is of other rotary settings"
    return None


def _moved_token(file: GgufFile, tokenizer: Any) -> str | None:
    """A converter may respell tokens, so only those are compared that both have."""
    theirs, added = file.value(TOKENS), tokenizer.added_tokens_decoder
    known = set(theirs)
    for token, number in tokenizer.get_vocab().items():
        if token in known and number not in added and theirs[number : number + 1] != [token]:
            return f"its token {token!r} isn't number {number}, as it is in the model's tokenizer"
    return None


def _lacking_tokens(file: GgufFile, tokenizer: Any) -> str | None:
    ours = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if len(lacking := ours - set(file.value(TOKENS))) > MOST_RESPELLED * len(ours):
        return f"it lacks {len(lacking):,} of the tokens of the model's tokenizer"
    return None


def _disagreement(file: GgufFile, config: Any) -> str | None:
    rope, stated = _rope(config), config.to_dict()
    expected = {name: stated.get(key) for name, key in HYPERPARAMETERS.items()}
    if rope.get("rope_type") == "default":
        expected["rope.scaling.factor"] = 1.0
        # Latent attention states its rotary width by itself.
        if (share := rope.get("partial_rotary_factor")) and "qk_rope_head_dim" not in stated:
            width = stated.get("head_dim") or config.hidden_size // config.num_attention_heads
            expected["rope.dimension_count"] = int(share * width)
    for name, ours in (expected | _rope_values(config)).items():
        theirs = file.value(_key(file, name))
        # A list has a number for each layer, and zero stands for none.
        if not (theirs and ours) or isinstance(theirs, list) or isinstance(ours, list):
            continue
        is_same = theirs == ours or (
            isinstance(theirs, float) and math.isclose(theirs, ours, rel_tol=1e-5)
        )
        if not is_same:
            return f"its {_key(file, name)} is {theirs}, and the model's is {ours}"
    return None
