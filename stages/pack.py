"""Pack a layer's codes at their true bit width: a file for its linears, and one for each shard."""

import math
from collections.abc import Callable, Iterable

from gsqflow.config.recipe import Quant
from gsqflow.config.values import ROW
from gsqflow.formats.binary_factors import FactoredBlock
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import QuantizedWeight
from gsqflow.formats.table import TYPES
from gsqflow.formats.widths import Width, information_bits, stored_bits
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.experts import expert_name
from gsqflow.models.routing import PROJECTIONS
from gsqflow.tensor_files import PACKED, WEIGHTS, packed_shard


def run(job: JobIO) -> Metrics:
    quant = job.recipe.quant
    metrics: Metrics = {"bits": quant.bits, "group_size": quant.group_within(0) or ROW}
    if "factor_train" in job.job.reads:
        return metrics | pack_factors(job)
    metrics |= {"weights": 0, "packed_bytes": 0, "least_bytes": 0}
    shards = []
    for role, trained in job.job.reads.items():
        block, record = job.weights(role), job.record(role)
        if trained.shard is None:
            schemes = job.schemes(block.linears)
            metrics |= record.metrics
        else:
            block = unstacked(block, module := record.metrics["module"], trained.experts)
            schemes = dict.fromkeys(block.linears, job.schemes([module])[module])
            shards.append(record.metrics | {"bits": trained.settings["bits"]})
        tensors = block.packed({name: scheme.bits for name, scheme in schemes.items()})
        job.save(PACKED if trained.shard is None else packed_shard(trained.shard), tensors)
        metrics["weights"] += block.weight_count
        for name, weight in block.linears.items():
            metrics["packed_bytes"] += size_of(weight, schemes[name], stored_bits)
            metrics["least_bytes"] += size_of(weight, schemes[name], information_bits)
    return metrics | (expert_metrics(shards) if shards else {})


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


def pack_factors(job: JobIO) -> Metrics:
    block = FactoredBlock.from_tensors(job.load("factor_train", WEIGHTS))
    job.save(PACKED, tensors := block.packed())
    size = sum(tensor.nbytes for name, tensor in tensors.items() if name not in block.norms)
    sizes = {"weights": block.weight_count, "packed_bytes": size, "least_bytes": size}
    return {"group_size": None} | sizes | job.record("factor_train").metrics


def expert_metrics(shards: list[Metrics]) -> Metrics:
    return {
        "expert_bits": shards[0]["bits"],
        "expert_gptq_loss": sum(shard["gptq_loss"] for shard in shards),
        "expert_loss": sum(shard[f"{shard['kept']}_loss"] for shard in shards),
        "shards": len(shards),
        "shards_trained": sum(shard["kept"] == "trained" for shard in shards),
        "expert_tokens": [count for shard in shards for count in shard["tokens"]],
    }
