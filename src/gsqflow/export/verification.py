"""Reading an export back, and comparing it with the packed layers."""

import torch
from torch import Tensor

from gsqflow.device import release_host_memory
from gsqflow.errors import GsqflowError
from gsqflow.export.packed import TABLE_WEIGHT, PackedParts
from gsqflow.formats.weight import SMALLEST_SCALE
from gsqflow.models.block_model import BlockModel

ROUNDING = 2.0**-7  # of a weight that is dequantized into bfloat16


def compare_with_packed(export: BlockModel, packed: PackedParts) -> None:
    """Compare every layer and table, as `gsqflow.load` and the evaluation read it."""
    for table in packed.tables:
        for key in table.replaced:
            _require_same(
                export.checkpoint.read(key), table.tensors.read(TABLE_WEIGHT), export, key
            )
    for layer in packed.layers:
        release_host_memory()
        where = f"Layer {layer.number}'s"
        for name in layer.other_keys:
            actual = export.checkpoint.read(export.source_key(layer.number, name))
            _require_same(actual, layer.tensors.read(name), export, f"{where} {name}")
        if layer.experts and (experts := export.experts(layer.number)):
            for numbers in experts.slices:
                for name, actual in experts.read_linears(numbers).items():
                    expected = layer.tensors.read(f"{name}.weight")
                    _require_same(actual, expected, export, f"{where} {name}")


def is_same(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(
        actual.float(), expected.float(), rtol=ROUNDING, atol=SMALLEST_SCALE
    )


def _require_same(actual: Tensor, expected: Tensor, export: BlockModel, name: str) -> None:
    if not is_same(actual, expected):
        raise GsqflowError(
            f"{name} in the new {export.folder.name}/ differs from the "
            "packed layer, so the export is discarded. The layers are kept."
        )
