"""Whether the file to refine was quantized from this very model, and not from a fine-tune of it.

Refining pulls a file toward the model, and so would undo a fine-tune. Rounding keeps the order of
the weights that share a scale, which any other change upsets. So does a better quantizer, such as
GPTQ, but it comes closer to the model than rounding does, whereas a fine-tune leads away.
"""

import math
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.scoring import score
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.table import TYPE_NAMES
from gsqflow.gguf.checkpoint import GgufCheckpoint, compared_as, portions
from gsqflow.gguf.header import TensorPlace
from gsqflow.log import logger
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU

SHARING_A_SCALE = 16  # consecutive weights, in every type
SLACK = 1 / 32  # of a step, by which the quantizer's copy of a weight may have differed
# A codebook keeps no order, and llama-quantize searches it heuristically. So its error may be this
# many times that of the nearest entries.
CODEBOOK_ERROR = 2.0
NOISY_KL = 1.25  # a file's KL over rounding's, by which so short a text may be off
WINDOW = 128
TEXT = """The harbour town grew up around a salt market, and its oldest streets still follow the
paths along which carts once came down from the hills. In 1874 a railway reached the coast. Trade
doubled within ten years, but the fishing fleet shrank, because young people found steadier work
in the warehouses.

Question: Why does ice float on water?
Answer: When water freezes, its molecules settle into an open lattice that takes up more room, so
ice is about nine percent less dense than the liquid around it.

def median(numbers):
    ordered = sorted(numbers)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

"You said you'd be back by noon," she called from the kitchen. He dropped his bag, shook the rain
from his coat, and wondered how much of the story she would believe.

A shop sells pens at 3 for $4.50. Since one pen costs 4.50 / 3 = 1.50 dollars, eight cost $12.

User: Can you help me write a short note to my landlord about a broken heater?
Assistant: Of course. Say when it stopped working, ask for a repair by a certain date, and keep a
copy of what you send.

Die Sitzung beginnt am Montag um neun Uhr. La réunion commence lundi à neuf heures. Patients who
took the drug recovered two days sooner on average, although the trial was too small to rule out
chance. The court held that the contract was void, and ordered the seller to return the deposit.
"""


class _RoundedModel(GgufCheckpoint):
    """The model's own weights, in the file's types and under its scales."""

    def read(self, key: str, rows: range | None = None, device: torch.device = CPU) -> Tensor:
        place, model = self.tensors_of(key)[0], self.original
        weight = model.checkpoint.read(model.table_key(key), device=device).float()
        if name := TYPE_NAMES.get(place.type_number):
            given, kind = self.read_quantized(key, device), gguf_format(name)
            for part in (slice(p.start, p.stop) for p in portions(*weight.shape)):
                weight[part] = kind.round_under(weight[part], given.rows(part)).dequantize()
        elif _is_unquantized(place):
            weight = weight.to(compared_as(place)).float()
        else:  # a type that gsqflow can't round to
            weight = super().read(key, device=device)
        return weight[rows.start : rows.stop] if rows else weight


@torch.no_grad()
def check_same_fine_tune(
    file: GgufCheckpoint, tokenizer: Any, report: Callable[[int, int], None]
) -> None:
    model = file.original
    rounded = _RoundedModel(file.path, model)
    if not (changed := [key for key in file.keys if not _is_rounded(file, rounded, key)]):
        return

    tokens = torch.tensor(tokenizer(TEXT).input_ids)
    length = min(WINDOW, len(tokens), model.config.max_position_embeddings)
    windows = tokens.unfold(0, length, length)
    theirs, ours = (
        score(BlockModel(model.folder, model.device, checkpoint=each), model, windows, report)["kl"]
        for each in (file, rounded)
    )
    logger.info("The file is at a KL of %.4g, and the model rounded alike at %.4g", theirs, ours)
    if theirs < ours:
        return
    if theirs < NOISY_KL * ours and _beats_rounding(file, rounded, changed, windows):
        return
    raise GsqflowError(
        f"init.gguf: {file.path} seems to be of another fine-tune, which refining would undo. "
        f"Its {changed[0]} isn't the model's, rounded. It is at a KL of {theirs:.3g} from the "
        f"model, of which rounding explains {ours:.3g}. Name the model that the file was made "
        "from, or quantize this one anew, without init.gguf."
    )


def _beats_rounding(
    file: GgufCheckpoint, rounded: _RoundedModel, changed: list[str], windows: Tensor
) -> bool:
    """Compare the outputs of the first changed linears, which make up for the least drift."""
    model = file.original

    def error_ratio(key: str, inputs: Tensor, weight: Tensor) -> float:
        weights = (each.read(key, device=model.device) for each in (file, rounded))
        theirs, ours = ((inputs @ (each - weight).T).norm() for each in weights)
        return float(theirs / ours)

    batches = model.embed_in_batches(windows)
    for layer in range(len(model.blocks)):
        with model.block(layer) as block:
            ratios = []
            for names, inputs in block.inputs(batches[0]).items():
                for name in names:
                    if (key := f"{model.prefix(layer)}{name}.weight") in changed:
                        ratios.append(error_ratio(key, inputs, block.weights[name]))
        if ratios:
            logger.info("The errors of layer %d's linears, over rounding's: %s", layer, ratios)
            return median(ratios) < 1
        model.advance(batches, range(layer, layer + 1))
    embedding, head = model.table_names
    if changed != [embedding if model.is_tied else head]:
        return False
    with model.head():
        inputs = model.head_inputs(batches[0].hidden)
        return error_ratio(changed[0], inputs, model.head_module.get_parameter("weight")) < 1


def _is_rounded(file: GgufCheckpoint, rounded: _RoundedModel, key: str) -> bool:
    place, model = file.tensors_of(key)[0], file.original
    ours, theirs = model.checkpoint.read(model.table_key(key)), file.read(key)
    if _is_unquantized(place):
        return torch.equal(theirs, ours.to(compared_as(place)).float())
    if _has_codebook(place):
        error, least = ((each - ours).norm() for each in (theirs, rounded.read(key)))
        logger.info("%s has %.2f times the error of rounding", key, error / least)
        return bool(error <= CODEBOOK_ERROR * least)
    for rows in portions(*ours.shape):
        weights, stored = (
            each[rows.start : rows.stop].to(model.device).float().view(-1, SHARING_A_SCALE)
            for each in (ours, theirs)
        )
        if (stored.gather(1, (weights + SLACK * stored).argsort(1)).diff() < 0).any():
            return False
    return True


def _is_unquantized(place: TensorPlace) -> bool:
    return place.size >= 2 * math.prod(place.shape)


def _has_codebook(place: TensorPlace) -> bool:
    name = TYPE_NAMES.get(place.type_number)
    return name is not None and gguf_format(name).grid.vector > 1
