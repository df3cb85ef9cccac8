"""GSQ for one layer, one of its phases, or a shard of its experts."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gsqflow.config.recipe import Gumbel
from gsqflow.device import matmul_type
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import Unrounded
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gsq.logits import Prior
from gsqflow.methods.gsq.step import GumbelSchedule
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit
from gsqflow.methods.gsq.trainer import BlockTrainer
from gsqflow.seeds import derive_seed
from gsqflow.training.layer import LayerProblem, Outcome, train_and_keep_best
from gsqflow.training.objectives.base import Objective
from gsqflow.training.runtime import Runtime
from gsqflow.training.tuning import Tuning

Rates = tuple[float, float]  # of a linear's logits, and of its scales


def train_codes(
    problem: LayerProblem[QuantizedWeight],
    formats: Mapping[str, CodeFormat],
    rates: Mapping[str, Rates],
    load_unrounded: Callable[[], Mapping[str, Tensor]],
    gumbel: Gumbel,
    seed: int,
    runtime: Runtime,
) -> Outcome[QuantizedWeight]:
    """The training windows are those before the held-out ones.

    GPTQ's unrounded values are loaded late, so that they are held only while the logits are made.
    """
    assert gumbel.scale_rate
    schedule = GumbelSchedule(
        steps=gumbel.steps,
        batch=gumbel.batch,
        norm_rate=gumbel.scale_rate,
        sequences=problem.held_out.start,
        seed=seed,
        draws=gumbel.draws,
        decay=gumbel.decay,
        warmup=gumbel.warmup,
        clip=gumbel.clip,
        pool=gumbel.pool,
        kappa=gumbel.kappa,
        tau=gumbel.tau,
    )

    def linear_init(name: str, unrounded: Unrounded) -> LinearInit:
        prior = Prior(
            random=gumbel.logits == "paper",
            shifts=gumbel.shifts,
            factored=gumbel.ternary == "mask_and_sign",
            seed=derive_seed(seed, "logits", name),
        )
        own, relative = formats[name], gumbel.scale_steps == "relative"
        return LinearInit(unrounded, own.grid, *rates[name], prior, relative, own.signed)

    def make_trainer(objective: Objective, tuning: Tuning) -> BlockTrainer:
        unrounded, initial = load_unrounded(), problem.initial
        linears = {n: linear_init(n, Unrounded.from_tensors(unrounded, n)) for n in initial.linears}
        trained = initial if gumbel.train_norms else QuantizedBlock(initial.linears, {})
        state, weights = getattr(torch, gumbel.state), matmul_type(runtime.device)
        engine = Engine(runtime.fused, tuning.graphs, state, weights, runtime.process_group)
        return BlockTrainer(trained, linears, objective, schedule, engine)

    return train_and_keep_best(problem, make_trainer, schedule, gumbel.loss, runtime)
