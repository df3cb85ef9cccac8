"""Train the packed layers together against the original model, and write them anew."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from gsqflow.activations.stream import Stream
from gsqflow.device import TOKENS_PER_PASS
from gsqflow.errors import GsqflowError
from gsqflow.formats.block import modules_with
from gsqflow.formats.grid import Grid
from gsqflow.formats.packing import PACKED
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.distill.layers import Chain, Layer
from gsqflow.methods.distill.loss import DistillationLoss
from gsqflow.methods.distill.trainer import DistillationData, Distiller, Diverged, Teacher
from gsqflow.methods.distill.weights import LayerWeights
from gsqflow.models.adapter import BlockModel
from gsqflow.models.states import States
from gsqflow.pipeline.choice import scheme_of_linear
from gsqflow.seeds import derive_seed
from gsqflow.store.layout import LOSSES, distilled_folder, teacher_array
from gsqflow.training.loop import take_steps
from gsqflow.training.schedule import Schedule

logger = logging.getLogger("gsqflow.distill")


def run(job: JobIO) -> Metrics:
    settings, model = job.config.distill, job.model()
    layers = (student_layer(job, model, number) for number in range(len(model.blocks)))
    student, tokens = Chain(layers, job.process_group, job.device), job.pack("tokens")
    count, length = tokens.shape("tokens")
    training = count - job.config.data.held_out

    def read(windows: Sequence[int]) -> Tensor:
        rows = (tokens.read("tokens", range(n, n + 1), job.device) for n in windows)
        return torch.cat(list(rows)).long()

    size = settings.micro_batch or max(1, TOKENS_PER_PASS[job.device.type] // 4 // length)
    data = DistillationData(read, model.embed, teacher_of(job, model), range(training, count), size)
    schedule = Schedule(
        steps=settings.steps,
        batch=settings.batch,
        norm_rate=job.settings["rate"],
        kappa=job.config.gumbel.kappa,
        tau=job.config.gumbel.tau,
        sequences=training,
        seed=derive_seed(job.config.seed, "distill"),
    )
    loss = DistillationLoss(model.logits, model.config.vocab_size, settings.losses)
    trainer = Distiller(student, loss, data, settings, schedule, job.process_group)
    rates = "distill.rate" + " or distill.code_rate" * (settings.train == "codes")
    try:
        with model.ends():
            take_steps(job, trainer, settings.validation_steps, trainer.validate)
            trainer.validate()
    except Diverged:
        if not trainer.steps_done:
            raise GsqflowError("The packed model's held-out loss isn't finite.") from None
        logger.warning("Distillation diverged by step %d. Lower %s.", trainer.steps_done, rates)

    (step, best), start = trainer.best, float(trainer.validations[0, 1])
    if step:
        trainer.return_to_best()
        write_layers(job, student)
    else:
        logger.warning(
            "Distillation never lowered the held-out loss, so the packed layers are exported. "
            "Try a lower %s.",
            rates,
        )
    losses = trainer.losses[: trainer.steps_done]
    job.save(LOSSES, {"training_loss": losses, "held_out_loss": trainer.validations})
    kept = "distilled" if step else "packed"
    return {"packed_loss": start, "distilled_loss": best, "best_step": step, "kept": kept}


def student_layer(job: JobIO, model: BlockModel, number: int) -> Layer:
    settings = job.config.distill
    stored: dict[str, Tensor] = {}
    if str(number) in job.job.reads:
        for name in job.record(str(number)).files:
            stored |= job.load(str(number), name)
    grids = {
        name: Grid(scheme_of_linear(job.config, job.spec.model.shape, number, name).bits)
        for name in modules_with(stored, PACKED)
    }
    weights = LayerWeights(stored, grids, job.config.recipe(number).quant.sign_gradient)
    codes, recompute = settings.train == "codes", settings.activation_checkpointing
    seed = derive_seed(job.config.seed, "distill", "latents", number)
    return Layer(model, number, stored, weights, codes, recompute, seed)


def teacher_of(job: JobIO, model: BlockModel) -> Teacher:
    losses, numbers = job.config.distill.losses, range(len(model.blocks))
    if not losses.needs_teacher:
        return lambda *_: []
    if "teacher" in job.job.reads:
        paths = (job.input("teacher") / teacher_array(number) for number in numbers)
        streams = [Stream(path, job.device) for path in paths if path.exists()]
        return lambda windows, _: [stream.read(windows) for stream in streams]
    layers = (Layer(model, number, {}, LayerWeights({}, {}, "")) for number in numbers)
    original = Chain(layers, job.process_group, job.device)

    def teach(_: Sequence[int], states: States) -> list[Tensor]:
        return original(states.hidden, states.side, None, bool(losses.hidden))

    return teach


def write_layers(job: JobIO, student: Chain) -> None:
    """Write each layer in the files that its `pack` has."""
    for layer in student.layers:
        assert isinstance(layer, Layer)
        if (role := str(layer.number)) in job.job.reads:
            tensors, stored = layer.packed(), job.pack(role).stored
            for name in job.record(role).files:
                own = {key: tensors[key] for key in stored if stored[key].path.name == name}
                job.save(f"{distilled_folder(layer.number)}/{name}", own)
