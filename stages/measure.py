"""Estimate what each GGUF type, or each width, would add to the KL in each matrix of the model."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from gsqflow.config.schema import HEAD, PER_LAYER, TABLES
from gsqflow.config.values import ROW
from gsqflow.export.packed import table_keys
from gsqflow.files import write_json
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.lookup import code_format, gguf_format
from gsqflow.formats.table import types_for
from gsqflow.methods.allocation.measuring import Measurer
from gsqflow.methods.gptq.solver import Solver
from gsqflow.planning.graph.allocation import COSTS_FORMAT, MeasureSettings
from gsqflow.planning.graph.result_files import COSTS
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: MeasureSettings, io: JobIO) -> Metrics:
    model, tokens = io.model(), io.inputs["tokens"].tokens()[: settings.hessian.sequences]
    names = [*([HEAD] if settings.tied else TABLES), *([PER_LAYER] if settings.per_layer else [])]
    keys = {name: table_keys(model, name, settings.tied)[0] for name in names}
    measurer = Measurer(
        model=model,
        tokens=tokens,
        formats_for=partial(candidates, settings, model.weight_type),
        solver=Solver(settings.gptq, io.runtime.fused),
        weighted=settings.hessian.weighted,
        shares=io.shares,
        output_costs=io.output_costs,
        stored_type=io.runtime.activation_type(model.weight_type),
        seed=derive_seed(settings.calibration.seed, "measure"),
        report=io.report,
    )
    with TemporaryDirectory(dir=io.folder) as folder:
        measured = measurer.measure(keys, Path(folder))
    costs = {"format": COSTS_FORMAT, "tables": measured.tables, "layers": measured.layers}
    write_json(io.folder / COSTS, costs)
    return {"tokens": tokens.numel()}


def candidates(
    settings: MeasureSettings, dtype: torch.dtype, width: int, divisor: int
) -> dict[str, CodeFormat]:
    if not settings.widths:
        return {name: gguf_format(name) for name in types_for(divisor)}
    formats = {}
    for choice in settings.widths:
        scheme = settings.quant.with_bits(choice)
        if divisor % scheme.group_within(divisor) == 0:
            formats[str(choice)] = code_format(scheme, width, dtype)
        elif isinstance(choice, int) and scheme.scales != "affine":
            # A matrix that the usual groups don't fit has groups of its own, or is left out.
            formats[str(choice)] = code_format(scheme.model_copy(update={"group_size": ROW}), width)
    return formats
