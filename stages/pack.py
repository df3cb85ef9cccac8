"""Pack a layer's codes at their true bit width: a file for its linears, and one for each shard."""

import math
from collections.abc import Iterable

from torch import Tensor

from gsqflow.models.experts import expert_name
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.experts import PROJECTIONS
from gsqflow.quant.grid import QuantizedWeight
from gsqflow.quant.packing import PACKED_PARTS, SHAPE
from gsqflow.runner.context import Context, Figures
from gsqflow.tensor_files import PACKED, packed_shard
from gsqflow.widths import information_bits


def run(job: Context) -> Figures:
    figures = job.recipe.quant.model_dump(include={"bits", "group_size"})
    figures |= {"weights": 0, "packed_bytes": 0, "least_bytes": 0}
    shards = []
    for role, trained in job.job.reads.items():
        block, record = job.weights(role), job.record(role)
        if trained.shard is None:
            bits = {name: scheme.bits for name, scheme in job.schemes(block.linears).items()}
            figures |= record.figures
        else:
            block = unstacked(block, record.figures["module"], trained.experts)
            bits = dict.fromkeys(block.linears, trained.settings["bits"])
            shards.append(record.figures | {"bits": trained.settings["bits"]})
        tensors = block.packed(bits)
        job.save(PACKED if trained.shard is None else packed_shard(trained.shard), tensors)
        figures["weights"] += sum(weight.codes.numel() for weight in block.linears.values())
        figures["packed_bytes"] += packed_bytes(tensors)
        figures["least_bytes"] += sum(
            math.ceil(weight.codes.numel() * information_bits(bits[name]) / 8)
            + weight.scales.nbytes
            for name, weight in block.linears.items()
        )
    return figures | (expert_figures(shards) if shards else {})


def unstacked(stacks: QuantizedBlock, module: str, experts: Iterable[int]) -> QuantizedBlock:
    """Return each expert's linears under names of their own."""
    linears = {}
    for place, expert in enumerate(experts):
        for stack, names in PROJECTIONS.items():
            weight = stacks.linears[stack]
            parts = (tensor[place].chunk(len(names)) for tensor in (weight.codes, weight.scales))
            for name, codes, scales in zip(names, *parts, strict=True):
                linears[expert_name(module, expert, name)] = QuantizedWeight(codes, scales.clone())
    return QuantizedBlock(linears, {})


def packed_bytes(tensors: dict[str, Tensor]) -> int:
    counted = (name for name in tensors if name.endswith(PACKED_PARTS) and not name.endswith(SHAPE))
    return sum(tensors[name].nbytes for name in counted)


def expert_figures(shards: list[Figures]) -> Figures:
    return {
        "expert_bits": shards[0]["bits"],
        "expert_gptq_loss": sum(shard["gptq_loss"] for shard in shards),
        "expert_loss": sum(shard[f"{shard['kept']}_loss"] for shard in shards),
        "shards": len(shards),
        "shards_trained": sum(shard["kept"] == "trained" for shard in shards),
        "expert_tokens": [count for shard in shards for count in shard["tokens"]],
    }
