"""Every config key, with its type and plain default. Larger sections have their own modules."""

from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from gsqflow import limits
from gsqflow.config.card import Card
from gsqflow.config.defaults import Kind
from gsqflow.config.distill import Distill
from gsqflow.config.evaluation import Eval, Server
from gsqflow.config.hardware import Hardware, Slurm
from gsqflow.config.recipe import FileInit, Quant, Recipe
from gsqflow.config.tensor_types import Entry, NamedTypes, TensorPattern, entries_for
from gsqflow.config.text import Data, Text
from gsqflow.config.train import Train
from gsqflow.config.values import (
    Bits,
    Count,
    GroupedBits,
    GroupSize,
    Index,
    LayerType,
    Location,
    OneOrTwo,
    Pattern,
    Positive,
    Processes,
    QuantizedType,
    Section,
    Seed,
    Size,
    SizeOrBpw,
    TypeName,
    TypeOrBits,
    WholeBits,
    WholeGroupSize,
    as_entries,
    as_list,
    by_name,
    grouped_bits,
)
from gsqflow.formats.table import TRAINABLE
from gsqflow.formats.widths import TERNARY, nominal_bits


class Include(Section):
    pattern: Pattern = Field(description="A glob such as `mlp`, or `re:` and a regular expression.")
    bits: Bits | None = Field(None, description="By default the layer's.")
    group_size: GroupSize | None = Field(None, description="By default the layer's.")


class Experts(Section):
    shards: Count | None = Field(None, description="Jobs that a layer's experts are split into.")


def _two_or_more(widths: list[int]) -> list[int]:
    if len(set(widths)) < 2:
        raise ValueError("expected at least two different widths")
    return sorted(set(widths))


class Probe(Section):
    """How `target_bits` and `target_size` measure what each choice costs."""

    bits: Annotated[list[WholeBits], AfterValidator(_two_or_more)] = Field(
        [2, 3, 4], description="The widths to choose among; all of them for a `target_size` in hf."
    )
    group_sizes: Annotated[list[WholeGroupSize], AfterValidator(lambda sizes: sorted({*sizes}))] = (
        Field([], description="Those that a size in mlx chooses among; without any, quant's own.")
    )
    sequences: Count = Field(16, description="The most calibration windows to measure on.")

    def choices(self, width: int | None = None) -> list[int | str]:
        """Return the bits to choose among, with each group size that fits rows of this width."""
        if not self.group_sizes:
            return list(self.bits)
        sizes = [size for size in self.group_sizes if not width or width % size == 0]
        return [grouped_bits(bits, size) for bits in self.bits for size in sizes]


class Fit(Section):
    """The machine that will run the export, in llama-server or in mlx-lm."""

    memory: Size = Field(description="For the weights, the KV cache and the engine's buffers.")
    context: Count = Field(description="The tokens that the KV cache must hold.")

    @property
    def name(self) -> str:
        return f"fit-{size_name(self.memory)}-{self.context}"


Allocation = dict[Index, dict[str, Bits | GroupedBits]]
LayerTypes = dict[str, LayerType | None]
STOCK_TOOL = "llama-quantize"  # in `baseline`, where any other entry is a file
EMBEDDING, HEAD = TABLES = ("embedding", "head")  # the matrices that have a row for each token
PER_LAYER = "per_layer_embedding"  # Gemma 4's third such matrix
ALL_TABLES = (*TABLES, PER_LAYER)
MULTI_TOKEN = "multi_token"  # the blocks that predict further tokens, which only a GGUF file runs
NAMED_BY_BITS = (None, "q2_k", "q3_k", "q4_0")  # in the name of a default output


def _without_empty_layers(table: Any) -> Any:
    """Deleting a layer's entries from a file leaves its number behind."""
    return {n: own for n, own in table.items() if own} if isinstance(table, dict) else table or {}


class Chosen(Section):
    """What a target has chosen, or what an allocation's file says."""

    bits: Annotated[Allocation, BeforeValidator(_without_empty_layers)] = {}
    types: Annotated[dict[Index, dict[str, LayerType]], BeforeValidator(_without_empty_layers)] = {}
    embedding: TypeOrBits | None = None
    head: TypeOrBits | None = None
    per_layer_embedding: TypeOrBits | None = None
    multi_token: TypeName | None = None

    @property
    def tables(self) -> dict[str, str | int]:
        return {name: choice for name in ALL_TABLES if (choice := getattr(self, name))}

    @property
    def outside_layers(self) -> dict[str, str | int]:
        return self.tables | ({MULTI_TOKEN: self.multi_token} if self.multi_token else {})


PaddedWidths = Annotated[
    list[Literal["hidden", "mlp", "experts", "shared_experts"]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(lambda names: sorted(set(names))),
]


class Override(Recipe):
    keep_later: bool = Field(False, description="Redo this layer alone, not the later ones.")


class Cuda(Section):
    kernels: Literal["auto", "triton", "plain"] = Field(
        "auto", description="auto: Triton if it can run."
    )
    compile: bool | Literal["auto"] = Field("auto", description="auto: for long training.")
    graphs: bool | Literal["auto"] = Field("auto", description="auto: for short steps.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Of a GPU's matmuls. auto: bfloat16, unless that spoils the model."
    )


ExportName = Literal["hf", "dense", "gguf", "mlx"]
RareType = Literal["q1_0", "tq1_0", "q2_0"]


def _avoided(value: Any) -> Any:
    return list(get_args(RareType)) if value is None else as_list(value)


def _in_order(names: list[str]) -> list[str]:
    return sorted(set(names), key=TRAINABLE.index)


class Gguf(Section):
    types: Annotated[list[QuantizedType], BeforeValidator(as_list), AfterValidator(_in_order)] = (
        Field([], description="The only types that a size may choose. By default any.")
    )
    avoid: Annotated[list[RareType], BeforeValidator(_avoided)] = Field(
        list(get_args(RareType)),
        description="Types that your engine lacks, as most do. The next larger one is written.",
    )
    keep_mxfp4: bool = Field(
        True, description="Keep a source's MXFP4 experts as they are, unless a smaller type pays."
    )
    projector: Location | None = Field(None, description="The vision projector, for release/.")
    split_size: Size = Field(
        ByteSize(50 * 10**9), description="A larger file is released in parts of this size."
    )
    base: Location | None = Field(
        None, description="The 16-bit file that llama.cpp's converter makes of the model."
    )
    converter: Location | None = Field(
        None, description="A convert_hf_to_gguf.py to make that file with, or `pinned` for ours."
    )

    @model_validator(mode="after")
    def _one_base(self) -> Self:
        if self.base and self.converter:
            raise ValueError("give either base or converter, not both")
        return self

    @property
    def from_converter(self) -> bool:
        return bool(self.base or self.converter)


class SelfChat(Section):
    prompts: Location | None = Field(
        None, description="A file of first messages; by default the model writes those too."
    )
    server: Server | None = Field(None, description="Runs the original model, in place of a job.")


class Wandb(Section):
    project: str | None = Field(None, description="Setting it turns logging on.")
    entity: str | None = Field(None, description="The team; by default yours.")
    name: str | None = Field(None, description="By default that of the output folder.")
    mode: Literal["online", "offline"] = Field("online", description="offline: `wandb sync` later.")


class Config(Recipe):
    model_config = ConfigDict(serialize_by_alias=True)

    model: Location = Field(description="A hub id or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of a hub model.")
    trust_remote_code: bool = Field(False, description="Run the code that ships with the model.")
    adapter: Literal["merge", "ignore"] | None = Field(
        None, description="What to do with a LoRA adapter in the model's folder."
    )
    output: Location | None = Field(None, description="By default results/<model>-<bits>bit.")
    seed: Seed = Field(0, description="Every random stream derives from it.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto: CUDA, else CPU.")
    threads: Processes | None = Field(None, description="CPU threads of a job.")
    cpu_precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Of a CPU's matmuls in calibration and training."
    )
    hardware: Hardware = Hardware()
    effort: Literal["draft", "quick", "standard", "best"] | None = Field(
        None, description="Sets text, steps and distillation; any other key overrides it."
    )
    gpus: Processes = Field(1, description="GPUs that train one layer or shard together.")
    cuda: Cuda = Cuda()
    recipe_name: Literal["default", "paper"] = Field(
        "default", alias="recipe", description="A preset, which any other key overrides."
    )
    streams: OneOrTwo = Field(2, description="1: targets come from the quantized stream.")
    target_bits: Positive | None = Field(
        None, description="The mean bits of a code to stay within."
    )
    target_size: SizeOrBpw | list[SizeOrBpw] | None = Field(
        None, description="The most that the export may take: 3.5GB, or 3.2bpw. A list is a sweep."
    )
    fit: Fit | None = Field(None, description="In place of target_size: what will run the file.")
    rewrite: bool | PaddedWidths = Field(
        True, description="Whether a size may pad widths to whole blocks, or the widths to pad."
    )
    embedding: TypeOrBits | None = Field(None, description="Its GGUF type or bits.")
    head: TypeOrBits | None = Field(None, description="The same for the output matrix.")
    per_layer_embedding: TypeOrBits | None = Field(None, description="The same, in Gemma 4.")
    multi_token: TypeName | None = Field(
        None, description="The GGUF type of the blocks that predict further tokens."
    )
    probe: Probe = Probe()
    allocation: Annotated[
        Annotated[Location | None, Tag("file")] | Annotated[Allocation, Tag("table")],
        Discriminator(lambda value: "table" if isinstance(value, dict) else "file"),
    ] = Field(None, description="What a target chose: its file, or a `bits` table.")
    variants: Annotated[dict[str, dict[str, Any] | None], BeforeValidator(by_name)] = Field(
        {}, description="Changes to this config by name, each run beside the others."
    )
    train: Train | None = Field(None, description="Train the model before it is quantized.")
    data: Data = Data()
    eval: Eval = Eval()
    self_chat: SelfChat = SelfChat()
    export: Annotated[list[ExportName], BeforeValidator(as_list)] = Field(
        ["hf"], min_length=1, description="Formats to write; `gguf` with a GGUF type, file or size."
    )
    gguf: Gguf = Gguf()
    baseline: Location | list[Location] | None = Field(
        None, description="GGUF files to score too. `llama-quantize` makes some of a like size."
    )
    formats: Annotated[
        dict[Index, LayerTypes],
        BeforeValidator(lambda value: value or {}, dict[str, LayerTypes | TypeName | None]),
    ] = Field(
        {},
        description="GGUF types by layer and linear, or by patterns of GGUF's names. null leaves "
        "one out. Planning adds to it.",
    )
    # The entries of `formats` that are patterns, in their order.
    tensor_types: SkipJsonSchema[dict[TensorPattern, TypeName | None]] = {}
    distill: Distill = Distill()
    card: Card = Card()
    wandb: Wandb = Wandb()
    layers: Annotated[dict[Index, Override], BeforeValidator(lambda value: value or {})] = Field(
        {}, description="Overrides by layer number, from 0."
    )
    include: Annotated[list[Include], BeforeValidator(as_entries("pattern", "bits"))] = Field(
        [], description="What to quantize; by default all. The last match sets the bits."
    )
    exclude: Annotated[list[Pattern], BeforeValidator(as_list)] = Field(
        [], description="What to leave as it is."
    )
    experts: Experts = Experts()
    start_layer: Index = Field(0, description="The first layer to quantize.")
    max_layers: Count | None = Field(None, description="The most layers to quantize.")
    schedule: Literal["sequential", "parallel"] = Field(
        "sequential", description="parallel: calibrate on the original model's activations."
    )
    max_activation_sets: int = Field(4, ge=2, description="With `parallel`: sets on disk.")
    keep_activations: bool | Literal["all"] | Count = Field(
        False, description="Keep the inputs of all layers, or of every Nth."
    )
    activation_type: Literal["model", "int8"] = Field(
        "model", description="How activations are stored. int8 about halves their disk and traffic."
    )
    keep_intermediates: bool = Field(
        False,
        validation_alias=AliasChoices("keep_intermediates", "keep_hessians"),
        description="Keep a layer's Hessians and unpacked weights, and a teacher's outputs.",
    )
    checkpoint_minutes: Positive = Field(10.0, description="Time between training checkpoints.")
    validation_steps: Count = Field(100, description="Steps between logged held-out losses.")
    slurm: Slurm = Slurm()

    @model_validator(mode="before")
    @classmethod
    def _patterns_apart(cls, values: Any) -> Any:
        formats = values.get("formats") if isinstance(values, Mapping) else None
        if not isinstance(formats, Mapping):
            return values
        by_layer = {key: types for key, types in formats.items() if str(key).isdecimal()}
        patterns = {key: name for key, name in formats.items() if key not in by_layer}
        return {**values, "formats": by_layer} | ({"tensor_types": patterns} if patterns else {})

    @model_validator(mode="after")
    def _sizes_as_variants(self) -> Self:
        if isinstance(sizes := self.target_size, list):
            variants = {size_name(size): {"target_size": _plain(size)} for size in sizes}
            if self.variants or not sizes:
                raise ValueError("a list in target_size needs a size, and can't go with variants")
            self.variants, self.target_size = dict(variants), None
        return self

    @property
    def is_sized(self) -> bool:
        return bool(self.target_size or self.fit)

    @property
    def target_bytes(self) -> int | None:
        """Planning puts bytes in the place of `fit` and of bits for each weight."""
        return int(self.target_size) if isinstance(self.target_size, int) else None

    @property
    def chooses_types(self) -> bool:
        """Whether `target_size` is that of a GGUF file, as it is unless `export` says otherwise."""
        in_gguf = "export" not in self.model_fields_set or "gguf" in self.export
        return self.is_sized and in_gguf

    @property
    def tables(self) -> dict[str, str | int]:
        return {name: choice for name in ALL_TABLES if (choice := getattr(self, name))}

    @property
    def recipes(self) -> list[Recipe]:
        """The config's own, and that of each override."""
        return [self, *self.layers.values()]

    @property
    def uses_gguf_types(self) -> bool:
        named = any(recipe.quant.format for recipe in self.recipes)
        # An hf export leaves out what it can't hold of the tables, so they decide nothing there.
        if "export" not in self.model_fields_set or "hf" not in self.export:
            named = named or any(choice in TRAINABLE for choice in self.tables.values())
        named = named or bool(self.formats or self.tensor_types)
        return bool(named or self.init_gguf or self.chooses_types)

    @property
    def named_entries(self) -> tuple[Entry, ...]:
        return tuple(map(Entry._make, self.tensor_types.items()))

    def named_types(self, layer: int) -> NamedTypes | None:
        entries = entries_for(self.named_entries, layer) if self.tensor_types else []
        has_experts = bool(self.experts.shards)  # which planning sets if the model has any
        return NamedTypes(entries=entries, has_experts=has_experts) if entries else None

    @property
    def baselines(self) -> list[str]:
        return list(dict.fromkeys(as_list(self.baseline)))

    @property
    def baseline_files(self) -> dict[str, str]:
        """Their paths by their names, which are the whole paths where two would be alike."""
        paths = [path for path in self.baselines if path != STOCK_TOOL]
        names = [Path(path).name for path in paths]
        return {n if names.count(n) == 1 else p: p for n, p in zip(names, paths, strict=True)}

    @property
    def init_gguf(self) -> str | None:
        """The GGUF file that the run refines, if it does."""
        return self.init.gguf if isinstance(self.init, FileInit) else None

    @property
    def distill_text(self) -> Data | None:
        """The distillation's own text, unless it takes the calibration windows."""
        own = self.distill.data.model_dump(exclude_none=True)
        if not (self.distill.steps and own):
            return None
        usual = self.data.model_dump(include={"length", "held_out"} if "source" in own else None)
        sequences = min(self.distill.steps * self.distill.batch, limits.COUNT)
        return Data(**usual | {"sequences": sequences} | own)

    @property
    def distill_held_out(self) -> int:
        """The held-out windows of the distillation's own source, which join calibration's."""
        return self.data.held_out if self.distill.data.source else 0

    @property
    def texts(self) -> dict[str, Text]:
        """Every text of the run, by its section."""
        named = {f"eval.texts.{name}": text for name, text in self.eval.named.items()}
        own = {"distill.data": self.distill_text, "train.data": self.train and self.train.data.text}
        return {"data": self.data, "eval": self.eval, **named} | {k: t for k, t in own.items() if t}

    @property
    def splits(self) -> dict[str, Text]:
        """Those that `tokenize` cuts into windows, by what these are for."""
        named = {split_of(name): text for name, text in self.eval.named.items()}
        own = {"distillation": text} if (text := self.distill_text) else {}
        return {"calibration": self.data, "evaluation": self.eval, **named, **own}

    @property
    def sole_export(self) -> str | None:
        """The one quantized export, unless there are several that must hold the same codes."""
        quantized = {*self.export} - {"dense"}
        return quantized.pop() if len(quantized) == 1 else None

    @property
    def output_folder(self) -> Path:
        model_name = Path(self.model).resolve().name
        bits = f"{self.target_bits:g}" if self.target_bits else self.quant.bits
        size = "sweep" if self.variants else bits if bits == TERNARY else f"{bits}bit"
        if not self.variants:
            size = size if self.quant.format in NAMED_BY_BITS else str(self.quant.format)
            size = size_name(self.target_size) if isinstance(self.target_size, int | str) else size
            size = self.fit.name if self.fit else size
            size = "refined" if self.init_gguf else size
        if self.sole_export == "mlx":  # or it would take the place of a GGUF file of that size
            size = f"{size}-mlx"
        return Path(self.output or f"results/{model_name}-{size}")

    @property
    def allocated(self) -> Allocation:
        """The table, once planning has put it in the place of a file's name."""
        return self.allocation if isinstance(self.allocation, dict) else {}

    def with_allocation(self, more: Chosen) -> Self:
        """Return this config with what `more` says of all that it leaves open."""
        changes: dict[str, Any] = {
            name: getattr(self, name) or choice for name, choice in more.outside_layers.items()
        }
        if "bits" in more.model_fields_set:
            changes["allocation"] = merged_by_layer(more.bits, self.allocated)
        if more.types:
            changes["formats"] = merged_by_layer(more.types, self.formats)
        return self.model_copy(update=changes)

    def recipe(self, layer: int) -> Recipe:
        return self.layers.get(layer) or self.usual_recipe(self.kind_of(self.quant, layer))

    def usual_recipe(self, kind: Kind) -> Recipe:
        """Return the recipe of a table, or of a layer that has no override."""
        return self

    def kind_of(self, quant: Quant, layer: int | None = None) -> Kind:
        """Return the kind of a layer that has this scheme, which decides its defaults."""
        types = self.formats.get(layer, {}).values() if layer is not None else ()
        if quant.format or self.init_gguf or self.chooses_types or set(types) & set(TRAINABLE):
            return Kind.GGUF_TYPES
        if quant.scales == "affine":
            return Kind.AFFINE
        # A target may choose the narrowest width, whatever its number.
        is_chosen = (self.target_bits or self.is_sized) and quant.bits == self.quant.bits
        bits = self.probe.bits[0] if is_chosen else nominal_bits(quant.bits)
        if quant.is_factored or bits > 3:
            return Kind.OTHER
        return Kind.THREE_BITS if bits == 3 else Kind.BELOW_3_BITS

    def keeps_inputs_of(self, layer: int) -> bool:
        every = 1 if self.keep_activations == "all" else int(self.keep_activations)
        return every > 0 and layer % every == 0


class CompletedConfig(Config):
    """A config with its defaults filled in."""

    # For the layers and the tables that have GGUF types, if the config as a whole has none.
    typed_recipe: Recipe | None = None

    @property
    def recipes(self) -> list[Recipe]:
        return [*super().recipes, *filter(None, [self.typed_recipe])]

    def usual_recipe(self, kind: Kind) -> Recipe:
        return self.typed_recipe if self.typed_recipe and kind == Kind.GGUF_TYPES else self


def split_of(name: str) -> str:
    """Return the split of one of `eval.texts`."""
    return f"evaluation-{name}"


def _plain(size: int | str) -> int | str:
    return size if isinstance(size, str) else int(size)


def size_name(size: int | str) -> str:
    """Name a size exactly, for a folder. Bits for each weight are their own name."""
    if isinstance(size, str):
        return size
    units = {"GB": 10**9, "MB": 10**6, "kB": 10**3, "GiB": 2**30, "MiB": 2**20, "B": 1}
    fitting = ((unit, Decimal(size) / each) for unit, each in units.items() if size >= each)
    return min((f"{number.normalize():f}{unit}" for unit, number in fitting), key=len)


def merged_by_layer(first: dict[int, Any], winning: dict[int, Any]) -> dict[int, Any]:
    return {n: first.get(n, {}) | winning.get(n, {}) for n in sorted({*first, *winning})}
