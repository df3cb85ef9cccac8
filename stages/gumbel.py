"""Train a layer, and keep the result only if its held-out loss is below that of GPTQ."""

import logging
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gsqflow.device import block_precision
from gsqflow.errors import GsqflowError
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.grid import Grid
from gsqflow.quant.loss import NormalizedError
from gsqflow.quant.training import BlockTrainer, Objective, Schedule, mean_loss
from gsqflow.runner.checkpoints import Checkpoints
from gsqflow.runner.context import Context, Figures
from gsqflow.seeds import derive_seed
from gsqflow.tensor_files import LOSSES, UNROUNDED, WEIGHTS

logger = logging.getLogger("gsqflow.gumbel")

CHANNEL_SEQUENCES = 32  # enough to measure how loud each channel of the targets is


def run(job: Context) -> Figures:
    start = QuantizedBlock.from_tensors(job.load("gptq", WEIGHTS))
    activations, training = job.activations(), job.config.data.sequences
    with job.model().block(job.layer) as block:
        inputs, targets = activations.quantized, activations.targets(block)
        error = NormalizedError(
            map(targets.read, targets.passes(range(training)[:CHANNEL_SEQUENCES]))
        )

        def objective(parameters: dict[str, Tensor], batch: Sequence[int]) -> Iterator[Tensor]:
            for sequences in inputs.passes(batch):
                with block_precision(job.device):
                    outputs = block(inputs.read(sequences), parameters)
                yield error(outputs, targets.read(sequences)) * len(sequences) / len(batch)

        held_out = range(training, inputs.shape[0])
        gptq_loss = mean_loss(objective, start, held_out)
        if not math.isfinite(gptq_loss):
            raise GsqflowError(
                f"Layer {job.layer}'s output holds NaN or infinite values after GPTQ."
            )
        trained, losses, trained_loss = start, torch.zeros(0), math.nan
        if job.settings["steps"]:
            trained, losses = train(job, start, objective)
            trained_loss = mean_loss(objective, trained, held_out)
            if not math.isfinite(trained_loss):
                logger.warning("Training diverged, so the GPTQ result is kept. Lower the rates.")

    improved = trained_loss < gptq_loss
    job.save(WEIGHTS, (trained if improved else start).tensors())
    job.save(LOSSES, {"training_loss": losses})
    return {
        "gptq_loss": gptq_loss,
        "trained_loss": trained_loss if math.isfinite(trained_loss) else None,
        "kept": "trained" if improved else "gptq",
        "flipped_share": trained.flipped_share(start) if improved else 0.0,
    }


def train(
    job: Context, start: QuantizedBlock, objective: Objective
) -> tuple[QuantizedBlock, Tensor]:
    settings = dict(job.settings)
    grid, schedule = Grid(settings.pop("bits")), Schedule(**settings)
    seed = derive_seed(job.config.seed, job.layer, "gumbel")
    trainer = BlockTrainer(start, job.load("gptq", UNROUNDED), grid, schedule, seed)
    checkpoints = Checkpoints(job)
    if state := checkpoints.load():
        trainer.restore(state)
        logger.info("Resuming after step %d", trainer.steps_done)
    # A signal now ends in a checkpoint or, after the last step, in the finished result.
    job.signals.defer()
    while trainer.steps_done < schedule.steps:
        loss = trainer.step(objective, job.config.data.sequences)
        logger.info("Step %d of %d: loss %.6g", trainer.steps_done, schedule.steps, loss)
        job.report(trainer.steps_done, schedule.steps, loss)
        checkpoints.after_step(trainer.state())
    return trainer.result(), trainer.losses
