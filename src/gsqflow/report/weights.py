"""What an export's weights are, by the headers of its files alone, whatever the family."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from gguf import LlamaFileType
from safetensors import safe_open

from gsqflow.export.declarations import GGUF
from gsqflow.formats.mixes import MIXES
from gsqflow.gguf.header import Header, TensorPlace, read_header, type_name
from gsqflow.models.experts.joint import usual_keys
from gsqflow.models.shape import MLX_KEY, read_model_config
from gsqflow.store.worklist import Worklist

METADATA = "metadata"
LEAST_UNQUANTIZED_BITS = 16
# llama.cpp has no file of these types without a letter for its size.
LETTERED = ("Q3_K", "Q4_K", "Q5_K")
MOST_FOR_SMALL = 1.02  # times the type's own bits, in a mix that llama.cpp calls _S
MOST_FOR_ONE_TYPE = 4 / 3  # the same in any of its mixes, with some room
MOST_UNQUANTIZED = 0.1  # of the layers' weights in a mix, which leaves out routers and the like


def export_folder(work: Worklist) -> Path:
    return work.results.require(work.plan.jobs["export"], verify=False)[0]


def exported_header(work: Worklist) -> Header:
    digest = work.finished[work.plan.jobs["export"]].files[GGUF.path].sha256
    return _header((export_folder(work) / GGUF.path).absolute(), digest)


@lru_cache
def _header(path: Path, _digest: str) -> Header:
    """Read a header once, since a large vocabulary takes a second to pass over."""
    return read_header(path)


def bits_per_weight(tensors: Iterable[TensorPlace]) -> float:
    sizes = [(tensor.size, math.prod(tensor.shape)) for tensor in tensors]
    return 8 * sum(size for size, _ in sizes) / sum(weights for _, weights in sizes)


def matrices(header: Header) -> dict[str, TensorPlace]:
    return {name: tensor for name, tensor in header.tensors.items() if len(tensor.shape) > 1}


def quantized_matrices(header: Header) -> list[TensorPlace]:
    tensors = matrices(header).values()
    return [tensor for tensor in tensors if bits_per_weight([tensor]) < LEAST_UNQUANTIZED_BITS]


def matrices_by_layer(header: Header) -> dict[int, list[TensorPlace]]:
    layers = defaultdict(list)
    for name, tensor in matrices(header).items():
        if match := re.match(r"blk\.(\d+)\.", name):
            layers[int(match[1])].append(tensor)
    return dict(sorted(layers.items()))


def export_label(work: Worklist) -> str:
    """Name the GGUF export by the mix that it was refined as, or that its layers were made in."""
    config, header = work.plan.config, exported_header(work)
    if config.init_gguf:
        return stated_label(header) or type_label(header)
    # Planning has put the mix's main type into the config.
    if (mix := work.plan.spec.stated.get("quant", {}).get("format")) in MIXES:
        tensors = _layer_matrices(header)
        left = [each for each in tensors if bits_per_weight([each]) >= LEAST_UNQUANTIZED_BITS]
        if _weight_count(left) <= MOST_UNQUANTIZED * _weight_count(tensors):
            return str(mix).upper()
    return type_label(header)


def type_label(header: Header) -> str:
    """Name a file as llama.cpp names its mixes: by the widest type up to its layers' mean bits.

    A file that is far larger than that suggests gets two types, as in Q5_K-BF16.
    """
    tensors = _layer_matrices(header)
    mean, sizes = bits_per_weight(tensors), Counter[tuple[float, str]]()
    for tensor in tensors:
        sizes[bits_per_weight([tensor]), type_name(tensor)] += tensor.size
    bits, _, name = max((bits, size, name) for (bits, name), size in sizes.items() if bits <= mean)
    if mean > MOST_FOR_ONE_TYPE * bits:
        narrow = next(name for (bits, name), _ in sizes.most_common() if bits <= mean)
        wide = next(name for (bits, name), _ in sizes.most_common() if bits > mean)
        return f"{narrow}-{wide}"
    return name + ("" if name not in LETTERED else "_S" if mean <= MOST_FOR_SMALL * bits else "_M")


def _layer_matrices(header: Header) -> list[TensorPlace]:
    """Return them, or what a file without layers has."""
    in_layers = [matrix for layer in matrices_by_layer(header).values() for matrix in layer]
    return in_layers or [*matrices(header).values()] or [*header.tensors.values()]


def _weight_count(tensors: Iterable[TensorPlace]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def stated_label(header: Header) -> str | None:
    """Return the mix that llama-quantize has noted in a file."""
    names = {mix.value: mix.name.removeprefix("MOSTLY_") for mix in LlamaFileType}
    name = names.get(header.values.get("general.file_type"), "")
    return name if re.match(r"[IT]?Q\d", name) else None


def gguf_bytes_by_type(header: Header, total: int) -> dict[str, int]:
    sizes = Counter[str]()
    for tensor in header.tensors.values():
        sizes[type_name(tensor)] += tensor.size
    return dict(sizes.most_common()) | {METADATA: total - sizes.total()}


def folder_bytes_by_type(folder: Path) -> dict[str, int]:
    sizes, paths = Counter[str](), sorted(folder.glob("*.safetensors"))
    entries: dict[str, Any] = {}
    widths: dict[str, int] = {}
    for path in paths:
        with path.open("rb") as file:
            entries |= json.loads(file.read(int.from_bytes(file.read(8), "little")))
        with safe_open(path, "numpy") as tensors:
            shapes = (name for name in tensors.offset_keys() if name.endswith(".weight_shape"))
            widths |= {name: int(tensors.get_tensor(name)[-1]) for name in shapes}
    entries.pop("__metadata__", None)
    in_mlx = read_model_config(folder).get(MLX_KEY, {})
    for name, entry in entries.items():
        module, _, part = usual_keys(name)[0].rpartition(".")
        if part == "weight_packed":
            kind = f"{32 * entry['shape'][-1] // widths[f'{module}.weight_shape']}-bit codes"
        elif in_mlx and entry["dtype"] == "U32":
            kind = f"{in_mlx.get(module, in_mlx)['bits']}-bit codes"
        elif in_mlx and part in ("scales", "biases"):
            kind = "scales and biases"
        elif part in ("weight", "weight_right") and f"{module}.weight_right" in entries:
            kind = "signs of binary factors"
        else:
            kind = "scales and shapes" if part.startswith("weight_") else entry["dtype"]
        sizes[kind] += entry["data_offsets"][1] - entry["data_offsets"][0]
    total = sum(path.stat().st_size for path in paths)
    return dict(sizes.most_common()) | {METADATA: total - sizes.total()}
