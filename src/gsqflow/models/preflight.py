"""Proof, before any training, that a model can be quantized block by block."""

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.models.adapter import BlockModel
from gsqflow.models.block import Block, find_linears
from gsqflow.planning.checks import check_group_size

PROBE_SHAPE = (2, 16)
TOLERANCE = 1e-3  # of the largest logit


def check_structure(model: BlockModel, group_sizes: dict[int, int]) -> None:
    """Refuse layers whose matrices we can't quantize or export. Reads no weights."""
    family = model.config.model_type
    for layer, group_size in group_sizes.items():
        block = model.blocks[layer]
        linears = find_linears(block)
        for name, parameter in block.named_parameters():
            # A depthwise convolution is stored as [channels, 1, kernel], and stays as it is.
            is_matrix = parameter.ndim > 1 and parameter.shape[1] > 1
            if is_matrix and name.removesuffix(".weight") not in linears:
                raise GsqflowError(
                    f"{family} models are not supported: layer {layer} holds {name} outside a "
                    "plain linear, as mixtures of experts and GPT-2 do."
                )
        widths = {f"layer {layer}'s {name}": each.in_features for name, each in linears.items()}
        check_group_size(group_size, widths)


@torch.no_grad()
def check_replay(model: BlockModel) -> float:
    """Compare block-by-block replay with the model's own forward pass; return their distance."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, PROBE_SHAPE, generator=generator)
    with model.runnable(resident=False) as whole:
        expected = whole(input_ids=tokens.to(model.device), use_cache=False).logits
    refusal = f"{model.config.model_type} models can't be run one block at a time"
    try:
        actual = _replay(model, tokens)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise GsqflowError(f"{refusal}: {error}") from error
    distance = float((actual - expected).abs().max() / expected.abs().max())
    if not distance <= TOLERANCE:
        raise GsqflowError(f"{refusal}: the logits differ by {distance:.1%} from the model's own.")
    return distance


def _replay(model: BlockModel, tokens: Tensor) -> Tensor:
    with model.ends():
        _check_finite(model.model, "The model")
        hidden = model.embed(tokens)
    for layer in range(len(model.blocks)):
        with model.block(layer) as block:
            _check_finite(block.module, f"Layer {layer}")
            hidden, inputs = block.trace(hidden)
            _check_exportable(model, layer, block, [name for names in inputs for name in names])
    with model.ends():
        return model.logits(hidden)


def _check_finite(module: torch.nn.Module, owner: str) -> None:
    for name, parameter in module.named_parameters():
        if not parameter.is_meta and not parameter.isfinite().all():
            raise GsqflowError(f"{owner}'s {name} holds NaN or infinite values.")


def _check_exportable(model: BlockModel, layer: int, block: Block, calls: list[str]) -> None:
    for name in block.linears:
        if calls.count(name) != 1:
            raise GsqflowError(
                f"Layer {layer}'s {name} runs {calls.count(name)} times in a forward pass; "
                "only linears that run once are supported."
            )
    for name in [*(f"{linear}.weight" for linear in block.linears), *block.norms]:
        model.stored_dtype(layer, name)
