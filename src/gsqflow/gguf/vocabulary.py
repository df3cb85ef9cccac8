"""A tokenizer as llama.cpp reads it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from gsqflow.errors import GsqflowError
from gsqflow.gguf.splitters import splitter_of

SPACE = "\u2581"  # SentencePiece's
# llama.cpp normalizes no text. The converter passes over NFC too, since typed text is in that form.
HARMLESS_NORMALIZERS = ("Sequence", "NFC")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        """Refuse a tokenizer that llama.cpp would apply differently."""
        folder = Path(tokenizer.name_or_path)
        path, self._tokenizer = folder / "tokenizer.json", tokenizer
        if not (path.is_file() or hasattr(tokenizer, "backend_tokenizer")):
            raise GsqflowError(f"export: gguf needs a tokenizer.json, and {folder} has none.")
        text = path.read_text("utf-8") if path.is_file() else tokenizer.backend_tokenizer.to_str()
        self._description = json.loads(text)
        model = self._description["model"]
        self._merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", ())]
        self._splitter = splitter_of(self._description)
        if not self._merges or not (self._splitter or model.get("byte_fallback")):
            raise GsqflowError(
                "export: gguf takes SentencePiece BPE tokenizers, and byte-level ones that split "
                f"text as Llama 3, Qwen, SmolLM or GPT-2 do. That of {folder} is none of these."
            )
        for step in _steps(self._description.get("normalizer")):
            marks_spaces = SPACE in (step.get("prepend"), step.get("content"))
            if step["type"] not in HARMLESS_NORMALIZERS and not marks_spaces:
                raise GsqflowError(
                    f"export: llama.cpp can't apply this tokenizer's {step['type']} normalizer."
                )

    def write(self, writer: GGUFWriter, size: int) -> None:
        """Add the tokens and their roles to a file with `size` embeddings."""
        tokenizer = self._tokenizer
        known = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = [known.get(number, f"[PAD{number}]") for number in range(size)]
        writer.add_tokenizer_model("gpt2" if self._splitter else "llama")
        writer.add_tokenizer_pre(self._splitter or "default")
        writer.add_token_list(tokens)
        added = tokenizer.added_tokens_decoder
        writer.add_token_types([self._type(n, known.get(n), added.get(n)) for n in range(size)])
        if self._splitter:
            writer.add_token_merges(list(map(" ".join, self._merges)))
        else:
            # llama.cpp joins the pair whose token scores highest, as the earliest merge would.
            ranks = {"".join(pair): -1.0 - n for n, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([ranks.get(token, -1e9) for token in tokens])
        for role in ("bos", "eos", "unk", "pad"):
            number = getattr(tokenizer, f"{role}_token_id")
            if number is not None and number < size:
                getattr(writer, f"add_{role}_token_id")(number)

    def _type(self, number: int, token: str | None, added: Any) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if not self._splitter and number == self._tokenizer.unk_token_id:
            return TokenType.UNKNOWN
        if not self._splitter and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return TokenType.BYTE
        if added is None:
            return TokenType.NORMAL
        return TokenType.CONTROL if added.special else TokenType.USER_DEFINED


def _steps(normalizer: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if normalizer:
        yield normalizer
        for inner in normalizer.get("normalizers", ()):
            yield from _steps(inner)
