"""The sizes from which the formulas project the cost of a job.

Bytes of memory are fitted to the peaks that the tests count on a simulated GPU, and to those that
jobs record on a CPU: see docs/figures.md.
"""

from dataclasses import dataclass

from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.cost.sizes import Sizes
from gsqflow.planning.graph.job import Job
from gsqflow.portions import CPU_PORTIONS, PROFILES, USABLE_SHARE

GIB = 1 << 30
PROCESS_BYTES = GIB // 2  # Python with torch and transformers
CUDA_BYTES = 3 * GIB  # what its libraries and pinned batches add to that
# Endings of the linears that need no Hessian of their own.
_SHARE_AN_EARLIER_INPUT = ("k_proj", "v_proj", "up_proj", "_with_mqa", "_z", "proj_a", "proj_b")


@dataclass(frozen=True, kw_only=True)
class Cost:
    memory: int = 0  # the peak of each process's tensors, on the device that it computes on
    spare_memory: int = 0  # what it also keeps on a GPU, as far as there is room
    host_memory: int = 0  # that of each process beside its GPU, if it has one
    saving_memory: int = 0  # on the host, for the whole job, while a checkpoint is written
    operations: float = 0  # of the device's usual matmuls, or as many as would take as long
    traffic: float = 0  # bytes read or written, besides the result and checkpoints
    waiting_seconds: float = 0  # that no faster matmuls would save
    result_bytes: int = 0  # of a lasting result
    checkpoint_bytes: int = 0
    cache_bytes: int = 0  # what each of its processes computes once, and may keep on disk


@dataclass(frozen=True)
class DeviceFigures:
    """Rough figures of a kind of device. Other work is counted in operations of its matmuls."""

    block: float  # for each operation of a block's matmuls, with all that lies between them
    float32: float  # for each operation in that type
    float64: float
    sampling: float  # for each trained weight in each step
    rounding: float  # for each weight that GPTQ rounds to evenly spaced codes
    fitting: float  # the same for a GGUF type
    memory_speed: float  # bytes a second
    trained_bytes: int  # for each trained weight: the original, its codes, a draw and gradients


GPU_FIGURES = DeviceFigures(
    block=1.3,
    float32=4,
    float64=120,
    sampling=2e4,
    rounding=1e6,
    fitting=2e7,
    memory_speed=8e11,
    trained_bytes=11,
)
CPU_FIGURES = DeviceFigures(
    block=1.0,
    float32=1,
    float64=3,
    sampling=2e3,
    rounding=3e4,
    fitting=3e5,
    memory_speed=2e10,
    trained_bytes=26,
)


class Workload:
    """A job of the whole model is measured by the largest layer."""

    def __init__(self, job: Job, sizes: Sizes, machine: Machine) -> None:
        self.job, self.settings, self.sizes, self.machine = job, job.settings, sizes, machine
        self.config, self.shape = sizes.config, sizes.shape
        self.tokens, self.stream_bytes = sizes.tokens, sizes.stream_bytes
        self.parts = sizes.quantized_by(job)
        self.quantized = sum(part.weights for part in self.parts)
        self.on_gpu = machine.on_gpu and job.uses_gpu
        self.device = "cuda" if self.on_gpu else "cpu"
        self.portions = machine.portions if self.on_gpu else CPU_PORTIONS
        self.figures = GPU_FIGURES if self.on_gpu else CPU_FIGURES

        shape, layer = sizes.shape, sizes.largest_layer if job.layer is None else job.layer
        active = sizes.routed_weights(layer, active=True)
        self.met_share = 1.0  # of the tokens, which the job's weights meet
        if job.shard is not None and (experts := shape.experts):
            count, widths = (
                len(range(*job.settings.experts)),
                [experts.latent or shape.width, experts.width],
            )
            self.held = self.quantized  # weights in memory at once
            self.largest = 2 * self.quantized // 3  # in one matrix or stack
            self.per_token = active * count // experts.count  # weights that a token meets
            self.hessian_entries = count * sum(width**2 for width in widths)
            self.met_share = 1 - (1 - count / experts.count) ** experts.active
        else:
            linears = shape.linears(layer)
            inputs = {name: columns for name, (_, columns) in linears.items()}
            own = (w for name, w in inputs.items() if not name.endswith(_SHARE_AN_EARLIER_INPUT))
            self.held, widths = sizes.block_weights(layer), list(inputs.values())
            self.largest = max(rows * columns for rows, columns in linears.values())
            self.per_token = sizes.linear_weights(layer) + active
            self.hessian_entries = sum(width**2 for width in own)
        self.widest = max(widths)  # of the inputs
        self.routed_bytes = shape.bytes_per_weight * sizes.routed_weights(layer)

    @property
    def block_bytes(self) -> int:
        """Those of a block that is being loaded: as stored, and in float32."""
        return 6 * self.held

    @property
    def table_bytes(self) -> int:
        """The same for the embedding and the head."""
        return 6 * self.sizes.table_weights

    @property
    def head_weights(self) -> int:
        return self.shape.vocabulary * self.shape.width

    def pass_tokens(self, length: int | None = None) -> int:
        length = length or self.config.data.length
        return max(1, PROFILES[self.device].tokens_per_pass // length) * length

    def pass_bytes(self, length: int | None = None) -> int:
        """Return those of the activations of one pass through a block, without gradients."""
        return self.pass_tokens(length) * (8 * self.widest + 16 * self.shape.width)

    def round_bytes(self, tokens: int) -> int:
        """Return those of the hidden states that go through all blocks together."""
        return min(self.portions.round, 4 * tokens * self.shape.width)

    def model_traffic(self, tokens: int) -> float:
        """Return what is read while so many tokens go through the model, a round at a time."""
        rounds = -(-4 * tokens * self.shape.width // self.portions.round)
        return rounds * self.sizes.base_model_bytes

    def whole_model_bytes(self, tokens: int, length: int | None = None) -> int:
        """Return the peak while so many tokens go through the model, a block at a time."""
        block = self.block_bytes + self.pass_bytes(length) + self.kept_experts_bytes
        return self.round_bytes(tokens) + max(self.table_bytes, block)

    @property
    def kept_experts_bytes(self) -> int:
        return min(self.routed_bytes, self.portions.round) if self.on_gpu else 0

    @property
    def forward_operations(self) -> float:
        """Those of one token in one block."""
        attention = 2 * self.config.data.length * self.shape.width * (self.job.shard is None)
        return self.figures.block * (2 * self.per_token + attention)

    @property
    def model_operations(self) -> float:
        """Those of one token in the whole model."""
        return self.shape.layers * self.forward_operations + 2 * self.head_weights

    @property
    def solving_bytes(self) -> int:
        """The block and its results; a Hessian, its drift and their factor; and one matrix."""
        return 9 * self.held + 20 * self.widest**2 + 24 * self.largest

    def solving_operations(self, weights: int | None = None) -> float:
        figures, weights = self.figures, self.held if weights is None else weights
        factoring = 1.3 * self.widest * self.hessian_entries + 2.4 * self.widest * weights
        rounding = figures.fitting if self.config.uses_gguf_types else figures.rounding
        return figures.float64 * factoring + rounding * weights

    def statistics_operations(self, tokens: int) -> float:
        return 3.2 * self.figures.float32 * self.hessian_entries * tokens

    def room(self, needed: int) -> int:
        """Return what a GPU has left beside so many bytes."""
        usable = USABLE_SHARE * self.machine.planned_gpu_memory if self.on_gpu else 0
        return max(0, int(usable) - needed)

    def scoring(self, windows: int, length: int) -> Cost:
        """Return the cost of scoring a model against the original."""
        tokens, logits = windows * length, 20 * 128 * self.shape.vocabulary
        heads = self.round_bytes(2 * tokens) + 10 * self.head_weights + logits
        head = 2 * self.head_weights * (self.figures.float32 - 1)
        return Cost(
            memory=max(self.whole_model_bytes(2 * tokens, length), heads),
            host_memory=2 * self.sizes.table_weights,
            operations=2 * (self.model_operations + head) * tokens,
            traffic=2 * self.model_traffic(2 * tokens),
        )

    def resident(self, cache_bytes: int) -> tuple[int, int, int]:
        """Return the bytes that generation needs, those of blocks that fit too, and the rest."""
        each, blocks = 2 if self.on_gpu else 8, self.sizes.model_weights - self.sizes.table_weights
        least = max(
            self.table_bytes, each * self.sizes.table_weights + self.block_bytes + cache_bytes
        )
        room = self.room(least) if self.on_gpu else max(0, (self.machine.host_memory or 0) - least)
        held = min(each * blocks, room)
        return least, held, (each * blocks - held) * self.shape.bytes_per_weight // each

    @property
    def distillation_tokens(self) -> int:
        text = self.config.distill_text or self.config.data
        return (text.sequences + text.held_out + self.config.distill_held_out) * text.length
