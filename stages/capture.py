"""Store the first layer's inputs."""

import torch

from gsqflow.data.activations import StateStream
from gsqflow.models.block import find_linears
from gsqflow.runner.context import Context, Figures
from gsqflow.store.layout import ORIGINAL
from gsqflow.tensor_files import TOKENS


@torch.no_grad()
def run(job: Context) -> Figures:
    tokens = job.load("tokens", TOKENS)["tokens"].long()
    model = job.model()
    dtype = model.stored_dtype(0, f"{next(iter(find_linears(model.blocks[0])))}.weight")
    with model.ends():
        shape = (len(tokens), *model.embed(tokens[:1]).hidden.shape[1:])
        stream = StateStream.create(job.folder / ORIGINAL, shape, dtype, job.device)
        for sequences in stream.passes():
            stream.write_states(sequences, model.embed(tokens[list(sequences)]), "The embedding")
            job.report(sequences[-1] + 1, len(tokens))
    return {"streams": 1}
