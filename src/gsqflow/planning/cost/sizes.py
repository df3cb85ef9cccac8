"""Counts of weights, and the size of the result, projected from config.json alone."""

from functools import cache, cached_property

from gsqflow.config.groups import in_part
from gsqflow.config.schemes import Schemes
from gsqflow.export.declarations import DENSE, GGUF, HF, Export, Part, exports_of
from gsqflow.formats.table import MXFP4, MXFP4_BITS, TRAINABLE
from gsqflow.models.shape import SLICE_WEIGHTS
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.resolve.size_range import file_bytes
from gsqflow.planning.resolve.table_choices import quantized_tables, table_width

INT8_BYTES = 1 + 2 / 32  # of an activation, with its share of a scale

# A packed layer has each code of a codebook by itself, and whole bytes for a sub-block's scales.
CODEBOOK_BITS, SUB_SCALE_BITS = 4.4, 0.5


class Sizes:
    def __init__(self, plan: Plan, suits_bfloat16: bool = True) -> None:
        config, shape, choices = plan.config, plan.spec.model.shape, plan.choices
        allocates, refined_parts = "allocate" in plan.jobs, plan.spec.refined_parts
        self.config, self.shape, self.choices = config, shape, choices
        self.whole_layer = cache(self._whole_layer)
        self.tokens = (config.data.sequences + config.data.held_out) * config.data.length
        auto = "bfloat16" if suits_bfloat16 else "float32"
        self.gpu_precision = auto if config.cuda.precision == "auto" else config.cuda.precision
        self.activation_bytes = shape.bytes_per_weight if suits_bfloat16 else 4  # of a stored one
        each = INT8_BYTES if config.activation_type == "int8" else self.activation_bytes
        self.stream_bytes = int(self.tokens * shape.width * each)
        # Gemma 4's inputs by layer, on both streams.
        self.side_bytes = 2 * self.tokens * shape.per_layer_width * self.activation_bytes
        self.table_weights, self.model_weights = shape.table_weights, shape.weights
        self.base_model_bytes = self.model_weights * shape.bytes_per_weight
        chosen = [part for layer in choices for part in self.whole_layer(layer)]
        tables = [self._table(*table) for table in quantized_tables(config, shape).items()]
        weights, packed = sum(part.weights for part in chosen), self.packed_bytes(chosen)
        if allocates and (target := config.target_bits):
            bits = min(target, config.probe.bits[-1])
            packed = int(weights * bits / 8) + self.scale_bytes(chosen)
        chosen, weights = chosen + tables, weights + sum(part.weights for part in tables)
        exports = exports_of(config.export)
        sizes = {
            export: self._bytes_in(export, chosen) for export in exports if export.is_quantized
        }
        sizes[HF] = packed + self.packed_bytes(tables)  # also those of the packed layers
        scored = next(iter(sizes))
        unquantized = self.base_model_bytes - weights * shape.bytes_per_weight
        in_mxfp4 = (layer for layer, types in config.formats.items() if MXFP4 in types.values())
        kept = sum(map(self.routed_weights, in_mxfp4))
        unquantized -= int(kept * (shape.bytes_per_weight - MXFP4_BITS / 8))
        if most := config.target_bytes:
            if plan.spec.size_range:
                most = min(most, file_bytes(plan.spec.size_range.greatest))
            sizes = dict.fromkeys(sizes, most - unquantized)
        sizes[DENSE] = self.base_model_bytes - unquantized
        self.export_bytes = {export.name: unquantized + size for export, size in sizes.items()}
        if refined_parts:
            refined = sum(path.stat().st_size for path in refined_parts if path.exists())
            self.export_bytes[GGUF.name] = refined
        self.model_bytes, self.packed_model_bytes = self.export_bytes[scored.name], sizes[HF]
        self.quantized_weights = weights
        # What is shown goes by the user's own model, which has no padding.
        self.original_bytes = plan.spec.original_shape.weights * shape.bytes_per_weight
        growth = self.base_model_bytes / self.original_bytes
        self.bits_per_weight = 8 * growth * sizes[scored] / weights if weights else 16.0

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
        return self._bytes_in(HF, parts)

    def pack_bytes(self, parts: list[Part]) -> int:
        """What some linears take in their packed layer, which may be more than in an export."""
        if not self.config.uses_gguf_types:
            is_chosen = self.config.target_bytes or self.config.target_bits
            share = sum(part.weights for part in parts) / max(1, self.quantized_weights)
            return int(share * self.packed_model_bytes) if is_chosen else self.packed_bytes(parts)
        weights = sum(part.weights for part in parts)
        exported = self.bits_per_weight * weights / 8
        if not self.config.target_bytes:
            exported = self._bytes_in(GGUF, parts) if GGUF.name in self.config.export else exported
        return int(max(CODEBOOK_BITS * weights / 8, exported + SUB_SCALE_BITS * weights / 8))

    def _bytes_in(self, export: Export, parts: list[Part]) -> int:
        return sum(export.projected_bytes(part, self.config, self.shape) for part in parts)

    def _table(self, name: str, choice: str | int | None) -> Part:
        largest = TRAINABLE[-1] if self.config.chooses_types else 8
        scheme = self.config.quant.stored_as(choice or largest)
        assert scheme
        width = table_width(name, self.shape)
        return Part(self.shape.vocabulary * width, width, scheme)

    def _whole_layer(self, layer: int) -> list[Part]:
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
        if not (self.choices[layer].experts and (experts := self.shape.experts)):
            return []
        schemes = Schemes.of_layer(self.config, layer)
        return [
            Part(count * rows * columns, columns, schemes.of_projection(experts.module, name))
            for name, (rows, columns) in self.shape.expert_linears.items()
        ]
