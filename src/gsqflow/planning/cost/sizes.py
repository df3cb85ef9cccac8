"""Counts of weights, and the size of the result, projected from config.json alone."""

from dataclasses import dataclass
from functools import cached_property

from gsqflow.config.groups import in_part
from gsqflow.config.recipe import Quant
from gsqflow.formats.ranks import factor_bytes
from gsqflow.formats.table import TRAINABLE, TYPES
from gsqflow.models.shape import SLICE_WEIGHTS
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.resolve.table_choices import quantized_tables

INT8_BYTES = 1 + 2 / 32  # of an activation, with its share of a scale


@dataclass(frozen=True)
class Part:
    """Some weights under one scheme."""

    weights: int
    inputs: int
    scheme: Quant
    name: str = ""


class Sizes:
    def __init__(self, plan: Plan) -> None:
        config, shape, choices = plan.config, plan.spec.model.shape, plan.choices
        allocates, refined_parts = "allocate" in plan.jobs, plan.spec.refined_parts
        self.config, self.shape, self.choices = config, shape, choices
        self.tokens = (config.data.sequences + config.data.held_out) * config.data.length
        each = INT8_BYTES if config.activation_type == "int8" else shape.bytes_per_weight
        self.stream_bytes = int(self.tokens * shape.width * each)
        self.table_weights, self.model_weights = shape.table_weights, shape.weights
        self.base_model_bytes = self.model_weights * shape.bytes_per_weight
        chosen = [part for layer in choices for part in self.whole_layer(layer)]
        tables = [self._table(choice) for choice in quantized_tables(config, shape).values()]
        weights, packed = sum(part.weights for part in chosen), self.packed_bytes(chosen)
        if allocates and (target := config.target_bits):
            bits = min(target, config.probe.bits[-1])
            packed = int(weights * bits / 8) + self.scale_bytes(chosen)
        chosen, weights = chosen + tables, weights + sum(part.weights for part in tables)
        sizes = {"hf": packed + self.packed_bytes(tables)}
        if "gguf" in config.export:
            sizes["gguf"] = sum(map(self._gguf_bytes, chosen))
        dense = self.base_model_bytes - weights * shape.bytes_per_weight
        if config.target_bytes:
            # Until they are chosen, the types are the largest, and the bits the config's own.
            most = sizes["gguf"] if config.chooses_types else weights + self.scale_bytes(chosen)
            sizes = dict.fromkeys(sizes, min(most, config.target_bytes - dense))
        self.export_bytes = {name: dense + size for name, size in sizes.items()}
        self.export_bytes["dense"] = self.base_model_bytes
        if refined_parts:
            self.export_bytes["gguf"] = sum(p.stat().st_size for p in refined_parts if p.exists())
        scored = "gguf" if "gguf" in config.export and "hf" not in config.export else "hf"
        self.model_bytes, self.packed_model_bytes = self.export_bytes[scored], sizes["hf"]
        self.quantized_weights = weights
        self.bits_per_weight = 8 * sizes[scored] / weights if weights else 16.0

    def linear_weights(self, layer: int) -> int:
        """The weights of a block other than its routed experts, quantized or not."""
        return sum(rows * columns for rows, columns in self.shape.linears(layer).values())

    def block_weights(self, layer: int) -> int:
        """The most of a block that is in memory, counting a slice of experts as it is read."""
        sliced = min(self.routed_weights(layer), max(SLICE_WEIGHTS, self.shape.expert_weights))
        return self.linear_weights(layer) + 2 * sliced

    @cached_property
    def largest_layer(self) -> int:
        return max(range(self.shape.layers), key=self.block_weights)

    def routed_weights(self, layer: int, active: bool = False) -> int:
        """The weights of a block's routed experts: all, or those that one token meets."""
        experts = self.shape.experts_of(layer)
        if experts is None:
            return 0
        return (experts.active if active else experts.count) * self.shape.expert_weights

    def quantized_by(self, job: Job) -> list[Part]:
        """Return the linears of a layer's job, or the experts of a shard's."""
        if job.layer not in self.choices:
            return []
        if job.shard is not None:
            return self._experts(job.layer, len(range(*job.settings.experts)))
        return self._linears(job.layer, job.phase)

    def scale_bytes(self, parts: list[Part]) -> int:
        widths = {"model": self.shape.bytes_per_weight, "float16": 2}
        return sum(
            part.weights // part.scheme.group_within(part.inputs) * widths[part.scheme.scale_type]
            for part in parts
        )

    def packed_bytes(self, parts: list[Part]) -> int:
        return sum(map(self._part_bytes, parts))

    def _part_bytes(self, part: Part) -> int:
        scheme, outputs = part.scheme, part.weights // part.inputs
        if scheme.is_factored:
            rank = scheme.rank(part.name, outputs, part.inputs)
            return factor_bytes(outputs, part.inputs, rank, scheme.paths)
        if scheme.format:
            return self._gguf_bytes(part)
        return scheme.packed_bytes(outputs, part.inputs, self.shape.bytes_per_weight)

    def _gguf_bytes(self, part: Part) -> int:
        name = part.scheme.gguf_type(part.inputs, self.config.gguf.avoid)
        return TYPES[name].bytes_for(part.weights)

    def _table(self, choice: str | int | None) -> Part:
        largest = TRAINABLE[-1] if self.config.chooses_types else 8
        scheme = self.config.quant.stored_as(choice or largest)
        assert scheme
        return Part(self.shape.vocabulary * self.shape.width, self.shape.width, scheme)

    def whole_layer(self, layer: int) -> list[Part]:
        experts = self.shape.experts.count if self.shape.experts else 0
        return self._linears(layer, None) + self._experts(layer, experts)

    def _linears(self, layer: int, phase: str | None) -> list[Part]:
        shapes = self.shape.linears(layer)
        return [
            Part(shapes[name][0] * shapes[name][1], shapes[name][1], scheme, name)
            for name, scheme in self.choices[layer].linears.items()
            if in_part(name, phase)
        ]

    def _experts(self, layer: int, count: int) -> list[Part]:
        if not (scheme := self.choices[layer].experts):
            return []
        shapes = self.shape.expert_linears.values()
        return [Part(count * rows * columns, columns, scheme) for rows, columns in shapes]
