"""Writing a model's equivalent as an ordinary transformers folder."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from torch import Tensor

from gsqflow.export.folder import entry_of, write_side_files
from gsqflow.export.writer import Entry, dense_entry, write_weights
from gsqflow.models.block_model import BlockModel
from gsqflow.models.rewrite.families import Width
from gsqflow.models.rewrite.rewriting import Rewrite
from gsqflow.models.rewrite.roles import is_kept
from gsqflow.models.rewrite.widths import rewritten_config
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.checkpoint import Checkpoint


def write_rewritten(
    model: BlockModel, widths: Collection[Width], windows: Tensor, target: Path
) -> None:
    """Write the model with column scales folded in, and with these of its odd widths padded.

    `windows` are the tokens on which its channels are measured.
    """
    rewrite = Rewrite(model, widths, windows)
    target.mkdir()
    write_weights(_entries(model.checkpoint, rewrite), target)
    write_side_files(model, rewritten_config(read_model_config(model.folder), widths), target)


def _entries(checkpoint: Checkpoint, rewrite: Rewrite) -> Iterator[Entry]:
    for key in checkpoint.keys:
        if key in rewrite.roles:
            read = partial(rewrite.read, key)
            yield dense_entry(key, checkpoint.dtype(key), rewrite.shape(key), read)
        elif is_kept(key, rewrite.family):
            for part in checkpoint.parts(key):
                dtype, read = checkpoint.stored[part].dtype, partial(rewrite.read_kept, part)
                yield Entry(part, dtype, rewrite.kept_shape(part), read)
        else:
            yield entry_of(key, checkpoint, key)
