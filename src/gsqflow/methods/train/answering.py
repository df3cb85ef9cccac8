"""Greedy replies to questions, after the model's latent thoughts."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from gsqflow.methods.train.rows import Batch, Encoder, Row
from gsqflow.models.building import cache_argument
from gsqflow.models.sources.tokenizer import end_tokens
from gsqflow.process_group import SINGLE_PROCESS, ProcessGroup


@torch.no_grad()
def replies(
    model: Any,
    encoder: Encoder,
    questions: Sequence[str],
    length: int,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> list[str]:
    """Return a reply to each question, up to an end token or to `length` tokens in all."""
    prompts, ends = encoder.prompts(questions), end_tokens(encoder.tokenizer)
    limit = length + len(encoder.reasoning.thoughts)
    device = model.get_input_embeddings().weight.device
    batch = Batch.of([Row(prompt, prompt, len(prompt)) for prompt in prompts], device)
    tokens, mask = batch.tokens, batch.mask
    cache = {cache_argument(model): DynamicCache(config=model.config)}
    written: list[list[int]] = [[] for _ in prompts]
    writing = set(range(len(prompts)))
    while process_group.any(bool(writing))[0]:
        positions = (mask.cumsum(1) - 1).clamp(0, limit - 1)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        output = model(**inputs, **cache, use_cache=True, logits_to_keep=1)
        tokens, mask = output.logits.argmax(-1), torch.nn.functional.pad(mask, (0, 1), value=1)
        for row, token in enumerate(tokens[:, 0].tolist()):
            if row in writing and token not in ends:
                written[row].append(token)
            if token in ends or len(prompts[row]) + len(written[row]) >= limit:
                writing.discard(row)
    return [encoder.tokenizer.decode(reply, skip_special_tokens=True) for reply in written]
