"""What the scripts of the tables' stages share."""

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.export.packed import TABLE, table_keys, table_parameters
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.lookup import code_format
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.inverse_hessian import InverseHessian, KeptTogether
from gsqflow.methods.gptq.solver import Solver, gptq
from gsqflow.planning.graph.result_files import PACKED
from gsqflow.planning.graph.tables import TableSettings
from gsqflow.portions import PROFILES
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def pack_table(name: str, hessian: Tensor | None, settings: TableSettings, io: JobIO) -> Metrics:
    """Run GPTQ a few rows at a time. Without a `hessian`, all errors count the same."""
    model = io.model()
    scheme = settings.quant.stored_as(settings.choice or io.allocation.tables[name])
    assert scheme
    parameters = table_parameters(model, name, settings.tied)
    key = table_keys(model, name, settings.tied)[0]
    count, width = model.checkpoint.shape(key)
    stored_as = code_format(scheme, width, model.checkpoint.dtype(key))
    solver = Solver(settings.gptq, io.runtime.fused)
    if hessian is None:
        inverse = InverseHessian.identity(width, model.device)
    else:
        inverse = solver.invert(key, hessian, KeptTogether.of(stored_as))

    size, parts = max(1, PROFILES[model.device.type].table_weights // width), []
    for start in range(0, count, size):
        rows = model.read_rows(key, range(start, start + size))
        if not rows.isfinite().all():
            raise GsqflowError(f"{key} holds NaN or infinite values.")
        solved = gptq(rows, inverse, stored_as, solver).weight
        parts.append(QuantizedWeight(**{n: part.cpu() for n, part in solved.parts().items()}))
        io.report(start + len(rows), count)
    weight = QuantizedWeight.joined(parts)
    del parts  # a second copy of the table

    io.save(PACKED, QuantizedBlock({TABLE: weight}, {}).packed({TABLE: stored_as}))
    sizes = {"weights": weight.codes.numel(), "packed_bytes": stored_as.size(weight)}
    return {"scheme": scheme.model_dump(mode="json"), "parameters": parameters} | sizes
