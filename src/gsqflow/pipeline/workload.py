"""The sizes from which a stage's declaration projects the cost of a job."""

from dataclasses import dataclass

from gsqflow.config.groups import MLP, phase_of
from gsqflow.pipeline.job import Job
from gsqflow.pipeline.sizes import Sizes

GIB = 1 << 30
PROCESS_BYTES = GIB  # Python with torch and transformers
CUDA_BYTES = 3 * GIB  # what its libraries add to that
PINNED_BYTES = 3 * GIB  # for batches on their way to a GPU
CHECKPOINT_BYTES_PER_WEIGHT = 32  # up to four logits and their momenta
# Endings of the linears that need no Hessian of their own.
_SHARE_AN_EARLIER_INPUT = ("k_proj", "v_proj", "up_proj", "_with_mqa", "_z", "proj_a", "proj_b")


@dataclass(frozen=True, kw_only=True)
class Cost:
    memory: int = 0  # the peak beyond a bare process, if the job computes on the CPU
    host_memory: int | None = None  # the peak outside its GPUs; by default as if it had none
    operations: float = 0
    traffic: float = 0  # bytes read or written
    waiting_seconds: float = 0  # that no faster hardware would save
    result_bytes: int = 0  # of a lasting result
    checkpoint_bytes: int = 0
    cache_bytes: int = 0  # what each of its processes computes once, and may keep on disk


class Workload:
    """A job of the whole model is measured by the largest layer."""

    def __init__(self, job: Job, sizes: Sizes) -> None:
        self.job, self.settings, self.sizes = job, job.settings, sizes
        self.config, self.shape = sizes.config, sizes.shape
        self.tokens, self.stream_bytes = sizes.tokens, sizes.stream_bytes
        self.parts = sizes.quantized_by(job)
        self.quantized = sum(part.weights for part in self.parts)

        shape, layer = sizes.shape, sizes.largest_layer if job.layer is None else job.layer
        active = sizes.routed_weights(layer, active=True)
        if job.shard is not None and shape.experts:
            count, widths = len(job.experts), [shape.width, shape.experts.width]
            self.held = self.quantized  # weights in memory at once
            self.per_token = active * count // shape.experts.count  # weights that a token meets
            self.hessian_entries = count * sum(width**2 for width in widths)
        else:
            inputs = {name: columns for name, (_, columns) in shape.linears(layer).items()}
            own = (w for name, w in inputs.items() if not name.endswith(_SHARE_AN_EARLIER_INPUT))
            self.held, widths = sizes.block_weights(layer), list(inputs.values())
            self.per_token = sizes.linear_weights(layer) + active
            self.hessian_entries = sum(width**2 for width in own)
        self.widest = max(widths)  # of the inputs

    @property
    def block_bytes(self) -> int:
        return 6 * self.held

    @property
    def table_bytes(self) -> int:
        """Those of the embedding and the head."""
        return 6 * self.sizes.table_weights

    @property
    def hidden_bytes(self) -> int:
        """The activations of one pass through a block."""
        tokens = max(1024, self.config.data.length)
        return 4 * tokens * (12 * self.shape.width + 6 * self.widest)

    @property
    def forward_operations(self) -> int:
        """Those of one token in one block."""
        return 2 * self.per_token + 2 * self.config.data.length * self.shape.width

    @property
    def solving_bytes(self) -> int:
        return 5 * self.block_bytes + 8 * self.hessian_entries + 40 * self.widest**2

    @property
    def solving_operations(self) -> int:
        return 100 * self.widest * self.hessian_entries

    @property
    def generating_host_bytes(self) -> int:
        """The host's peak while a GPU holds the whole model."""
        return CUDA_BYTES + PROCESS_BYTES + self.sizes.base_model_bytes

    def training(self, bytes_per_weight: int, result_bytes: int) -> Cost:
        """Return the cost of training a layer or a shard."""
        trained = self.settings["steps"] * self.settings["batch"] * self.config.data.length
        checkpoint = CHECKPOINT_BYTES_PER_WEIGHT * self.quantized
        processes = self.job.launch(self.config).processes
        return Cost(
            memory=bytes_per_weight * self.quantized + self.block_bytes + self.hidden_bytes,
            host_memory=processes * (PROCESS_BYTES + CUDA_BYTES + PINNED_BYTES) + 2 * checkpoint,
            operations=self.forward_operations * (5 * trained + self.tokens),
            traffic=2 * self.stream_bytes * (1 + trained / self.tokens),
            result_bytes=result_bytes,
            checkpoint_bytes=checkpoint if trained else 0,
            cache_bytes=int(self._cached_streams * self.stream_bytes),
        )

    def scoring(self) -> Cost:
        scored = self.config.eval.windows * self.config.eval.length
        return Cost(
            memory=2 * self.block_bytes + 3 * self.table_bytes + self.hidden_bytes + GIB,
            operations=8 * self.sizes.model_weights * scored,
            traffic=4 * self.sizes.base_model_bytes,
        )

    @property
    def distillation_tokens(self) -> int:
        text = self.config.distill_text or self.config.data
        return (text.sequences + text.held_out) * text.length

    @property
    def _cached_streams(self) -> float:
        """A shard's inputs and targets, or the output of attention if that is not trained."""
        if self.job.shard is not None and (experts := self.shape.experts):
            return 2 * min(1.0, experts.active * len(self.job.experts) / experts.count)
        assert self.job.layer is not None
        linears = self.sizes.choices[self.job.layer].linears
        return self.job.phase == MLP or all(phase_of(name) == MLP for name in linears)
