"""What the scripts of the stages `embedding` and `head` share."""

from torch import Tensor

from gsqflow.export.packed import TABLE, table_keys, table_parameters
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.lookup import code_format
from gsqflow.methods.gptq.tables import quantize_table
from gsqflow.planning.graph.result_files import PACKED
from gsqflow.planning.graph.tables import TableSettings
from gsqflow.stage_io.io import JobIO, Metrics


def pack_table(name: str, hessian: Tensor | None, settings: TableSettings, io: JobIO) -> Metrics:
    model = io.model()
    scheme = settings.quant.stored_as(settings.choice or io.allocation.tables[name])
    assert scheme
    parameters = table_parameters(model, name, settings.tied)
    key = table_keys(model, name, settings.tied)[0]
    stored_as = code_format(scheme, model.checkpoint.shape(key)[1], model.checkpoint.dtype(key))
    weight = quantize_table(model, key, hessian, stored_as, settings.gptq, io.runtime)
    io.save(PACKED, QuantizedBlock({TABLE: weight}, {}).packed({TABLE: stored_as}))
    sizes = {"weights": weight.codes.numel(), "packed_bytes": stored_as.size(weight)}
    return {"scheme": scheme.model_dump(mode="json"), "parameters": parameters} | sizes
