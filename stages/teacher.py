"""Store what the original model's layers put out for the distillation's windows."""

import torch

from gsqflow.activations.stream import Stream
from gsqflow.device import block_precision, passes, windows_per_round
from gsqflow.planning.graph.distill import TeacherSettings
from gsqflow.planning.graph.result_files import teacher_array
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def run(settings: TeacherSettings, io: JobIO) -> Metrics:
    model, tokens = io.model(), io.inputs["tokens"].open()
    (count, length), layers = tokens.shape("tokens"), range(len(model.blocks))
    shape, dtype = (count, length, model.width), io.runtime.activation_type(model.weight_type)
    streams = {
        layer: Stream.create(io.folder / teacher_array(layer), shape, dtype, io.device)
        for layer in (layers if settings.all_layers else layers[-1:])
    }
    size = windows_per_round(length, model.width, io.device)
    for start in range(0, count, size):
        windows = range(start, min(start + size, count))
        batches = model.embed_in_batches(tokens.read("tokens", windows).long())
        for layer in layers:
            with block_precision(io.device):
                model.advance(batches, range(layer, layer + 1))
            if layer in streams:
                with streams[layer].writing():
                    for taken, states in zip(
                        passes(windows, length, io.device), batches, strict=True
                    ):
                        streams[layer].write(
                            taken, states.hidden, f"Layer {layer}'s original output"
                        )
            io.report(start * len(layers) + len(windows) * (layer + 1), count * len(layers))
        del batches
    return {"windows": count, "layers": len(streams)}
