"""Running a GGUF file in llama.cpp, to see that it computes there what it is scored for here."""

import json
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gsqflow.errors import GsqflowError
from gsqflow.evaluation import llama_cpp
from gsqflow.formats.table import TYPE_NAMES, TYPES
from gsqflow.gguf.assembly import GgufFile
from gsqflow.gguf.chat import ADD_BOS, chat_prompt
from gsqflow.log import logger
from gsqflow.models.block import find_linears
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.tokenizer import end_tokens, load_tokenizer

PROGRAM, TOKENIZER = "llama-perplexity", "llama-tokenize"
LENGTH = 64  # of the one window, whose second half is compared
# Tokenizers differ on digits, contractions and spaces. On what llama.cpp doesn't normalize, or on
# characters that a vocabulary lacks, they may differ without harm, so this text has neither.
TEXT = (
    "In 2024 it's 12345 (or 6.7%):\n\n  x_y = [a, b]\nThe river rises in the hills and flows "
    "south through a wide valley, where farmers have grown wheat for many years. Each spring the "
    "snow melts, and the water covers the lower fields for a week or two. When it has gone, the "
    "people of the town repair the roads and begin to plant again. "
)
# Its kernels round activations to 8 bits, which alone costs most models a few thousandths.
MOST_KL = 0.02
ROUNDING_MARGIN = 4  # how many times the KL of that rounding is allowed, where that is more
DUMPED_RANGE = 16  # lower logits than this below the largest are written as that


def check_in_llama_cpp(
    path: Path,
    model: BlockModel,
    scratch: Path,
    repaired: GgufFile | None = None,
    depth: int | None = None,
) -> dict[str, Any]:
    """Compare llama.cpp's tokens and logits with those of `model`, which has the file's weights.

    The file runs with the metadata of `repaired`, and may hold only the first `depth` layers.
    """
    if not shutil.which(PROGRAM):
        return {}
    stored, tokenizer = GgufFile.open(path), load_tokenizer(model.folder, model.trust_remote_code)
    file, text = repaired or stored, 3 * TEXT  # the program wants text for two windows
    length = min(LENGTH, getattr(model.config, "max_position_embeddings", None) or LENGTH)
    kl = None
    try:
        with TemporaryDirectory(dir=scratch) as folder:
            flags = _overrides(stored, file)
            tokens, theirs = _log_probabilities(path, flags, text, length, Path(folder))
            problem = _chat_problem(file, tokenizer, Path(folder))
    except (GsqflowError, ValueError) as error:  # the latter of output in another format
        logger.info("%s", error)
        # The program may exit before it has logged the cause.
        cause = [*llama_cpp.CAUSE.findall(str(error)), str(error).splitlines()[0]][0]
        problem = f"it didn't run: {cause.replace(str(path), path.name).rstrip('.:')}"
    else:
        with model.keeping_tied_table():
            ours = our_log_probabilities(model, tokens, theirs.shape[1], depth)
        if (kl := divergence(ours, theirs)) is None:
            problem = "its logits aren't finite"
        elif kl > MOST_KL and kl > ROUNDING_MARGIN * _rounding_kl(file, model, tokens, ours, depth):
            problem = f"its logits are at a KL of {kl:.2g} from ours"
        elif not _splits_alike(tokens.tolist(), text, tokenizer):
            problem = "it splits text into other tokens than the model's tokenizer does"
    return {"llama_cpp": {"kl": kl, "problem": problem, "build": llama_cpp.build_of(PROGRAM)}}


def _overrides(stored: GgufFile, file: GgufFile) -> list[str]:
    """Return flags for the repaired settings, which spare a copy of a file that may be huge."""
    flags = []
    for key, entry in file.entries.items():
        if entry == stored.entries.get(key) or key.startswith(("general.", "tokenizer.chat")):
            continue
        if not isinstance(value := file.value(key), list):
            flags += ["--override-kv", f"{key}={type(value).__name__}:{str(value).lower()}"]
    return flags


def _log_probabilities(
    path: Path, flags: list[str], text: str, length: int, folder: Path
) -> tuple[Tensor, Tensor]:
    """Return the window's tokens, and the log-probabilities predicted in its second half."""
    (source := folder / "text").write_text(text, "utf-8")
    dump = folder / "logits"
    llama_cpp.call(
        PROGRAM,
        *("--model", path, "--file", source, "--no-escape", "--save-all-logits", dump, *flags),
        *("--ctx-size", length, "--batch-size", length, "--chunks", 1),
        *("--threads", torch.get_num_threads(), "--n-gpu-layers", 0),
    )
    data = dump.read_bytes() if dump.exists() else b""
    start = len(b"_logits_") + 12 + 4 * length
    if len(data) <= start:
        raise GsqflowError(f"{PROGRAM} wrote no logits.")
    _, vocabulary, _, *tokens = np.frombuffer(data, "<i4", 3 + length, len(b"_logits_")).tolist()
    steps = ("steps", "<u2", (vocabulary + vocabulary % 2,))
    rows = np.frombuffer(data, np.dtype([("step", "<f4"), ("least", "<f4"), steps]), offset=start)
    values = rows["least"][:, None] + rows["step"][:, None] * rows["steps"][:, :vocabulary]
    return torch.tensor(tokens), torch.tensor(values).log_softmax(-1)


@torch.no_grad()
def our_log_probabilities(
    model: BlockModel, tokens: Tensor, vocabulary: int, depth: int | None
) -> Tensor:
    """Return those predicted in the second half of a window."""
    hidden = model.final_hidden(tokens[None], depth)[:, len(tokens) // 2 : -1]
    with model.head():
        logits = model.logits(hidden)[0, :, :vocabulary].float().cpu()
    return clamped(logits)


def clamped(logits: Tensor) -> Tensor:
    """Return log-probabilities as llama.cpp dumps them, or the least would add to the KL."""
    return logits.maximum(logits.amax(-1, keepdim=True) - DUMPED_RANGE).log_softmax(-1)


def divergence(ours: Tensor, theirs: Tensor) -> float | None:
    # The median, since rounding can tip a router's choice at a single position.
    kl = (ours.exp() * (ours - theirs)).sum(-1).median()
    return max(0.0, float(kl)) if kl.isfinite() else None  # rounding can take it below zero


def _rounding_kl(
    file: GgufFile, model: BlockModel, tokens: Tensor, exact: Tensor, depth: int | None
) -> float:
    """Return what llama.cpp's rounding of activations costs this model. With few bits, it is much.

    That is to 8 bits in blocks as long as a matrix's own, or else to 16 bits.
    """
    types = {TYPE_NAMES.get(tensor.type_number) for tensor in file.tensors.values()}
    sizes = sorted((TYPES[name].block for name in types if name), reverse=True)

    def rounded(_linear: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        (inputs,) = arguments
        if not (size := next((n for n in sizes if not inputs.shape[-1] % n), None)):
            return inputs.bfloat16().to(inputs.dtype)
        blocks = inputs.unflatten(-1, (-1, size))
        steps = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
        return ((blocks / steps).round() * steps).flatten(-2)

    linears = [linear for block in model.blocks for linear in find_linears(block).values()]
    with ExitStack() as hooks:
        for linear in (*linears, model.head_module):
            hooks.enter_context(linear.register_forward_pre_hook(rounded))
        return divergence(exact, our_log_probabilities(model, tokens, exact.shape[1], depth)) or 0


def _splits_alike(theirs: list[int], text: str, tokenizer: Any) -> bool:
    """Compare all but the first word, before which a start token or a space may stand."""
    ours = tokenizer(text, add_special_tokens=False).input_ids
    first_word = len(tokenizer(text.split()[0], add_special_tokens=False).input_ids)
    rest = ours[first_word:]
    return any(theirs[n:] == rest[: len(theirs) - n] for n in range(first_word + 3))


def _chat_problem(file: GgufFile, tokenizer: Any, folder: Path) -> str | None:
    """Compare the special tokens of a chat prompt, and those that end an answer."""
    if not shutil.which(TOKENIZER):
        return None
    prompt = chat_prompt(tokenizer) or ""
    # As llama.cpp's server does, before it adds its own.
    text = prompt.removeprefix(tokenizer.bos_token) if file.value(ADD_BOS) else prompt
    (source := folder / "prompt").write_bytes(text.encode())
    GgufFile(file.normalized().entries, {}).write(header := folder / "header.gguf")
    done = llama_cpp.call(TOKENIZER, "--model", header, "--file", source, "--ids", "--no-escape")

    added = tokenizer.added_tokens_decoder
    theirs, ours = (
        [added[token].content for token in tokens if token in added and added[token].special]
        for tokens in (
            json.loads(done.stdout),
            tokenizer(prompt, add_special_tokens=False).input_ids,
        )
    )
    if prompt and theirs != ours:
        return f"its chat prompt has the special tokens {theirs}, and the model's has {ours}"
    stops = set(map(int, re.findall(r"EOG token\s*= (\d+)", done.stderr)))
    vocabulary = file.tensors["token_embd.weight"].shape[0]
    missed = [n for n in end_tokens(tokenizer) if 0 <= n < vocabulary and n not in stops]
    if stops and missed:  # a build may not list them
        return f"it doesn't stop at {tokenizer.convert_ids_to_tokens(missed[0])}, as the model does"
    return None
