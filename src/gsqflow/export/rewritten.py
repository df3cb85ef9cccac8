"""Writing the folder of a model's padded equivalent."""

from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from gsqflow.export.folder import write_side_files
from gsqflow.models.block_model import BlockModel
from gsqflow.models.rewrite.checkpoint import SPLITS
from gsqflow.models.rewrite.families import Width
from gsqflow.models.rewrite.rewriting import Rewrite
from gsqflow.models.rewrite.widths import PADDED_KEY, rewritten_config
from gsqflow.models.shape import read_model_config
from gsqflow.tensor_files import save_tensors


def write_rewritten(
    model: BlockModel, widths: Collection[Width], windows: Tensor, target: Path
) -> None:
    """Write what `RewrittenCheckpoint` needs. The channels are measured on the `windows`."""
    target.mkdir()
    save_tensors(target / SPLITS, Rewrite(model, widths, {}).costliest_channels(windows))
    config = rewritten_config(read_model_config(model.folder), widths)
    write_side_files(model, config | {PADDED_KEY: list(widths)}, target)
