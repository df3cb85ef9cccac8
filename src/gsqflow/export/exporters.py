"""The exporter of each declared export."""

from gsqflow.export.declarations import DENSE, GGUF, HF, Export
from gsqflow.export.dense import DenseExporter
from gsqflow.export.gguf_file import GgufExporter, GgufOptions
from gsqflow.export.hf import HfExporter
from gsqflow.export.interface import Exporter


def exporter_of(export: Export, gguf: GgufOptions) -> Exporter:
    return {HF: HfExporter(), GGUF: GgufExporter(gguf), DENSE: DenseExporter()}[export]
