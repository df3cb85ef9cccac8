"""Which widths are padded to whole blocks, so that the small GGUF types fit their rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from pydantic import BaseModel

from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF, exports_of
from gsqflow.models.rewrite.families import Width
from gsqflow.models.rewrite.widths import can_rewrite, odd_widths, rewritten_config
from gsqflow.models.shape import ModelShape, multi_token_layers, read_model_config, shape_of
from gsqflow.models.sources.listing import Listed, listed_tensors
from gsqflow.planning.resolve.contents import Contents, contents_of
from gsqflow.planning.resolve.distortion import least_distortion
from gsqflow.planning.resolve.gguf_plan import settle_formats
from gsqflow.planning.resolve.size_range import SizeRange, size_range, stored_matrices
from gsqflow.planning.resolve.size_target import size_in_bytes, with_size

Widths = dict[Width, tuple[int, int]]  # each as it is, and once it is padded
WORTHWHILE = 0.95  # the most that a further padded width may leave of the estimated error
LABELS = {
    "hidden": "hidden width",
    "mlp": "MLP's width",
    "experts": "experts' width",
    "shared_experts": "shared experts' width",
}


class Rewriting(BaseModel):
    """What the stage `rewrite` does to a model."""

    widths: Widths
    original: ModelShape
    is_needed: bool = False  # whether the size, or the stated types, are out of reach without it


@dataclass(frozen=True)
class Candidate:
    """One choice of widths for a size."""

    widths: Widths
    sizes: SizeRange
    distortion: float | None  # None if the size is out of its reach


def described(widths: Widths) -> str:
    pairs = (f"the {LABELS[name]} from {old:,} to {new:,}" for name, (old, new) in widths.items())
    return " and ".join(pairs)


def rewrite_obstacle(config: Config, shape: ModelShape, folder: Path) -> str | None:
    if config.sole_export != GGUF.name:
        return "it is for a run that exports gguf, and neither hf nor mlx"
    if config.gguf.base or config.init_gguf:
        return "gguf.base and init.gguf name files of the model as it is"
    if not can_rewrite(read_model_config(folder)):
        return f"gsqflow can't prove a rewrite of {shape.text_family} models"
    return None


def paddable_widths(config: Config, shape: ModelShape, folder: Path) -> Widths:
    widths = odd_widths(read_model_config(folder))
    if config.gguf.projector or shape.latents:  # which write to the residual stream as it is
        widths.pop("hidden", None)
    return widths


def stated_widths(
    names: Sequence[Width], config: Config, shape: ModelShape, folder: Path
) -> Widths:
    if obstacle := rewrite_obstacle(config, shape, folder):
        raise GsqflowError(f"rewrite: {obstacle}. Set `rewrite: false`.")
    widths = paddable_widths(config, shape, folder)
    if wrong := [name for name in names if name not in widths]:
        possible = f"only {' and '.join(widths)}" if widths else "none"
        raise GsqflowError(f"rewrite: `{wrong[0]}` can't be padded. In this model, {possible} can.")
    return {name: sides for name, sides in widths.items() if name in names}


def padded_shape(shape: ModelShape, folder: Path, widths: Widths) -> ModelShape:
    if not widths:
        return shape
    padded = shape_of(rewritten_config(read_model_config(folder), widths))
    sides = ("width", "kinds", "kind_by_layer", "experts")
    return shape.model_copy(update={name: getattr(padded, name) for name in sides})


def padded_contents(config: Config, shape: ModelShape, folder: Path, widths: Widths) -> Contents:
    """Return what an export holds of the model of this `shape`, once the `widths` are padded."""
    listing = listed_tensors(config.model, folder)
    return contents_of(
        padded_shape(shape, folder, widths),
        _padded_listing(listing, shape, widths),
        export=GGUF if config.chooses_types else exports_of(config.export)[0],
        multi_token_layers=multi_token_layers(read_model_config(folder)),
        is_projected=bool(widths),
    )


def _padded_listing(
    listing: Mapping[str, Listed], shape: ModelShape, widths: Widths
) -> Mapping[str, Listed]:
    """Grow every side that may be made of padded widths. For a few, that errs high."""

    def grown(side: int) -> int:
        if side == shape.vocabulary:
            return side
        if side == shape.width:
            return widths.get("hidden", (side, side))[1]
        return max([side, *(side // old * new for old, new in widths.values() if side % old == 0)])

    if not widths:
        return listing
    return {key: Listed([*map(grown, t.shape)], t.item_bytes) for key, t in listing.items()}


def candidates(config: Config, shape: ModelShape, folder: Path) -> list[Candidate]:
    """Return each choice of widths, the model's own first, or none if there is no choice."""
    if not config.chooses_types or rewrite_obstacle(config, shape, folder):
        return []
    if not (odd := paddable_widths(config, shape, folder)):
        return []
    original, found = padded_contents(config, shape, folder, {}), []
    for names in (each for count in range(len(odd) + 1) for each in combinations(odd, count)):
        widths = {name: odd[name] for name in names}
        padded = padded_shape(shape, folder, widths)
        contents = padded_contents(config, shape, folder, widths) if widths else original
        size = size_in_bytes(config, padded, original.weights, folder)
        try:
            settled, _ = settle_formats(with_size(config, size), padded, folder)
            sizes = size_range(settled, padded, contents, folder)
        except GsqflowError:  # which the config is refused with later, if it holds for all
            continue
        distortion = None
        if size >= sizes.least_bytes:
            matrices = stored_matrices(settled, padded, contents, original, folder)
            distortion = least_distortion(matrices, size - sizes.least_bytes)
        found.append(Candidate(widths, sizes, distortion))
    return found


def best_widths(found: Sequence[Candidate]) -> list[Width]:
    """Take the least distortion. A size that none reaches is refused by the smallest."""
    if reaching := [each for each in found if each.distortion is not None]:
        # A padded model is slower, so each width has to pay for itself.
        best = min(reaching, key=lambda c: (c.distortion or 0) / WORTHWHILE ** len(c.widths))
        return sorted(best.widths)
    return sorted(_smallest(found).widths) if found else []


def whole_range(found: Sequence[Candidate], own: SizeRange) -> SizeRange:
    """Return the range of all sizes, of which a small one pads more, and the greatest nothing."""
    smallest = _smallest(found)
    least = {"least": smallest.sizes.least, "least_padding": described(smallest.widths)}
    return own.model_copy(update=least | {"greatest": found[0].sizes.greatest})


def _smallest(found: Sequence[Candidate]) -> Candidate:
    return min(found, key=lambda each: each.sizes.least_bytes)
