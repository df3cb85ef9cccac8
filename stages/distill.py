"""Train the packed layers together against the original model, and write them anew."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsqflow.activations.stream import Stream
from gsqflow.config.distill import Losses
from gsqflow.formats.block import modules_with
from gsqflow.formats.lookup import code_grid
from gsqflow.formats.packing import CODES
from gsqflow.methods.distill.layers import Chain, Layer, original_layer
from gsqflow.methods.distill.trainer import DistillationData, Distiller, LiveTeacher, Teacher
from gsqflow.methods.distill.weights import LayerWeights
from gsqflow.models.block_model import BlockModel
from gsqflow.planning.graph.distill import DistillSettings
from gsqflow.planning.graph.result_files import LOSSES, PACKED, distilled_folder, teacher_array
from gsqflow.portions import usual_micro_batch
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.inputs import Input
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: DistillSettings, io: JobIO) -> Metrics:
    original, runtime = io.model(), io.runtime
    # What isn't trained is as the export will have it.
    model = io.quantized_model() if io.several("tables") or io.init_gguf.file else original
    packs = dict(zip((layer.layer for layer in settings.layers), io.several("packs"), strict=True))
    layers = (student_layer(settings, io, model, n, packs.get(n)) for n in range(len(model.blocks)))
    student = Chain(layers, runtime.process_group, io.device)
    data = distillation_data(settings, io, original)

    distiller = Distiller(student, model, original, data, settings.distill, runtime)
    metrics = distiller.distill()
    if metrics["kept"] == "distilled":
        write_layers(io, student, packs)
    io.save(LOSSES, distiller.state.curves())
    return metrics


def student_layer(
    settings: DistillSettings, io: JobIO, model: BlockModel, number: int, pack: Input | None
) -> Layer:
    if pack is None:
        return original_layer(model, number, io.runtime.activation_checkpointing)
    stored = {key: tensor for name in pack.record.files for key, tensor in pack.load(name).items()}
    (planned,) = (layer for layer in settings.layers if layer.layer == number)
    schemes = planned.schemes(io.allocation)
    module = experts.local_name if (experts := model.experts(number)) else None
    grids = {n: code_grid(schemes.of_packed(n, module)) for n in modules_with(stored, CODES)}
    return Layer(
        model,
        number,
        stored,
        LayerWeights(stored, grids, schemes.quant.sign_gradient),
        train_codes=settings.distill.train == "codes",
        recompute=io.runtime.activation_checkpointing,
        seed=derive_seed(settings.calibration.seed, "distill", "latents", number),
    )


def distillation_data(
    settings: DistillSettings, io: JobIO, original: BlockModel
) -> DistillationData:
    tokens = io.inputs["tokens"].open()
    count, length = tokens.shape("tokens")
    # The last windows are calibration's held-out ones. Before them come any of the distillation's
    # own text, which only the record can tell, since stored tokens may have none.
    own_held_out = io.inputs["tokens"].record.settings.get("own_held_out", 0)

    def read(windows: Sequence[int]) -> Tensor:
        rows = (tokens.read("tokens", range(n, n + 1), io.device) for n in windows)
        return torch.cat(list(rows)).long()

    return DistillationData(
        tokens=read,
        teacher=teacher_of(settings.distill.losses, io, original),
        held_out=range(count - own_held_out - settings.calibration.held_out, count),
        micro_batch=io.runtime.micro_batch or usual_micro_batch(io.device.type, length),
        seed=derive_seed(settings.calibration.seed, "distill"),
    )


def teacher_of(losses: Losses, io: JobIO, model: BlockModel) -> Teacher:
    if not losses.needs_teacher:
        return lambda *_: []
    if "teacher" not in io.inputs:
        return LiveTeacher(model, bool(losses.hidden), io.runtime)
    paths = (io.inputs["teacher"].folder / teacher_array(n) for n in range(len(model.blocks)))
    streams = [Stream(path, io.device) for path in paths if path.exists()]
    return lambda windows, _: [stream.read(windows) for stream in streams]


def write_layers(io: JobIO, student: Chain, packs: dict[int, Input]) -> None:
    """Write the tensors that take the place of the packed ones."""
    for number in packs:
        layer = student.layers[number]
        assert isinstance(layer, Layer)
        io.save(f"{distilled_folder(number)}/{PACKED}", layer.trained())
