"""Store the first layer's inputs."""

import torch

from gsqflow.data.activations import Stream
from gsqflow.runner.context import Context, Figures
from gsqflow.store.layout import ORIGINAL
from gsqflow.tensor_files import TOKENS


@torch.no_grad()
def run(job: Context) -> Figures:
    tokens = job.load("tokens", TOKENS)["tokens"].long()
    model = job.model()
    dtype = model.stored_dtype(0, next(iter(dict(model.blocks[0].named_parameters()))))
    with model.ends():
        shape = (*tokens.shape, model.embed(tokens[:1]).shape[-1])
        stream = Stream.create(job.folder / ORIGINAL, shape, dtype, job.device)
        for sequences in stream.passes():
            stream.write(sequences, model.embed(tokens[list(sequences)]))
            job.report(sequences[-1] + 1, len(tokens))
    return {"streams": 1}
