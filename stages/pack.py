"""Pack a layer's codes at their true bit width: a file for its linears, and one for each shard."""

from collections.abc import Iterable
from typing import Any

from gsqflow.config.recipe import Quant
from gsqflow.config.values import ROW
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.lookup import weight_format
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.formats.widths import Width
from gsqflow.models.experts.routed import expert_name
from gsqflow.models.experts.routing import GATE_UP, PROJECTIONS, UNGATED_PROJECTIONS
from gsqflow.planning.graph.layers import PackSettings
from gsqflow.planning.graph.result_files import PACKED, packed_shard
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.store.metrics import SOURCE, loss_span


def run(settings: PackSettings, io: JobIO) -> Metrics:
    schemes = settings.stored.schemes(io.allocation)
    sizes = {"weights": 0, "packed_bytes": 0, "least_bytes": 0}
    used: list[Quant] = []

    def save(name: str, block: QuantizedBlock[Any], experts: str | None) -> None:
        formats = {}
        for linear, weight in block.linears.items():
            scheme = schemes.of_packed(linear, experts)
            used.append(scheme)
            formats[linear] = weight_format(scheme, weight.shape[1])
            sizes["packed_bytes"] += formats[linear].size(weight)
            sizes["least_bytes"] += formats[linear].least_size(weight)
        sizes["weights"] += block.weight_count
        io.save(name, block.packed(formats))

    training: Metrics = {}
    if linears := io.inputs.get("linears"):
        save(PACKED, linears.weights(), None)
        training |= linears.metrics
    if shards := [shard for shard in io.several("shards") if shard.metrics["kept"] != SOURCE]:
        for number, shard in enumerate(shards):
            module, experts = shard.metrics["module"], range(*shard.record.settings["experts"])
            save(packed_shard(number), unstacked(shard.weights(), module, experts), module)
        bits = schemes.of_packed(module, None).bits
        training |= expert_metrics(bits, [shard.metrics for shard in shards])
    if any(scheme.format for scheme in used):
        types = dict.fromkeys(scheme.format or f"{scheme.bits}-bit" for scheme in used)
        return {"types": " ".join(types)} | sizes | training
    quant = schemes.quant
    group_size = None if quant.is_factored else quant.group_within(0) or ROW
    return {"bits": settings.bits or quant.bits, "group_size": group_size} | sizes | training


def unstacked(
    stacks: QuantizedBlock[QuantizedWeight], module: str, experts: Iterable[int]
) -> QuantizedBlock[QuantizedWeight]:
    """Return each expert's linears under names of their own."""
    linears = {}
    projections = PROJECTIONS if GATE_UP in stacks.linears else UNGATED_PROJECTIONS
    for index, expert in enumerate(experts):
        for stack, names in projections.items():
            weight = stacks.linears[stack]
            matrix, size = weight.rows(index), weight.shape[1] // len(names)
            for number, name in enumerate(names):
                rows = slice(number * size, (number + 1) * size)
                linears[expert_name(module, expert, name)] = matrix.rows(rows)
    return QuantizedBlock(linears, {})


def expert_metrics(bits: Width, shards: list[Metrics]) -> Metrics:
    initial_loss, kept_loss = loss_span(*shards) or (None, None)
    return {
        "expert_bits": bits,
        "expert_gptq_loss": initial_loss,
        "expert_loss": kept_loss,
        "shards": len(shards),
        "shards_trained": sum(shard["kept"] == "trained" for shard in shards),
        "expert_tokens": [count for shard in shards for count in shard["tokens"]],
    }
