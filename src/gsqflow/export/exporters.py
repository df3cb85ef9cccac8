"""The exporter of each declared export."""

from gsqflow.export.declarations import DENSE, GGUF, HF, MLX, Export
from gsqflow.export.dense import DenseExporter
from gsqflow.export.gguf_file import GgufExporter, GgufOptions
from gsqflow.export.hf import HfExporter
from gsqflow.export.interface import Exporter
from gsqflow.export.mlx import MlxExporter


def exporter_of(export: Export, gguf: GgufOptions) -> Exporter:
    folders = {HF: HfExporter(), MLX: MlxExporter(), DENSE: DenseExporter()}
    return GgufExporter(gguf) if export is GGUF else folders[export]
