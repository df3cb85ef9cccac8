"""The least and the greatest size of an export, known before the weights are downloaded.

Whatever can't be counted exactly is counted high, so `allocate` reaches any size from the least on.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import HEAD, MULTI_TOKEN, Config
from gsqflow.config.schemes import Schemes
from gsqflow.errors import GsqflowError
from gsqflow.export import hf_sizes
from gsqflow.export.declarations import exports_of
from gsqflow.formats.table import (
    MXFP4_BITS,
    REPACKED,
    ROUNDED_TYPES,
    TYPES,
    UNQUANTIZED,
    allowed_types,
    fitting_type,
)
from gsqflow.gguf.assembly import padded
from gsqflow.gguf.header import read_header
from gsqflow.gguf.names import TABLE_NAMES
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.budget import fixed_bits
from gsqflow.planning.resolve.choice import choose_layers
from gsqflow.planning.resolve.contents import FLOAT32, Contents, Module
from gsqflow.planning.resolve.distortion import Matrices
from gsqflow.planning.resolve.gguf_metadata_size import SETTINGS_BYTES, metadata_bytes
from gsqflow.planning.resolve.named_types import multi_token_patterns
from gsqflow.planning.resolve.source_types import has_mxfp4
from gsqflow.planning.resolve.table_choices import stored_tables

Parts = dict[str, int]  # bytes, by what takes them
HEADER, KEPT, HEAD_COPY = "header", "unquantized tensors", "llama.cpp's copy of the tied head"
LARGE_BLOCK = TYPES["q6_k"].block
TENSOR_BYTES = 128  # in a GGUF header and as padding, also where the converter makes two of one
FINEST_BITS = 8  # beyond which no error is worth a rewrite, which rounds the weights again itself
SMALL_BLOCK_BITS = 0.2  # what types with blocks of 32 spend more for the same error
OWN_MXFP4, MTP_BLOCKS = "the source's MXFP4", "blocks that predict further tokens"


class SizeRange(BaseModel):
    least: Parts
    greatest: Parts
    weights: int  # of the model, as far as the export holds it
    is_listed: bool  # whether the weight files' headers were read, and not only config.json
    fallbacks: list[str] = []  # the types that rows take since none of `gguf.types` fits them
    least_padding: str = ""  # the widths that are padded for the least size, in words

    @property
    def least_bytes(self) -> int:
        return sum(self.least.values())

    @property
    def greatest_bytes(self) -> int:
        return sum(self.greatest.values())


def file_bytes(parts: Parts) -> int:
    """Leave out what only `fit` counts."""
    return sum(parts.values()) - parts.get(HEAD_COPY, 0)


def size_range(config: Config, shape: ModelShape, contents: Contents, folder: Path) -> SizeRange:
    counter = (_GgufBytes if config.chooses_types else _FolderBytes)(
        config, shape, contents, folder
    )
    least, greatest = Counter(counter.besides_modules()), Counter(counter.besides_modules())
    for module in contents.modules:
        options = counter.options(module)
        least.update(min(options, key=lambda parts: sum(parts.values())))
        greatest.update(max(options, key=file_bytes))
    return SizeRange(
        least=dict((+least).most_common()),
        greatest=dict((+greatest).most_common()),
        weights=contents.weights,
        is_listed=contents.is_listed,
        fallbacks=sorted(counter.fallbacks),
    )


def stored_matrices(
    config: Config, shape: ModelShape, contents: Contents, original: Contents, folder: Path
) -> Iterator[Matrices]:
    """Yield each module's choices in a GGUF file. `original` is `contents` without any padding."""
    counter, experts = _GgufBytes(config, shape, contents, folder), shape.experts
    weights = {(module.layer, module.name): module.weights for module in original.modules}
    for module in contents.modules:
        options, wasted = [], SMALL_BLOCK_BITS if module.width % LARGE_BLOCK else 0
        for parts in counter.options(module):
            bits = min(8 * file_bytes(parts) / module.weights - wasted, FINEST_BITS)
            options.append((sum(parts.values()), FINEST_BITS if OWN_MXFP4 in parts else bits))
        met = experts.active / experts.count if experts and module.name == experts.module else 1
        own = weights.get((module.layer, module.name), module.weights)
        yield Matrices(met * own, tuple(options))


class _ExportBytes(ABC):
    def __init__(self, config: Config, shape: ModelShape, contents: Contents, folder: Path) -> None:
        self.config, self.shape, self.contents, self.folder = config, shape, contents, folder
        self.tables = stored_tables(config, shape)
        self.schemes = {n: Schemes.of_layer(config, n) for n in choose_layers(config, shape)}
        self.fallbacks: set[str] = set()

    @abstractmethod
    def besides_modules(self) -> Parts:
        """Count what no choice changes."""

    @abstractmethod
    def options(self, module: Module) -> list[Parts]:
        """Count each way in which the module may be stored."""

    def scheme_of(self, module: Module) -> Quant | None:
        if module.layer is None:
            is_kept = module.name not in self.tables or self.tables[module.name] in UNQUANTIZED
            return None if is_kept else self.config.quant.grouping
        return self.schemes[module.layer].of(module.name) if module.layer in self.schemes else None


class _GgufBytes(_ExportBytes):
    def __init__(self, config: Config, shape: ModelShape, contents: Contents, folder: Path) -> None:
        super().__init__(config, shape, contents, folder)
        self.metadata = metadata_bytes(shape, folder)
        self.weight_bytes = 2 if config.gguf.from_converter else contents.weight_bytes
        self.has_two_heads = contents.has_spare_head and config.gguf.from_converter
        self.has_mxfp4 = has_mxfp4(config, folder)
        if config.gguf.base:  # which may have been made with other options, or another card
            base = read_header(Path(config.gguf.base))
            stored = sum(len(key) + len(value) for key, value in base.entries.items())
            self.metadata = max(self.metadata, stored + SETTINGS_BYTES)
            self.has_two_heads = shape.tied and TABLE_NAMES[HEAD] in base.tensors
            if all(tensor.type_number == 0 for tensor in base.tensors.values()):  # float32
                self.weight_bytes = 4

    def besides_modules(self) -> Parts:
        contents, kept = self.contents, 0
        for key, tensor in contents.others.items():
            is_float32 = len(tensor.shape) < 2 or FLOAT32.search(key)
            kept += tensor.weights * (4 if is_float32 else self.weight_bytes)
        tensors = len(contents.others) + sum(len(module.shapes) for module in contents.modules)
        return {HEADER: self.metadata + TENSOR_BYTES * tensors, KEPT: kept}

    def options(self, module: Module) -> list[Parts]:
        if module.name == MULTI_TOKEN:
            return self._multi_token_options(module)
        if not (self.has_mxfp4 and self.shape.experts and module.name == self.shape.experts.module):
            return self._typed_options(module)
        size = int(module.weights * MXFP4_BITS / 8)
        if not self.scheme_of(module):
            return [{OWN_MXFP4: size}]
        options = self._typed_options(module)
        if self._stated_type(module) or not self.config.gguf.keep_mxfp4:
            return options
        return [*(parts for parts in options if file_bytes(parts) < size), {OWN_MXFP4: size}]

    def _multi_token_options(self, module: Module) -> list[Parts]:
        """Their names in the file aren't known yet, so a pattern is taken to match them all."""

        def size(name: str | None, rows: int, inputs: int) -> int:
            kind = TYPES.get(fitting_type(str(name), inputs))
            return kind.bytes_for(rows * inputs) if kind else rows * inputs * self.weight_bytes

        config = self.config
        named = [entry.type for entry in multi_token_patterns(config, self.shape)]
        choices = [config.multi_token] if config.multi_token else config.gguf.types or ROUNDED_TYPES
        return [
            {MTP_BLOCKS: sum(max(size(n, *each) for n in (name, *named)) for each in module.shapes)}
            for name in choices
        ]

    def _typed_options(self, module: Module) -> list[Parts]:
        is_head = module.name == HEAD
        weights = module.weights * (2 if is_head and self.has_two_heads else 1)
        stated = self._stated_type(module)
        if not self.scheme_of(module):
            is_narrowed = stated in UNQUANTIZED and not self.config.gguf.from_converter
            return [{KEPT: weights * (2 if is_narrowed else self.weight_bytes)}]
        options = []
        for name, note in [(stated, " that is fixed")] if stated else self._open_types(module):
            size = padded(TYPES[name].bytes_for(weights))
            is_copied = is_head and self.shape.tied and self.config.fit and name in REPACKED
            options.append({name.upper() + note: size, HEAD_COPY: size if is_copied else 0})
        return options

    def _stated_type(self, module: Module) -> str | None:
        if module.layer is None:
            return str(choice) if (choice := self.tables.get(module.name)) else None
        own = self.config.formats.get(module.layer, {}).get(module.name)
        named = self.config.named_types(module.layer)
        entry = named.entry_of(module.layer, module.name) if named else None
        return own or (entry.type if entry else self.config.recipe(module.layer).quant.format)

    def _open_types(self, module: Module) -> Iterator[tuple[str, str]]:
        listed = self.config.gguf.types
        if not (names := allowed_types(module.width, listed)):
            remedy = f"{module.name}: f16" if module.layer is None else f"exclude: {module.name}"
            raise GsqflowError(
                f"No GGUF type fits the rows of {module.name}, which are {module.width} wide. "
                f"Leave it unquantized with `{remedy}`."
            )
        self.fallbacks |= {name for name in names if listed and name not in listed}
        is_limited = module.width % LARGE_BLOCK and names != allowed_types(LARGE_BLOCK, listed)
        for name in names:
            yield name, f" in rows that aren't whole {LARGE_BLOCK}s" if is_limited else ""


class _FolderBytes(_ExportBytes):
    def besides_modules(self) -> Parts:
        contents, table = self.contents, self.shape.vocabulary * self.shape.width
        kept = sum(tensor.weights * tensor.item_bytes for tensor in contents.others.values())
        header = sum(map(hf_sizes.entry_bytes, [*contents.others, contents.longest_key]))
        spare = contents.has_spare_head * table * contents.weight_bytes
        return {HEADER: hf_sizes.OPENING_BYTES + header, KEPT: kept + spare}

    def options(self, module: Module) -> list[Parts]:
        key, weight_bytes = self.contents.longest_key, self.contents.weight_bytes
        matrices = module.count * len(module.shapes)
        if not (scheme := self.scheme_of(module)):
            header = matrices * hf_sizes.entry_bytes(key)
            return [{KEPT: module.weights * weight_bytes, HEADER: header}]
        options = []
        for bits in [stated] if (stated := self._stated_bits(module)) else self._choices(module):
            packed = scheme.with_bits(bits)
            size = sum(packed.packed_bytes(*sides, weight_bytes) for sides in module.shapes)
            label = f"codes and scales at `bits: {packed.bits}`"
            header = matrices * hf_sizes.packed_entry_bytes(key)
            options.append({label: module.count * size, HEADER: header})
        return options

    def _choices(self, module: Module) -> list[int | str]:
        if not (choices := self.config.probe.choices(module.width)):
            raise GsqflowError(
                f"None of probe.group_sizes divides the rows of {module.name}, which are "
                f"{module.width} wide."
            )
        return choices

    def _stated_bits(self, module: Module) -> float | str | None:
        if module.layer is None:
            return self.tables[module.name]
        in_layer = (each.name for each in self.contents.modules if each.layer == module.layer)
        groups = exports_of(self.config.export)[0].stored_alike(in_layer).values()
        group = next(names for names in groups if module.name in names)
        return fixed_bits(self.config, module.layer, group)
