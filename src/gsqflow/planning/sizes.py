"""Counts of weights, and the size of the result, projected from config.json alone."""

from gsqflow.config.schema import Quant
from gsqflow.planning.jobs import Job
from gsqflow.planning.plan import Plan


class Sizes:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._shape = shape = plan.spec.model.shape
        self.table_weights = shape.vocabulary * shape.width * (1 if shape.tied else 2)
        self.model_weights = self.table_weights + sum(
            self.linear_weights(layer) + self.routed_weights(layer) for layer in range(shape.layers)
        )
        self.base_model_bytes = self.model_weights * shape.bytes_per_weight
        chosen = [part for layer in plan.layers for part in self._chosen(layer)]
        weights, packed = sum(count for count, _ in chosen), self._packed_bytes(chosen)
        self.model_bytes = self.base_model_bytes - weights * shape.bytes_per_weight + packed
        self.bits_per_weight = 8 * packed / weights

    def linear_weights(self, layer: int) -> int:
        """The weights of a block other than its routed experts, quantized or not."""
        return sum(rows * columns for rows, columns in self._shape.linears(layer).values())

    def routed_weights(self, layer: int, active: bool = False) -> int:
        """The weights of a block's routed experts: all, or those that one token meets."""
        experts = self._shape.experts_of(layer)
        if experts is None:
            return 0
        return (experts.active if active else experts.count) * self._shape.expert_weights

    def quantized_by(self, job: Job) -> list[tuple[int, Quant]]:
        """Return the weight count and the scheme of each part that a layer's job works on."""
        if job.layer not in self._plan.choices:
            return []
        choice = self._plan.choices[job.layer]
        if job.shard is not None and choice.experts:
            return [(len(job.experts) * self._shape.expert_weights, choice.experts)]
        return self._chosen(job.layer)[: None if job.stage == "pack" else len(choice.linears)]

    def scale_bytes(self, parts: list[tuple[int, Quant]]) -> int:
        return sum(count // q.group_size for count, q in parts) * self._shape.bytes_per_weight

    def packed_bytes(self, job: Job) -> int:
        return self._packed_bytes(self.quantized_by(job))

    def _packed_bytes(self, parts: list[tuple[int, Quant]]) -> int:
        return sum(count * scheme.bits // 8 for count, scheme in parts) + self.scale_bytes(parts)

    def _chosen(self, layer: int) -> list[tuple[int, Quant]]:
        choice, shapes = self._plan.choices[layer], self._shape.linears(layer)
        parts = [(shapes[name][0] * shapes[name][1], q) for name, q in choice.linears.items()]
        return [*parts, (self.routed_weights(layer), choice.experts)] if choice.experts else parts
