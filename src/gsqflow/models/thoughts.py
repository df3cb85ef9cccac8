"""Latent thoughts: a latent token's embedding is the last hidden state of the position before."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from gsqflow.models.building import cache_argument
from gsqflow.models.reasoning import Reasoning

# Arguments with a value for each new token. The attention mask also covers the cached ones.
BY_POSITION = ("position_ids", "cache_position", "token_type_ids")


def latent_places(tokens: Tensor, latent: int) -> Tensor:
    """Return a mask of the latent tokens, other than at position 0, which has nothing before it."""
    places = tokens == latent
    places[:, 0] = False
    return places


def embedded_as(model: Any, places: Tensor, thoughts: Tensor) -> AbstractContextManager[object]:
    """Have the model take `thoughts` for the embeddings at the marked places."""

    def replace(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
        return torch.where(places.unsqueeze(-1), thoughts.to(embeddings.dtype), embeddings)

    return model.get_input_embeddings().register_forward_hook(replace)


def thinking_forward(model: Any, latent: int) -> Callable[..., Any]:
    """Return a `forward` that takes a further pass from each latent token on, with one cache.

    Rows whose latents are lined up share their passes. Gradients flow through all of them.
    """
    forward, cache = model.forward, cache_argument(model)

    @wraps(forward)  # `generate` goes by its signature
    def in_passes(input_ids: Tensor | None = None, **options: Any) -> Any:
        if input_ids is None or not (places := latent_places(input_ids, latent)).any():
            return forward(input_ids=input_ids, **options)
        length, labels = input_ids.shape[1], options.pop("labels", None)
        if options.get(cache) is None and options.get("past_key_values") is None:
            options[cache] = DynamicCache(config=model.config)
        hidden: list[Tensor] = []
        logits: list[Tensor] = []

        def record(_head: Any, inputs: tuple[Tensor, ...]) -> None:
            hidden.append(inputs[0][:, -1:])

        cuts = [0, *places.any(0).nonzero()[:, 0].tolist(), length]
        with model.get_output_embeddings().register_forward_pre_hook(record):
            for start, stop in pairwise(cuts):
                arguments = _within(options, start, stop, length) | {"use_cache": True}
                thought = hidden[-1] if hidden else torch.zeros((), device=input_ids.device)
                with embedded_as(model, places[:, start:stop], thought):
                    output = forward(input_ids=input_ids[:, start:stop], **arguments)
                logits.append(output.logits)
        output.logits = torch.cat(logits, dim=1)[:, -options.get("logits_to_keep", 0) :]
        if labels is not None:
            loss = model.loss_function(output.logits, labels, output.logits.shape[-1])
            return type(output)(loss=loss, **output)
        return output

    return in_passes


def _within(options: dict[str, Any], start: int, stop: int, length: int) -> dict[str, Any]:
    """Return the arguments for a stretch of the new tokens."""
    sliced = {n: options[n][..., start:stop] for n in BY_POSITION if options.get(n) is not None}
    if (mask := options.get("attention_mask")) is not None:
        sliced["attention_mask"] = mask[:, : mask.shape[1] - length + stop]
    return options | sliced


def make_thinking(model: Any, reasoning: Reasoning) -> None:
    """Have a transformers model think, and have `generate` put the thoughts behind a prompt."""
    if (latent := reasoning.latent_token) is None:
        return
    model.forward, generate = thinking_forward(model, latent), model.generate

    @wraps(generate)
    def after_thoughts(inputs: Tensor | None = None, *arguments: Any, **options: Any) -> Any:
        prompts = options.pop("input_ids", None) if inputs is None else inputs
        if prompts is not None and latent not in prompts:
            thoughts = prompts.new_tensor(reasoning.thoughts).expand(len(prompts), -1)
            prompts = torch.cat([prompts, thoughts], dim=1)
            for name, value in (("attention_mask", 1), ("token_type_ids", 0)):
                if options.get(name) is not None:
                    further = (0, thoughts.shape[1])
                    options[name] = torch.nn.functional.pad(options[name], further, value=value)
        return generate(prompts, *arguments, **options)

    model.generate = after_thoughts
