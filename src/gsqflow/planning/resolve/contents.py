"""The tensors that an export will hold, from config.json and the headers of the weight files."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gsqflow.config.schema import MULTI_TOKEN
from gsqflow.export.declarations import GGUF, MLX, Export
from gsqflow.gguf.names import per_layer_parameter
from gsqflow.models.projection import LISTED, ROUTER_NAMES, Linears
from gsqflow.models.reasoning import LATENT_TOKENS
from gsqflow.models.shape import ModelShape
from gsqflow.models.sources.listing import Listed
from gsqflow.planning.resolve.table_choices import table_names, table_width

IN_BLOCK = re.compile(r"(?:^|\.)(?:layers|blocks|h)\.(\d+)\.(.*)")
# What a GGUF file of the language model leaves out: the parts for images and sound,
TOWERS = re.compile(r"vis(ion|ual)|audio|sound|speech|projector|connector|image_newline|talker")
# and in these families the layers that predict further tokens.
DROP_MTP = (
    *("deepseek_v2", "deepseek_v3", "kimi_k2", "ernie4_5_moe", "glm4_moe_lite"),
    *("nemotron_h", "qwen3_next"),
)
# A quantized source's codes, whose shapes aren't those of its matrices, and what goes with them.
CODES = re.compile(r"_(packed|blocks)$")
BESIDE_CODES = re.compile(r"(weight|proj)_(scale|scales|scale_inv|shape|zero_point)$")
# Besides vectors, the converter keeps these in float32.
FLOAT32 = re.compile(
    r"\.(router|gate|shared_expert_gate|weights_proj|altup)\.|conv\.weight|conv1d|wpe|position"
    r"|bias$|A_log"
)
SMALL_BLOCK = 32
NORMS_OF_A_BLOCK = 8  # at most


@dataclass(frozen=True)
class Module:
    """Matrices that are stored alike, and that a run may quantize."""

    layer: int | None  # the tables and the blocks that predict further tokens are in none
    name: str
    shapes: list[tuple[int, int]]  # outputs and inputs
    count: int = 1  # of each, as there are of routed experts

    @property
    def weights(self) -> int:
        return self.count * sum(map(math.prod, self.shapes))

    @property
    def width(self) -> int:
        """A type's blocks must divide this."""
        return math.gcd(*(inputs for _, inputs in self.shapes))


@dataclass(frozen=True)
class Contents:
    modules: list[Module]
    others: dict[str, Listed]  # by key: norms, biases, routers, and all else that stays as it is
    weight_bytes: int  # of a weight of the modules in the source
    longest_key: str  # of those modules
    has_spare_head: bool  # whether the source stores a tied head beside the embedding
    is_listed: bool  # if not, all is projected from config.json

    @property
    def weights(self) -> int:
        others = sum(tensor.weights for tensor in self.others.values())
        return others + sum(module.weights for module in self.modules)


def contents_of(
    shape: ModelShape,
    listing: Mapping[str, Listed],
    export: Export,
    multi_token_layers: int = 0,
    is_projected: bool = False,
) -> Contents:
    """Sort the `listing` of the source's tensors. Only an empty one needs `multi_token_layers`.

    `is_projected` takes the layers' linears from `shape`, whatever the family.
    """
    linears: dict[int, Linears] = {layer: {} for layer in range(shape.layers)}
    tables, others, keys = [], {}, [""]
    has_mtp = export is GGUF and shape.text_family not in DROP_MTP
    multi_token = _projected_mtp(shape) * multi_token_layers if has_mtp and not listing else []
    per_layer = per_layer_parameter(listing) if shape.per_layer_width else None
    for key, tensor in listing.items():
        found = IN_BLOCK.search(key)
        is_mtp = "mtp" in key or bool(found and int(found[1]) >= shape.layers)
        if BESIDE_CODES.search(key) or key == per_layer:
            continue
        if is_mtp and has_mtp and len(tensor.shape) > 1 and not FLOAT32.search(key):
            # Half of latent attention's kv_b_proj is transposed, into rows that may be short.
            width = SMALL_BLOCK if "kv_b_proj" in key else tensor.shape[-1]
            multi_token.append((tensor.weights // width, width))
        elif TOWERS.search(key) or is_mtp:
            if export.holds_all_tensors or (has_mtp and not TOWERS.search(key)):
                others[key] = tensor
        elif found and _is_quantizable(found[2], tensor, shape, int(found[1])):
            keys.append(key)
            if len(tensor.shape) == 2 and ".experts." not in key:
                rows, inputs = tensor.shape
                linears[int(found[1])][found[2].removesuffix(".weight")] = rows, inputs
        elif not found and _is_table(key, tensor, shape):
            tables.append(tensor)
            keys.append(key)
        elif (
            export.holds_all_tensors or len(tensor.shape) != 4
        ):  # an old checkpoint's attention masks
            others[key] = tensor

    # In a listed family, the projection is exact, and has the names by which a config goes.
    if (
        is_projected
        or shape.text_family in LISTED
        or not listing
        or any(map(CODES.search, listing))
    ):
        linears = {layer: shape.linears(layer) for layer in linears}
    further = [Module(None, MULTI_TOKEN, multi_token)] if multi_token else []
    return Contents(
        modules=[*_modules(shape, linears), *further],
        others=others if listing else _projected_others(shape),
        weight_bytes=tables[0].item_bytes if tables else shape.bytes_per_weight,
        longest_key=max(keys, key=len) + ".000.down_proj",  # as stacked experts get when packed
        has_spare_head=shape.tied and len(tables) > 1 and export is not MLX,
        is_listed=bool(listing),
    )


def _is_quantizable(name: str, tensor: Listed, shape: ModelShape, layer: int) -> bool:
    """Whether a block's tensor is a linear's weight, or that of routed experts."""
    experts, parts = shape.experts_of(layer), name.split(".")
    if name.endswith("bias") or (experts and ROUTER_NAMES.intersection(parts)):
        return False
    if experts and len(tensor.shape) > 2:  # a convolution has a single input channel
        return tensor.shape[0] == experts.count and tensor.shape[1] > 1
    return len(tensor.shape) == 2 and parts[-1].startswith("weight")


def _is_table(key: str, tensor: Listed, shape: ModelShape) -> bool:
    rows = (shape.vocabulary, shape.vocabulary - len(LATENT_TOKENS))  # which `train` may add
    is_as_wide = tensor.shape[1:] == [shape.width] or bool(CODES.search(key))
    return is_as_wide and tensor.shape[0] in rows and not re.search("per_layer|wpe|position", key)


def _modules(shape: ModelShape, linears: Mapping[int, Linears]) -> Iterator[Module]:
    for name in table_names(shape):
        yield Module(None, name, [(shape.vocabulary, table_width(name, shape))])
    for layer, shapes in linears.items():
        yield from (Module(layer, name, [sides]) for name, sides in shapes.items())
        if experts := shape.experts_of(layer):
            yield Module(layer, experts.module, [*shape.expert_linears.values()], experts.count)


def _projected_mtp(shape: ModelShape) -> list[tuple[int, int]]:
    """A block that predicts a further token is like the last one, behind a matrix of its own."""
    last = shape.layers - 1
    count = experts.count if (experts := shape.experts_of(last)) else 0
    stacks = [(count * rows, inputs) for rows, inputs in shape.expert_linears.values() if count]
    return [(shape.width, 2 * shape.width), *shape.linears(last).values(), *stacks]


def _projected_others(shape: ModelShape) -> dict[str, Listed]:
    """Allow for norms, a router and a bias for every linear, as one vector for each block."""
    others = {}
    for layer in range(shape.layers):
        biases = sum(rows for rows, _ in shape.linears(layer).values())
        routed = experts.count if (experts := shape.experts_of(layer)) else 0
        count = biases + (NORMS_OF_A_BLOCK + routed) * shape.width
        others[f"layers.{layer}"] = Listed([count], shape.bytes_per_weight)
    if width := shape.per_layer_width:
        others["per_layer_model_projection"] = Listed([width, shape.width], shape.bytes_per_weight)
    return others
