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
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit
from gsqflow.methods.gsq.trainer import BlockTrainer
from gsqflow.seeds import derive_seed
from gsqflow.training.layer import LayerProblem, Outcome, train_and_keep_best
from gsqflow.training.objectives.base import Objective
from gsqflow.training.runtime import Runtime
from gsqflow.training.tuning import Tuning


def train_codes(
    problem: LayerProblem[QuantizedWeight],
    formats: Mapping[str, CodeFormat],
    rates: Mapping[str, tuple[float, float]],
    load_unrounded: Callable[[], Mapping[str, Tensor]],
    gumbel: Gumbel,
    seed: int,
    runtime: Runtime,
) -> Outcome[QuantizedWeight]:
    """Train on the windows before the held-out ones, and keep the result if it is better.

    `rates` holds each linear's learning rates, for its logits and for its scales. GPTQ's unrounded
    values are loaded late, so that they are held only while the logits are made.
    """

    def linear_init(name: str, unrounded: Mapping[str, Tensor]) -> LinearInit:
        logit_lr, scale_lr = rates[name]
        return LinearInit(
            unrounded=Unrounded.from_tensors(unrounded, name),
            grid=formats[name].grid,
            logit_lr=logit_lr,
            scale_lr=scale_lr,
            prior=Prior(
                random=gumbel.logits == "paper",
                shifts=gumbel.shifts,
                factored=gumbel.ternary == "mask_and_sign",
                seed=derive_seed(seed, "logits", name),
            ),
            relative=gumbel.scale_steps == "relative",
            signed=formats[name].signed,
            biases=formats[name].TRAINS_BIASES,
        )

    def make_trainer(
        initial: QuantizedBlock[QuantizedWeight], objective: Objective, tuning: Tuning
    ) -> BlockTrainer:
        unrounded = load_unrounded()
        linears = {name: linear_init(name, unrounded) for name in initial.linears}
        engine = Engine(
            fused=runtime.fused,
            graphs=tuning.graphs,
            state=getattr(torch, gumbel.state),
            weights=matmul_type(runtime.device),
            process_group=runtime.process_group,
        )
        return BlockTrainer(initial, linears, objective, tuning.schedule, engine)

    return train_and_keep_best(problem, make_trainer, gumbel, seed, runtime)
