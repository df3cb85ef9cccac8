"""Distilling a whole model: training it, and keeping the step with the least held-out loss."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gsqflow.config.distill import Distill
from gsqflow.errors import GsqflowError
from gsqflow.methods.distill.layers import Chain, original_layer
from gsqflow.methods.distill.loss import DistillationLoss
from gsqflow.methods.distill.trainer import (
    DistillationData,
    Distiller,
    LiveTeacher,
    Teacher,
)
from gsqflow.methods.gsq.step import GumbelSchedule
from gsqflow.models.block_model import BlockModel
from gsqflow.training.loop import train
from gsqflow.training.runtime import Runtime
from gsqflow.training.whole_model import Diverged

logger = logging.getLogger("gsqflow.distill")


@dataclass(frozen=True)
class Distilled:
    improved: bool  # if so, the student is left as it was at its best
    metrics: dict[str, Any]
    curves: dict[str, Tensor]


def live_teacher(model: BlockModel, all_layers: bool, runtime: Runtime) -> Teacher:
    layers = (original_layer(model, number) for number in range(len(model.blocks)))
    return LiveTeacher(
        model.embed, Chain(layers, runtime.process_group, runtime.device), all_layers
    )


def distill(
    ends: BlockModel,
    original: BlockModel,
    student: Chain,
    data: DistillationData,
    settings: Distill,
    schedule: GumbelSchedule,
    runtime: Runtime,
) -> Distilled:
    """The student has the embedding and the head of `ends`, which may be the original."""
    loss = DistillationLoss(ends.logits, original.logits, ends.config.vocab_size, settings.losses)
    trainer = Distiller(student, loss, data, settings, schedule, runtime.process_group)
    state = trainer.state
    rates = "distill.rate" + " or distill.code_rate" * (settings.train == "codes")
    try:
        with ExitStack() as held:
            for model in dict.fromkeys((ends, original)):
                held.enter_context(model.ends())
                model.narrow(model.model)
            train(trainer, runtime.supervisor, settings.validation_steps, trainer.validate)
            trainer.validate()
    except Diverged:
        if not state.steps_done:
            raise GsqflowError("The packed model's held-out loss isn't finite.") from None
        logger.warning("Distillation diverged by step %d. Lower %s.", state.steps_done, rates)

    step, best = trainer.best
    if step:
        trainer.return_to_best()
    else:
        logger.warning(
            "Distillation never lowered the held-out loss, so the packed layers are exported. "
            "Try a lower %s. If distill.data is another kind of text than data, mix the two.",
            rates,
        )
    metrics = {
        "packed_loss": float(state.validations[0, 1]),
        "distilled_loss": best,
        "best_step": step,
        "kept": "distilled" if step else "packed",
    }
    return Distilled(bool(step), metrics, state.curves())
