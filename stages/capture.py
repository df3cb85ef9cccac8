"""Store the first layer's inputs: from the original embedding, and from any quantized one."""

import torch

from gsqflow.activations.arrays import ORIGINAL, QUANTIZED
from gsqflow.activations.sets import StateStream
from gsqflow.planning.graph.capture import CaptureSettings
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def run(settings: CaptureSettings, io: JobIO) -> Metrics:
    tokens = io.inputs["tokens"].tokens()
    models = {ORIGINAL: io.model()}
    dtype = io.runtime.activation_type(models[ORIGINAL].weight_type)
    if settings.gguf or io.several("tables"):
        models[QUANTIZED] = io.quantized_model()
    for name, model in models.items():
        with model.ends():
            shape = (len(tokens), *model.embed(tokens[:1]).hidden.shape[1:])
            stream = StateStream.create(io.folder / name, shape, dtype, io.device, settings.in_int8)
            with stream.writing():
                for sequences in stream.passes():
                    states = model.embed(tokens[list(sequences)])
                    stream.write_states(sequences, states, "The embedding")
                    io.report(sequences[-1] + 1, len(tokens))
    return {"streams": len(models)}
