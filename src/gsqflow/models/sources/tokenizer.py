"""The model's tokenizer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from gsqflow.errors import GsqflowError
from gsqflow.json_values import read_json_object
from gsqflow.models.shape import read_model_config, text_values
from gsqflow.models.sources.model_files import GENERATION_CONFIG, check_tokenizer_code


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    check_tokenizer_code(folder, trust_remote_code)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the `tokenizers` library raises nothing narrower
        raise GsqflowError(f"{folder} has no usable tokenizer: {error}") from error
    # Some tokenizer classes come up empty, rather than fail, when their files are missing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise GsqflowError(f"{folder} has no usable tokenizer: its vocabulary is empty.")
    # transformers reads this file only for a processor, but engines chat by it.
    if not tokenizer.chat_template and (path := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json_object(path).get("chat_template")
    return tokenizer


def start_token(tokenizer: Any) -> int:
    """Return the token that precedes a document: the start token, or else the end token."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise GsqflowError(
        "The tokenizer has no start or end token to generate from. Use a text file as `source`."
    )


def generation_settings(folder: Path) -> dict[str, Any]:
    """Return what `generate` goes by: config.json, if there is no file for it alone."""
    if (folder / GENERATION_CONFIG).is_file():
        return read_json_object(folder / GENERATION_CONFIG)
    outer = read_model_config(folder)
    return text_values(outer) | {key: value for key, value in outer.items() if value is not None}


def end_tokens(tokenizer: Any) -> list[int]:
    """Return the tokens that stop generation: the tokenizer's, and those of its settings."""
    stated = generation_settings(Path(tokenizer.name_or_path)).get("eos_token_id")
    tokens = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    return [token for token in dict.fromkeys(tokens) if token is not None]


def check_embedded(tokenizer: Any, tokens: Iterable[int], rows: int, place: object) -> None:
    """Refuse tokens beyond the embedding's `rows`, which a tokenizer may have."""
    if (largest := int(max(tokens, default=0))) >= rows:
        raise GsqflowError(
            f"{place} holds {tokenizer.convert_ids_to_tokens(largest)}, which is token {largest}, "
            f"but the model's embedding has only {rows} rows. Take that token out of the text, or "
            "resize the embedding."
        )
