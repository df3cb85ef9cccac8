"""Rounding a base file's tensor that no job has calibrated, a few rows at a time."""

from collections.abc import Iterator

from gsqflow.config.recipe import Gptq
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.table import TYPES
from gsqflow.gguf.assembly import FileTensor
from gsqflow.gguf.carried import finite_values
from gsqflow.gguf.checkpoint import portions
from gsqflow.gguf.header import TensorPlace
from gsqflow.methods.gptq.inverse_hessian import InverseHessian
from gsqflow.methods.gptq.solver import Solver, gptq
from gsqflow.models.sources.checkpoint import CPU


def rounded_tensor(place: TensorPlace, type_name: str) -> FileTensor:
    kind, weight_format, width = TYPES[type_name], gguf_format(type_name), place.shape[-1]

    def read() -> Iterator[bytes]:
        inverse, solver = InverseHessian.identity(width, CPU), Solver(Gptq())
        for rows in portions(place.rows, width):
            solved = gptq(finite_values(place, rows), inverse, weight_format, solver)
            yield weight_format.encode(solved.weight).numpy().tobytes()

    return FileTensor(kind.number, place.shape, kind.bytes_for(place.rows * width), read)
