"""What each export is, as planning and the report need to know it. Free of torch.

To add one, declare it here, give it an `Exporter` in exporters.py, and list its name in the config.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from gsqflow.config.groups import grouped
from gsqflow.config.recipe import Quant
from gsqflow.config.schema import HEAD, Config
from gsqflow.config.values import ROW
from gsqflow.export.mlx_families import FAMILIES, LATENT_LINEAR
from gsqflow.formats.ranks import factor_bytes
from gsqflow.formats.table import TYPES
from gsqflow.formats.widths import TERNARY
from gsqflow.gguf.names import BASE_ROUTE
from gsqflow.models.shape import ModelShape

# The families for whose head an engine's code has no packed form.
VLLM_DENSE_HEADS, SGLANG_DENSE_HEADS = ("gpt_oss",), ("mixtral", "gpt2")
GGUF_EXTRAS = "gguf-extras"  # the folder beside model.gguf, with which `gsqflow.load` opens it
SMALLER_TYPES = {1: "iq1_s", TERNARY: "iq1_m", 2: "q2_k", 3: "q3_k"}  # than Q4_0, for such codes


@dataclass(frozen=True)
class Part:
    """Some weights under one scheme."""

    weights: int
    inputs: int
    scheme: Quant
    name: str = ""


class Export(ABC):
    name: str  # in the config's `export`
    path: str  # in the output folder
    title: str  # as the summary calls it
    is_folder = True
    is_quantized = True  # if not, it is as large as the original, and is never released
    hub_tags: tuple[str, ...] = ()
    hub_library: str | None = None  # unless the hub tells that by itself
    engine: str | None = None  # the program that runs it, unless that is transformers
    command = ""  # which runs `{path}` in that engine
    server = ""  # the program whose memory `fit` knows
    check = ""  # the name of the metrics from running it there, which `evaluate` does
    checker = ""  # what that needs
    other_route = ""  # what to do about a model that its exporter refuses
    holds_all_tensors = True  # or else only those that its engine runs on text
    has_one_width_for_experts = False  # in all layers

    @abstractmethod
    def projected_bytes(self, part: Part, config: Config, shape: ModelShape) -> int:
        """Return what some quantized weights will take in this export."""

    def stored_alike(self, modules: Iterable[str]) -> dict[str, list[str]]:
        """Group a layer's modules, by the names under which an allocation chooses for them."""
        return {name: [name] for name in modules}

    def unquantized_linears(self, shape: ModelShape) -> list[str]:
        """Return patterns for those that its engine can't take quantized."""
        return []

    def holds_table(self, name: str, shape: ModelShape) -> bool:
        """Whether the embedding or the head may be quantized. A tied one counts as the head."""
        return True

    def refusal(self, schemes: Sequence[Quant], config: Config, shape: ModelShape) -> str | None:
        """Return why this export can't hold a run whose matrices have these schemes."""
        return None

    def notices(self, linears: Sequence[tuple[Quant, int]], config: Config) -> list[str]:
        """Return what to know before a run, given each quantized linear's scheme and inputs."""
        return []


class CompressedTensors(Export):
    """planning/engines.py and planning/notices.py know what each of its loaders lacks."""

    name, path, title = "hf", "model", "The model"
    has_one_width_for_experts = True

    def projected_bytes(self, part: Part, config: Config, shape: ModelShape) -> int:
        scheme, outputs = part.scheme, part.weights // part.inputs
        if scheme.is_factored:
            rank = scheme.rank(part.name, outputs, part.inputs)
            return factor_bytes(outputs, part.inputs, rank, scheme.paths)
        if scheme.format:
            return GGUF.projected_bytes(part, config, shape)
        return scheme.packed_bytes(outputs, part.inputs, shape.bytes_per_weight)

    def stored_alike(self, modules: Iterable[str]) -> dict[str, list[str]]:
        return grouped(modules)

    def holds_table(self, name: str, shape: ModelShape) -> bool:
        return name == HEAD and not shape.tied

    def refusal(self, schemes: Sequence[Quant], config: Config, shape: ModelShape) -> str | None:
        for scheme in schemes:
            if scheme.format and not TYPES[scheme.format].in_hf:
                return f"hf has no {scheme.format.upper()}. Export gguf, and dense if you like."
        if not schemes and not config.target_size:
            return "this config quantizes nothing that hf could hold."
        return _without_biases(self, config)


class Gguf(Export):
    name, path, title = "gguf", "model.gguf", "The GGUF file"
    is_folder = False
    hub_tags = ("gguf", "llama.cpp")
    engine, command = "llama.cpp", "llama-server --model {path}"
    server = "llama-server"
    check, checker = "llama_cpp", "llama-perplexity on PATH"
    other_route = BASE_ROUTE
    holds_all_tensors = False

    def projected_bytes(self, part: Part, config: Config, shape: ModelShape) -> int:
        return TYPES[part.scheme.gguf_type(part.inputs, config.gguf.avoid)].bytes_for(part.weights)

    def refusal(self, schemes: Sequence[Quant], config: Config, shape: ModelShape) -> str | None:
        return _without_biases(self, config)

    def notices(self, linears: Sequence[tuple[Quant, int]], config: Config) -> list[str]:
        if config.init_gguf:  # which keeps the file's types
            return []
        held = {(s.bits, s.gguf_type(width, config.gguf.avoid)) for s, width in linears}
        return [
            f"In model.gguf, codes of `bits: {bits}` take 4.5 bits. `quant: {{format: {smaller}}}` "
            f"takes {TYPES[smaller].bits_per_weight:.3g}."
            for bits, smaller in SMALLER_TYPES.items()
            if (bits, "q4_0") in held
        ]


class Mlx(Export):
    name, path, title = "mlx", "model-mlx", "The MLX model"
    hub_tags, hub_library = ("mlx",), "mlx"
    engine, command = "mlx-lm", "mlx_lm.chat --model {path}"
    server = "mlx-lm"
    check, checker = "mlx_lm", "mlx-lm installed"
    holds_all_tensors = False

    def projected_bytes(self, part: Part, config: Config, shape: ModelShape) -> int:
        scheme = part.scheme.model_copy(update={"scales": "affine"})
        return scheme.packed_bytes(part.weights // part.inputs, part.inputs, shape.bytes_per_weight)

    def unquantized_linears(self, shape: ModelShape) -> list[str]:
        names = {name for kind in shape.kinds for name in kind}
        return [LATENT_LINEAR] if LATENT_LINEAR in names else []

    def refusal(self, schemes: Sequence[Quant], config: Config, shape: ModelShape) -> str | None:
        if shape.family not in FAMILIES:
            return (
                f"gsqflow doesn't know how mlx-lm lays out {shape.family} models, or mlx-lm has "
                f"none. It exports these types for MLX: {', '.join(FAMILIES)}. Export gguf instead."
            )
        if shape.latents:
            return "mlx-lm can't give a model its latent thoughts. Export hf."
        for scheme in schemes:
            if scheme.format or scheme.is_factored:
                return (
                    "mlx has neither GGUF's types nor binary factors. Give `quant`, `embedding` "
                    "and `head` whole bits, and leave out `formats`."
                )
            if scheme.group_size == ROW:
                return "mlx needs a group_size of 32, 64 or 128."
            if scheme.scale_type != "model":
                return "mlx computes in the type of its scales, so leave out quant.scale_type."
        return None

    def notices(self, linears: Sequence[tuple[Quant, int]], config: Config) -> list[str]:
        if LATENT_LINEAR not in config.exclude:
            return []
        return [f"{LATENT_LINEAR} stays unquantized, since mlx-lm would round it again."]


def _without_biases(export: Export, config: Config) -> str | None:
    """Return why an export other than MLX's can't take what is meant for that."""
    if any(recipe.quant.scales == "affine" for recipe in config.recipes):
        return f"{export.name} has no biases. `quant.scales: affine` is for mlx and dense."
    if config.probe.group_sizes:
        return f"only mlx can have a size choose among probe.group_sizes, and not {export.name}."
    return None


class Dense(Export):
    name, path, title = "dense", "model-dense", "A dequantized copy"
    is_quantized = False

    def projected_bytes(self, part: Part, config: Config, shape: ModelShape) -> int:
        return part.weights * shape.bytes_per_weight


HF, GGUF, MLX, DENSE = CompressedTensors(), Gguf(), Mlx(), Dense()
# Of those that a run writes, the first here gives the run's scores and runs its tasks.
EXPORTS: dict[str, Export] = {export.name: export for export in (HF, GGUF, MLX, DENSE)}


def exports_of(names: Collection[str]) -> list[Export]:
    return [export for export in EXPORTS.values() if export.name in names]
