"""Proof, before any training, that a model can be quantized block by block."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.models.block import Block, hidden_of
from gsqflow.models.block_model import BlockModel
from gsqflow.models.states import States

PROBE_SHAPE = (2, 16)
EXPERT_SLICES = 2  # both passes leave further experts out, which in a large model would take hours
TOLERANCE = 1e-3  # of a token's largest value


@torch.no_grad()
def check_replay(model: BlockModel) -> float:
    """Compare block-by-block replay with the model's own forward pass; return their distance.

    The model is of no further use, since it is left with only some of its experts.
    """
    generator = torch.Generator().manual_seed(0)
    # A latent token would split the model's own pass into several.
    plain = model.latent_token or model.config.vocab_size
    tokens = torch.randint(plain, PROBE_SHAPE, generator=generator)
    for experts in filter(None, map(model.experts, range(len(model.blocks)))):
        experts.check_complete()
        experts.slices = experts.slices[:EXPERT_SLICES]
    refusal = f"{model.config.model_type} models can't be run one block at a time"
    try:
        distances = _replay(model, tokens, *_reference_pass(model, tokens))
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        raise GsqflowError(f"{refusal}: {type(error).__name__}: {error}") from error
    for place, distance in distances.items():
        if not distance <= TOLERANCE:
            raise GsqflowError(f"{refusal}: {place} differ by {distance:.1%} from the model's own.")
    return max(distances.values())


def _reference_pass(model: BlockModel, tokens: Tensor) -> tuple[dict[int, Tensor], Tensor]:
    """Return each block's output and the logits, from the model's own code."""
    outputs: dict[int, Tensor] = {}

    def record(layer: int, _block: Any, _args: Any, output: Any) -> None:
        outputs[layer] = hidden_of(output).clone()

    with model.runnable(resident=0) as whole, ExitStack() as hooks:
        for layer, block in enumerate(model.blocks):
            hooks.enter_context(block.register_forward_hook(partial(record, layer)))
        return outputs, whole(input_ids=tokens.to(model.device), use_cache=False).logits


def _replay(
    model: BlockModel, tokens: Tensor, outputs: dict[int, Tensor], logits: Tensor
) -> dict[str, float]:
    """Run one block at a time, and return how far each output is from the reference pass.

    Each block starts from the reference's states, or rounding could tip a router's choice.
    """
    distances = {}
    with model.ends():
        _check_finite(model.model.named_parameters(), "The model")
        states = model.embed(tokens)
    for layer in range(len(model.blocks)):
        with model.block(layer) as block:
            _check_finite(block.module.named_parameters(), f"Layer {layer}")
            _check_linears_run_once(block, states)
            experts = block.experts
            read = partial(experts.read_finite, owner=f"Layer {layer}") if experts else None
            (actual,) = block.run([states], read_experts=read)
        if not outputs[layer].isfinite().all():
            raise GsqflowError(f"Layer {layer}'s output overflows to NaN or infinite values.")
        distances[f"layer {layer}'s outputs"] = _distance(actual.hidden, outputs[layer])
        states = states.after(layer, States(outputs[layer], actual.side))
    with model.head():
        return distances | {"the logits": _distance(model.logits(states.hidden), logits)}


def _distance(actual: Tensor, expected: Tensor) -> float:
    largest = expected.abs().amax(-1, keepdim=True).clamp_min(1e-12)
    return float(((actual - expected).abs() / largest).max())


def _check_finite(tensors: Iterable[tuple[str, Tensor]], owner: str) -> None:
    for name, tensor in tensors:
        # NaN spreads to both extremes, which are far quicker to find than `isfinite` is.
        if not tensor.is_meta and not torch.stack(tensor.aminmax()).isfinite().all():
            raise GsqflowError(f"{owner}'s {name} holds NaN or infinite values.")


def _check_linears_run_once(block: Block, states: States) -> None:
    with block.silencing(block.linears):
        calls = [name for names in block.trace(states)[1] for name in names]
    for name in block.linears:
        if calls.count(name) != 1:
            raise GsqflowError(
                f"Layer {block.layer}'s {name} runs {calls.count(name)} times in a forward pass; "
                "only linears that run once are supported."
            )
