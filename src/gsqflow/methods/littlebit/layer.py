"""LittleBit for one layer."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from gsqflow.activations.statistics import BlockStatistics
from gsqflow.config.recipe import Gumbel, Quant
from gsqflow.formats.binary_factors import Factors
from gsqflow.formats.block import QuantizedBlock
from gsqflow.methods.littlebit.factorization import factorize_weight
from gsqflow.methods.littlebit.trainer import FactorTrainer
from gsqflow.models.block import Block
from gsqflow.training.layer import LayerProblem, Outcome, train_and_keep_best
from gsqflow.training.runtime import Report, Runtime


@torch.no_grad()
def factorize_linears(
    block: Block, schemes: Mapping[str, Quant], statistics: BlockStatistics, report: Report
) -> dict[str, Factors]:
    """Return the factors that training starts from."""
    hessians, linears = statistics.tensors(block.layer), {}
    for names in statistics.shared_inputs:
        power = hessians[f"{names[0]}.hessian"].diagonal()
        for name in names:
            weight, scheme = block.linears[name].weight, schemes[name]
            rank = scheme.rank(name, *weight.shape)
            linears[name] = factorize_weight(weight, power, rank, scheme.paths)
            report(len(linears), len(schemes))
    return linears


def train_factors(
    problem: LayerProblem[Factors], gumbel: Gumbel, sign_gradient: str, seed: int, runtime: Runtime
) -> Outcome[Factors]:
    """Train a layer's factors, with the steps, learning rates and loss of the `gumbel` section."""
    make_trainer = partial(FactorTrainer, sign_gradient)
    # Each call swaps the linears' code, which a compiled block wouldn't follow.
    uncompiled = replace(runtime, cuda=runtime.cuda.model_copy(update={"compile": False}))
    outcome = train_and_keep_best(problem, make_trainer, gumbel, seed, uncompiled)
    hard = {name: factors.hardened() for name, factors in outcome.block.linears.items()}
    return replace(outcome, block=QuantizedBlock(hard, outcome.block.norms))
