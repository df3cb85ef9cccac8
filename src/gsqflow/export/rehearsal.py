"""Trying the exports and their scoring on a slice of the real model, before any layer is trained.

The slice has the embedding, the head and the first block, in which one linear is crudely rounded.
"""

from collections.abc import Iterable
from pathlib import Path

import torch

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Include
from gsqflow.config.schemes import Patterns, Schemes
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.scoring import score
from gsqflow.export.declarations import Export
from gsqflow.export.exporters import exporter_of
from gsqflow.export.gguf_file import GgufOptions
from gsqflow.export.packed import PackedLayer, PackedParts
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.lookup import code_format
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.models.block import find_linears
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU, Checkpoint, Overlay
from gsqflow.models.sources.tokenizer import load_tokenizer
from gsqflow.tensor_files import save_tensors

GROUP = 32
SCHEME = Quant(bits=4, group_size=GROUP, scale_type="float16")
WINDOWS = (1, 16)
MOST_KL = 1e-4  # between two readings of the same weights


@torch.no_grad()
def rehearse(model: BlockModel, exports: Iterable[Export], scratch: Path) -> None:
    """Refuse a model for which an export would fail, or would compute something else."""
    sliced = _reopened(model, model.checkpoint.only([*model.end_keys(), *model.block_keys(0)]))
    packed = PackedParts(sliced, _rounded_layers(sliced, scratch))
    expected = _reopened(model, packed.over(model.checkpoint))
    generator = torch.Generator().manual_seed(0)
    windows = torch.randint(model.config.vocab_size, WINDOWS, generator=generator)
    for export in exports:
        refusal = f"This model can't be exported as {export.name}"
        try:
            exported = _round_trip(export, model, packed, scratch / export.path)
            kl = score(exported, expected, windows, lambda *_: None, depth=1)["kl"]
        except OSError:
            raise
        except GsqflowError as error:
            raise GsqflowError(f"{error} {export.other_route}".rstrip()) from error
        except Exception as error:  # of a model's config, its tokenizer or its own code
            raise GsqflowError(f"{refusal}: {type(error).__name__}: {error}") from error
        if not kl <= MOST_KL:
            raise GsqflowError(
                f"{refusal}: a trial export of its first layer is at a KL of {kl:.2g} from the "
                "weights that went into it."
            )


def _round_trip(export: Export, model: BlockModel, sliced: PackedParts, path: Path) -> BlockModel:
    """Write the slice, and return the model as it is read from there."""
    exporter = exporter_of(export, GgufOptions(name="slice"))
    exporter.write(sliced, path)
    if export.is_folder:
        load_tokenizer(path, model.trust_remote_code)
    # Routed experts are too large to write, so they are still read from the source.
    written = exporter.read(path, model)
    added = {key: (written, key) for key in written.keys}
    weights = Overlay(model.checkpoint, sliced.original.checkpoint.keys, added)
    return _reopened(model, weights, path if export.is_folder else None)


def _reopened(model: BlockModel, weights: Checkpoint, folder: Path | None = None) -> BlockModel:
    opened = BlockModel(folder or model.folder, CPU, model.trust_remote_code, weights)
    if experts := opened.experts(0):
        experts.slices = experts.slices[:1]
    return opened


def _rounded_layers(sliced: BlockModel, scratch: Path) -> list[PackedLayer]:
    """Return none if no linear of the first block can be packed, as it then isn't in a run."""
    for name, linear in find_linears(sliced.blocks[0]).items():
        key = sliced.source_keys.get(f"{sliced.prefix(0)}{name}.weight")
        if key is None or linear.in_features % GROUP:
            continue
        groups = sliced.checkpoint.read(key).float().unflatten(1, (-1, GROUP))
        # With powers of two as scales, a dense export holds these weights exactly in any type.
        scales = (groups.abs().amax(-1) / 7).log2().ceil().clamp(-14, 12).exp2()
        codes = (groups / scales[..., None]).round().clamp(-8, 7).flatten(1)
        block = QuantizedBlock({name: QuantizedWeight(codes.to(torch.int8), scales.half())}, {})
        path = scratch / "packed.safetensors"
        save_tensors(path, block.packed({name: code_format(SCHEME, linear.in_features)}))
        schemes = Schemes(0, SCHEME, Patterns.model_construct(include=[Include(pattern=name)]))
        return [PackedLayer(sliced, schemes, Checkpoint([path]))]
    return []
