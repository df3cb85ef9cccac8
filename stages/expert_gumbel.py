"""Train a shard of a layer's experts on their part of the router-weighted output."""

from functools import partial

from gsqflow.formats.lookup import code_format
from gsqflow.methods.gsq.layer import train_codes
from gsqflow.planning.graph.experts import ExpertGumbelSettings
from gsqflow.planning.graph.result_files import LOSSES, UNROUNDED, WEIGHTS
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.training.layer import LayerProblem
from gsqflow.training.objectives.experts import ExpertObjective


def run(settings: ExpertGumbelSettings, io: JobIO) -> Metrics:
    layer, numbers, text = settings.layer, range(*settings.experts), settings.calibration
    solved, experts = io.inputs["gptq"], io.model().experts(layer)
    assert experts
    initial, routed = solved.weights(), io.inputs["routed"].routed(io.shares())
    objective = partial(ExpertObjective, experts, numbers, routed)
    schemes = settings.solving.schemes(io.allocation)
    quants = {name: schemes.of_projection(experts.local_name, name) for name in initial.linears}
    outcome = train_codes(
        LayerProblem(layer, initial, objective, text.held_out_windows, text.length),
        formats={
            name: code_format(quants[name], stack.shape[-1])
            for name, stack in initial.linears.items()
        },
        rates={name: settings.rates(quant.bits) for name, quant in quants.items()},
        load_unrounded=partial(solved.load, UNROUNDED),
        gumbel=settings.gumbel,
        seed=derive_seed(text.seed, layer, "expert_gumbel", numbers.start),
        runtime=io.runtime,
    )
    io.save(WEIGHTS, outcome.block.tensors())
    io.save(LOSSES, outcome.curves)
    shard = {"module": experts.local_name, "tokens": solved.metrics["tokens"]}
    return outcome.metrics | shard
