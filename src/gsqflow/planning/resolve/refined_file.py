"""The types of the GGUF file that `init.gguf` names, which a run keeps as it refines the file."""

from pathlib import Path

from gsqflow.config.defaults import Values
from gsqflow.config.schema import EMBEDDING, HEAD, Config
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TRAINABLE, TYPE_NAMES
from gsqflow.gguf.header import read_header
from gsqflow.gguf.names import TABLE_NAMES, weight_name
from gsqflow.gguf.rewrite_note import rewritten_widths
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.own_writer import beyond_own_writer


def file_types(stated: Config, shape: ModelShape, folder: Path) -> Values:
    """Return them as `formats`, `embedding` and `head`. None leaves a tensor as it is."""
    path = Path(stated.init_gguf or "")
    _check(stated, shape, folder, path)
    header = read_header(path)

    def type_of(name: str, sizes: tuple[int, int]) -> str | None:
        place = header.tensors.get(name)
        if place is None or place.shape != list(sizes):
            raise GsqflowError(
                f"init.gguf: {path} is of another model: it has no {name} "
                f"of {sizes[0]} x {sizes[1]}."
            )
        type_name = TYPE_NAMES.get(place.type_number)
        return type_name if type_name in TRAINABLE else None

    linears = {
        layer: {n: type_of(weight_name(layer, n), s) for n, s in shape.linears(layer).items()}
        for layer in range(shape.layers)
    }
    if not any(any(types.values()) for types in linears.values()):
        names = ", ".join(TRAINABLE).upper()
        raise GsqflowError(f"init.gguf: {path} has no linear of a type that is refined: {names}.")
    # A tied model's file may hold a head all the same, and then keeps both tables as they are.
    if shape.tied == (TABLE_NAMES[HEAD] in header.tensors):
        return {"formats": linears}
    sizes = shape.vocabulary, shape.width
    embedding = type_of(TABLE_NAMES[EMBEDDING], sizes)
    head = embedding if shape.tied else type_of(TABLE_NAMES[HEAD], sizes)
    return {"formats": linears, EMBEDDING: embedding, HEAD: head}


def _check(stated: Config, shape: ModelShape, folder: Path, path: Path) -> None:
    if problem := beyond_own_writer(shape, folder):
        raise GsqflowError(f"init.gguf can't refine this model's files: {problem}.")
    if path.resolve().is_relative_to(stated.output_folder.resolve()):
        raise GsqflowError(
            f"init.gguf: {path} lies in the output folder, where a run may replace it."
        )
    if rewritten_widths(read_header(path), folder) is not None:
        raise GsqflowError(
            f"init.gguf: gsqflow made {path} of a rewritten model, so its weights aren't this "
            "model's one by one. To improve it, raise the `effort` of the run that made it."
        )
    has_types = stated.formats or stated.tensor_types or stated.tables
    if has_types or any(recipe.quant.format for recipe in stated.recipes):
        raise GsqflowError(
            "init.gguf keeps the file's types. Leave out quant.format, formats, embedding and head."
        )
