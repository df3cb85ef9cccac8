"""The most that a GGUF file's metadata takes, most of which is the vocabulary."""

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gsqflow.json_values import read_json_object
from gsqflow.models.shape import ModelShape
from gsqflow.models.sources.model_files import MODEL_CARD, matching

LENGTH, NUMBER = 8, 4  # the bytes that open a text, and those of a token's type or score
SETTINGS_BYTES = 4096  # the names, hyperparameters, special tokens and rotary factors
LAYER_BYTES = 16  # some hyperparameters are lists by layer
CARD_LINE_BYTES = 256  # a base model or a data set in the card's metadata becomes four keys
PADDING_TOKEN = "[PAD000000]"
# A token with its merges, where there is no tokenizer.json to count. Llama 3's take 61.
TOKEN_BYTES = 64


def metadata_bytes(shape: ModelShape, folder: Path) -> int:
    vocabulary, path = TOKEN_BYTES * shape.vocabulary, folder / "tokenizer.json"
    # `preflight` says what is wrong with a tokenizer.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        stamp, is_gemma4 = path.stat().st_mtime_ns, shape.text_family.startswith("gemma4")
        vocabulary = _vocabulary_bytes(path, stamp, shape.vocabulary, is_gemma4)
    settings = SETTINGS_BYTES + LAYER_BYTES * shape.layers + CARD_LINE_BYTES * _card_lines(folder)
    return settings + vocabulary + _template_bytes(folder)


@lru_cache(maxsize=4)  # a command may plan many configs. `_stamp` tells of a change to the file
def _vocabulary_bytes(path: Path, _stamp: int, size: int, always_merges: bool) -> int:
    description = json.loads(path.read_bytes())
    model = description["model"]
    is_unigram = isinstance(model["vocab"], list)
    tokens = {token for token, _ in model["vocab"]} if is_unigram else set(model["vocab"])
    tokens |= {added["content"] for added in description.get("added_tokens", ())}
    total = _text_bytes("".join(tokens)) + len(PADDING_TOKEN) * max(0, size - len(tokens))
    total += (LENGTH + NUMBER) * max(size, len(tokens))

    # SentencePiece's vocabularies are written with scores, and byte-level ones with merges.
    has_scores = is_unigram or model.get("byte_fallback")
    if has_scores:
        total += NUMBER * max(size, len(tokens))
    if always_merges or not has_scores or "ByteLevel" in str(description.get("pre_tokenizer")):
        merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", ())]
        total += LENGTH * len(merges) + _text_bytes("".join(merges))
    if is_unigram:  # whose normalizer holds a table of characters
        total += len(str(description.get("normalizer")))
    return total


def _template_bytes(folder: Path) -> int:
    files = matching(folder, ["chat_template.*", "additional_chat_templates/*"])
    settings = map(read_json_object, matching(folder, ["tokenizer_config.json"]))
    stated = sum(_text_bytes(str(values.get("chat_template") or "")) for values in settings)
    return stated + sum(path.stat().st_size for path in files)


def _card_lines(folder: Path) -> int:
    """Count the entries of the card's metadata, which stands between two lines of dashes."""
    cards = [path.read_bytes() for path in matching(folder, [MODEL_CARD])]
    headings = [card.split(b"\n---")[0] for card in cards if card.startswith(b"---")]
    return sum(heading.count(b"\n") + heading.count(b",") for heading in headings)


def _text_bytes(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))
