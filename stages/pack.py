"""Pack a layer's codes at their true bit width: a file for its linears, and one for each shard."""

from collections.abc import Iterable

from torch import Tensor

from gsqflow.models.experts import expert_name
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.experts import PROJECTIONS
from gsqflow.quant.grid import QuantizedWeight
from gsqflow.quant.packing import PACKED_PARTS, SHAPE
from gsqflow.runner.context import Context, Figures
from gsqflow.tensor_files import PACKED, WEIGHTS, packed_shard


def run(job: Context) -> Figures:
    figures = job.config.recipe(job.layer).quant.model_dump() | {"weights": 0, "packed_bytes": 0}
    shards = []
    for role, trained in job.job.reads.items():
        block, record = QuantizedBlock.from_tensors(job.load(role, WEIGHTS)), job.record(role)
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
