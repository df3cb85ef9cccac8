"""Running a GGUF file in llama.cpp, to see that it computes there what it is scored for here."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.evaluation import llama_cpp
from gsqflow.log import logger
from gsqflow.models.block_model import BlockModel

PROGRAM = "llama-perplexity"
LENGTH = 64  # of the one window, whose second half is compared
# Its kernels round activations to 8 bits, which alone costs a few thousandths.
MOST_KL = 0.02
DUMPED_RANGE = 16  # lower logits than this below the largest are written as that


def check_in_llama_cpp(
    path: Path, model: BlockModel, tokenizer: Any, windows: Tensor, scratch: Path
) -> dict[str, Any]:
    """Compare llama.cpp's logits with those of `model`, which has the file's weights.

    A problem is only a warning, since a newer build may not have it.
    """
    if not shutil.which(PROGRAM):
        return {}
    # The program wants text for two windows, and may split it into fewer tokens than we do.
    text = tokenizer.decode(windows.flatten()[: 4 * LENGTH], skip_special_tokens=True)
    text *= 1 + 4 * LENGTH // max(1, len(tokenizer(text).input_ids))
    kl = None
    try:
        with TemporaryDirectory(dir=scratch) as folder:
            tokens, theirs = _log_probabilities(path, text, Path(folder))
    except (GsqflowError, ValueError) as error:  # the latter of a dump in another format
        logger.info("%s", error)
        problem: str | None = "it didn't run, and the log of `evaluate` says why"
    else:
        kl = _divergence(model, tokens, theirs)
        problem = _disagreement(kl, tokens, tokenizer(text, add_special_tokens=False).input_ids)
    if problem:
        logger.warning("Checked %s in llama.cpp: %s.", path.name, problem)
    return {"llama_cpp": {"kl": kl, "problem": problem}}


def _log_probabilities(path: Path, text: str, folder: Path) -> tuple[Tensor, Tensor]:
    """Return the window's tokens, and the log-probabilities predicted in its second half."""
    (source := folder / "text").write_text(text, "utf-8")
    dump = folder / "logits"
    llama_cpp.call(
        PROGRAM,
        *("--model", path, "--file", source, "--no-escape", "--save-all-logits", dump),
        *("--ctx-size", LENGTH, "--batch-size", LENGTH, "--chunks", 1),
        *("--threads", torch.get_num_threads(), "--n-gpu-layers", 0),
    )
    data = dump.read_bytes() if dump.exists() else b""
    start = len(b"_logits_") + 12 + 4 * LENGTH
    if len(data) <= start:
        raise GsqflowError(f"{PROGRAM} wrote no logits.")
    _, vocabulary, _, *tokens = np.frombuffer(data, "<i4", 3 + LENGTH, len(b"_logits_")).tolist()
    steps = ("steps", "<u2", (vocabulary + vocabulary % 2,))
    rows = np.frombuffer(data, np.dtype([("step", "<f4"), ("least", "<f4"), steps]), offset=start)
    values = rows["least"][:, None] + rows["step"][:, None] * rows["steps"][:, :vocabulary]
    return torch.tensor(tokens), torch.tensor(values)


@torch.no_grad()
def _divergence(model: BlockModel, tokens: Tensor, theirs: Tensor) -> float | None:
    hidden = model.final_hidden(tokens[None])[:, LENGTH // 2 : -1]
    with model.head():
        ours = model.logits(hidden)[0, :, : theirs.shape[1]].float().cpu()
    # Over a large vocabulary, the probabilities that the dump clamps would add to the KL.
    ours = ours.maximum(ours.amax(-1, keepdim=True) - DUMPED_RANGE).log_softmax(-1)
    # The median, since rounding can tip a router's choice at a single position.
    kl = (ours.exp() * (ours - theirs.log_softmax(-1))).sum(-1).median()
    return max(0.0, float(kl)) if kl.isfinite() else None  # rounding can take it below zero


def _disagreement(kl: float | None, tokens: Tensor, ours: list[int]) -> str | None:
    if kl is None:
        return "its logits aren't finite"
    if kl > MOST_KL:
        return f"its logits are at a KL of {kl:.2g} from ours"
    theirs = tokens.tolist()
    # It may put a start token first.
    if theirs != ours[:LENGTH] and theirs[1:] != ours[: LENGTH - 1]:
        return "it splits text into other tokens than the model's tokenizer does"
    return None
