"""Measure the whole model's KL with one group of a layer's linears quantized, for each width."""

from dataclasses import replace

from gsqflow.config.groups import grouped
from gsqflow.methods.allocation.probing import Prober
from gsqflow.models.block import find_linears
from gsqflow.planning.graph.allocation import ProbeSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: ProbeSettings, io: JobIO) -> Metrics:
    model, layer, schemes = io.model(), settings.layer, settings.schemes(io.allocation)
    if settings.fixed:
        schemes = replace(schemes, quant=schemes.quant.model_copy(update={"bits": settings.fixed}))
    linears = find_linears(model.blocks[layer])
    groups = grouped(schemes.chosen(linears))
    metrics: Metrics = {
        group: {
            "weights": sum(linears[name].weight.numel() for name in names),
            "bits": schemes.fixed_bits(names, whole_layer=bool(settings.fixed)),
            "kl": {},
        }
        for group, names in groups.items()
    }
    if free := {g: schemes.chosen(names) for g, names in groups.items() if not metrics[g]["bits"]}:
        tokens, hessian = io.inputs["tokens"].tokens(), settings.hessian
        training = tokens[: hessian.sequences]
        held_out = tokens[settings.calibration.sequences :][: settings.windows]
        prober = Prober(
            model, layer, settings.candidates, settings.gptq, hessian.limit_outliers, io.runtime
        )
        for (group, bits), kl in prober.measure(free, training, held_out).items():
            metrics[group]["kl"][str(bits)] = kl
    return {"groups": metrics}
