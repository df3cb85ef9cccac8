"""What is publicly known of the model: its licence, and its place on the hub."""

import re
from pathlib import Path
from typing import Any

from gsqflow.config.card import HUB_ID
from gsqflow.config.schema import Config
from gsqflow.config.yaml_files import front_matter
from gsqflow.gguf.local_paths import holds_path
from gsqflow.gguf.origin import LICENCE_KEYS, Origin
from gsqflow.models.sources.model_files import MODEL_CARD


def origin_of(config: Config, folder: Path, commit: str | None) -> Origin:
    """Read the model's card. That of a hub model is there only once a run has fetched it."""
    stated = card_values(folder)
    parents = tuple(stated.pop("base_model", ()))
    if config.train and config.train.init == "random":  # which takes none of the model's weights
        return Origin(stated)
    return Origin(stated, config.model if commit else config.card.base_model, commit, parents)


def card_values(folder: Path) -> dict[str, Any]:
    """Return the card's licence and base models, without any value that holds a local path."""
    card = front_matter(folder / MODEL_CARD)
    values = {
        key: texts if len(texts) > 1 else texts[0]
        for key in LICENCE_KEYS
        if (texts := _public_texts(card.get(key)))
    }
    parents = [n for n in _public_texts(card.get("base_model")) if re.fullmatch(HUB_ID, n)]
    return values | ({"base_model": parents} if parents else {})


def _public_texts(value: Any) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    return [text for text in entries if isinstance(text, str) and text and not holds_path(text)]
