"""Pack a layer's codes at their true bit width: a file for its linears, and one for each shard."""

import math
from collections.abc import Callable, Iterable

from gsqflow.config.recipe import Quant
from gsqflow.config.values import ROW
from gsqflow.gguf_file.types import TYPES
from gsqflow.models.experts import expert_name
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.experts import PROJECTIONS
from gsqflow.quant.factors import FactoredBlock
from gsqflow.quant.grid import QuantizedWeight
from gsqflow.runner.context import Context, Figures
from gsqflow.tensor_files import PACKED, WEIGHTS, packed_shard
from gsqflow.widths import Width, information_bits, stored_bits


def run(job: Context) -> Figures:
    quant = job.recipe.quant
    figures: Figures = {"bits": quant.bits, "group_size": quant.group_within(0) or ROW}
    if "factor_train" in job.job.reads:
        return figures | pack_factors(job)
    figures |= {"weights": 0, "packed_bytes": 0, "least_bytes": 0}
    shards = []
    for role, trained in job.job.reads.items():
        block, record = job.weights(role), job.record(role)
        if trained.shard is None:
            schemes = job.schemes(block.linears)
            figures |= record.figures
        else:
            block = unstacked(block, module := record.figures["module"], trained.experts)
            schemes = dict.fromkeys(block.linears, job.schemes([module])[module])
            shards.append(record.figures | {"bits": trained.settings["bits"]})
        tensors = block.packed({name: scheme.bits for name, scheme in schemes.items()})
        job.save(PACKED if trained.shard is None else packed_shard(trained.shard), tensors)
        figures["weights"] += block.weight_count
        for name, weight in block.linears.items():
            figures["packed_bytes"] += size_of(weight, schemes[name], stored_bits)
            figures["least_bytes"] += size_of(weight, schemes[name], information_bits)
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


def size_of(weight: QuantizedWeight, scheme: Quant, width: Callable[[Width], float]) -> int:
    """A GGUF type counts as it is in that file."""
    count = weight.codes.numel()
    if scheme.format:
        return TYPES[scheme.format].bytes_for(count)
    return math.ceil(count * width(scheme.bits) / 8) + weight.scales.nbytes


def pack_factors(job: Context) -> Figures:
    block = FactoredBlock.from_tensors(job.load("factor_train", WEIGHTS))
    job.save(PACKED, tensors := block.packed())
    size = sum(tensor.nbytes for name, tensor in tensors.items() if name not in block.norms)
    sizes = {"weights": block.weight_count, "packed_bytes": size, "least_bytes": size}
    return {"group_size": None} | sizes | job.record("factor_train").figures


def expert_figures(shards: list[Figures]) -> Figures:
    return {
        "expert_bits": shards[0]["bits"],
        "expert_gptq_loss": sum(shard["gptq_loss"] for shard in shards),
        "expert_loss": sum(shard[f"{shard['kept']}_loss"] for shard in shards),
        "shards": len(shards),
        "shards_trained": sum(shard["kept"] == "trained" for shard in shards),
        "expert_tokens": [count for shard in shards for count in shard["tokens"]],
    }
