"""Store the first layer's inputs."""

import torch

from gsqflow.activations.sets import StateStream
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.store.layout import ORIGINAL, QUANTIZED
from gsqflow.tensor_files import TOKENS


@torch.no_grad()
def run(job: JobIO) -> Metrics:
    tokens = job.load("tokens", TOKENS)["tokens"].long()
    models = {ORIGINAL: job.model()}
    dtype = models[ORIGINAL].weight_type
    if job.start_file:  # whose embeddings are quantized too
        models[QUANTIZED] = job.model(checkpoint=job.start_file)
    for name, model in models.items():
        with model.ends():
            shape = (len(tokens), *model.embed(tokens[:1]).hidden.shape[1:])
            stream = StateStream.create(job.folder / name, shape, dtype, job.device)
            for sequences in stream.passes():
                states = model.embed(tokens[list(sequences)])
                stream.write_states(sequences, states, "The embedding")
                job.report(sequences[-1] + 1, len(tokens))
    return {"streams": len(models)}
