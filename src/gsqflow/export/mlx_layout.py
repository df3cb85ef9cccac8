"""Which of a model's tensors make up each one of an MLX export."""

from collections.abc import Iterator
from dataclasses import dataclass

from gsqflow.export.mlx_families import DENSE_GRANITE, FAMILIES, Family
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.layout import BIAS
from gsqflow.models.experts.routed import Experts, expert_name
from gsqflow.models.shape import read_model_config


@dataclass(frozen=True)
class MlxTensor:
    key: str
    names: tuple[str, ...]  # in the model: its own, or that of each expert's linear in a stack
    experts: Experts | None = None  # if it is their stack, or their biases
    part: int = 0  # which of so many equal `parts` of the outputs it holds
    parts: int = 1

    @property
    def path(self) -> str:
        """The module's, as config.json names it."""
        return self.key.rpartition(".")[0]

    @property
    def is_stack(self) -> bool:
        return self.experts is not None and self.key.endswith(".weight")


def mlx_tensors(model: BlockModel) -> Iterator[MlxTensor]:
    """Yield all that the language model needs, as far as its checkpoint has that."""
    family, (_, head) = _family(model), model.table_names
    body, ends = model.blocks_name.rpartition(".")[0] + ".", set(model.end_keys())
    for name, key in model.source_keys.items():
        if key in ends and name != head and name.startswith(body):
            yield MlxTensor(family.body + _renamed(family, name.removeprefix(body)), (name,))
    if not model.is_tied:
        for name in (head, head.removesuffix("weight") + "bias"):
            if name in model.source_keys:
                yield MlxTensor(f"{family.head}.{name.rpartition('.')[2]}", (name,))
    for layer in range(len(model.blocks)):
        yield from _in_block(model, layer, family)


def unheld_keys(model: BlockModel) -> set[str]:
    """Return the source's keys that no tensor is made of, such as those of a vision tower."""
    held = set()
    for tensor in mlx_tensors(model):
        held |= {model.source_keys.get(name) for name in tensor.names}
        held |= {*tensor.experts.keys} if tensor.experts else set()
    return set(model.checkpoint.keys) - held


def _family(model: BlockModel) -> Family:
    kind = read_model_config(model.folder)["model_type"]
    return DENSE_GRANITE if kind == "granitemoehybrid" and not model.experts(0) else FAMILIES[kind]


def _in_block(model: BlockModel, layer: int, family: Family) -> Iterator[MlxTensor]:
    prefix, experts = model.prefix(layer), model.experts(layer)
    block = f"{family.body}{family.blocks}.{layer}."
    for name in model.blocks[layer].state_dict():
        module, _, leaf = name.rpartition(".")
        if prefix + name not in model.source_keys or (experts and module == experts.local_name):
            continue
        keys = [f"{part}.{leaf}" for part in family.split.get(module, ())]
        for number, key in enumerate(keys := keys or [_renamed(family, name)]):
            yield MlxTensor(block + key, (prefix + name,), None, number, len(keys))
    if not experts:
        return
    for stack, projections in experts.projections.items():
        for number, projection in enumerate(projections):
            start = block + _renamed(family, f"{experts.local_name}.{projection}.")
            linears = (expert_name(experts.name, n, projection) for n in range(experts.count))
            if experts.keys:
                yield MlxTensor(f"{start}weight", tuple(f"{n}.weight" for n in linears), experts)
            if stack in experts.bias_keys:
                biases = (f"{experts.name}.{stack}{BIAS}",)
                yield MlxTensor(f"{start}bias", biases, experts, number, len(projections))


def _renamed(family: Family, name: str) -> str:
    start = next(filter(name.startswith, family.renamed), "")
    return family.renamed.get(start, "") + name.removeprefix(start)
