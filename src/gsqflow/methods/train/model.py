"""The model while it is trained, and the folder that it is then written to."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.methods.train.rows import Encoder
from gsqflow.models.block_model import find_blocks
from gsqflow.models.building import build_empty, dense_values
from gsqflow.models.gpu_attention import fused_attention
from gsqflow.models.reasoning import KEY, LATENT_TOKENS, Reasoning
from gsqflow.models.shape import dtype_name, write_model_config
from gsqflow.models.sources.model_files import carried_files
from gsqflow.models.thoughts import thinking_forward
from gsqflow.training.runtime import Runtime
from gsqflow.training.whole_model import sharding, whole


@torch.no_grad()
def add_latent_tokens(model: Any, tokenizer: Any) -> None:
    """Add the latent tokens as copies of a prompt's last one, after which the model reasons."""
    like = Encoder(tokenizer, Reasoning()).prompts(["?"])[0][-1]
    rows = model.get_input_embeddings().num_embeddings
    tokenizer.add_tokens(list(LATENT_TOKENS), special_tokens=True)
    numbers, grown = tokenizer.convert_tokens_to_ids(list(LATENT_TOKENS)), rows + len(LATENT_TOKENS)
    if max(numbers) >= grown:
        raise GsqflowError(
            f"The tokenizer has more tokens than the embedding's {rows} rows, so the latent "
            "tokens have no place. Resize the embedding."
        )
    model.resize_token_embeddings(grown, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[[*range(rows, grown), *numbers]] = table.weight[like].clone()


def stored_type(source: Path) -> torch.dtype:
    """Return the type in which a model that is trained from `source` is written."""
    return getattr(torch, dtype_name(dense_values(source)))


def _with_fused_attention(
    forward: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    """Inside the block, so that it also holds when that runs again for its gradients."""
    with fused_attention(device):
        return forward(*args, **kwargs)


class TrainedModel:
    def __init__(self, model: Any, reasoning: Reasoning | None, runtime: Runtime) -> None:
        """Shard the model, and put it on its device. `reasoning` is None for plain text."""
        self._model, self._reasoning, self._process_group = model, reasoning, runtime.process_group
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        model.requires_grad_(True)
        if reasoning and reasoning.latent_token is not None:
            # Running a layer again would add to the cache again.
            model.forward = thinking_forward(model, reasoning.latent_token)
        elif runtime.activation_checkpointing and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        shard = sharding(runtime.process_group, runtime.device)
        for block in find_blocks(model, model.config.get_text_config().num_hidden_layers)[1]:
            block.forward = partial(_with_fused_attention, block.forward, runtime.device)
            shard(block)
        shard(model).to(runtime.device)
        # After a pass without gradients, FSDP leaves stale, gathered copies in their places.
        self._parameters = dict(model.named_parameters(remove_duplicate=False))

    def save(self, source: Path, target: Path, with_code: bool) -> None:
        """Write a folder like `source`. Every process must call this, and rank 0 writes."""
        values = dense_values(source)
        weights = self._gathered(stored_type(source))
        if not self._process_group.is_rank_zero:
            return
        # A new model writes its family's usual layout, such as one tensor for each expert.
        build_empty(source, with_code, all_towers=True).save_pretrained(target, state_dict=weights)
        rows = self._model.get_input_embeddings().num_embeddings
        (values.get("text_config") or values)["vocab_size"] = rows
        values.pop(KEY, None)
        values |= {KEY: self._reasoning.model_dump()} if self._reasoning else {}
        write_model_config(target, values)
        for path in carried_files(source, with_code):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)

    def _gathered(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the weights on rank 0. Tied ones stay one tensor, which is then stored once."""
        on_host: dict[Tensor, Tensor] = {}
        for parameter in dict.fromkeys(self._parameters.values()):
            gathered = whole(parameter.detach())
            if self._process_group.is_rank_zero:
                on_host[parameter] = gathered.to("cpu", dtype)
        stored = self._model.state_dict()
        buffers = {name: b.cpu() for name, b in self._model.named_buffers() if name in stored}
        return buffers | {name: on_host[p] for name, p in self._parameters.items() if p in on_host}
