"""The sizes from which the formulas project the cost of a job.

Bytes of memory are fitted to the peaks that the tests count on a simulated GPU, and to those that
jobs record on a CPU: see docs/figures.md.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

from gsqflow.planning.cost.hardware import THREAD_FLOPS, Machine
from gsqflow.planning.cost.sizes import Sizes
from gsqflow.planning.graph.job import Job
from gsqflow.portions import CPU_PORTIONS, LARGE_TABLE, USABLE_SHARE, Portions

GIB = 1 << 30
PROCESS_BYTES = GIB // 2  # Python with torch and transformers
CUDA_BYTES = 3 * GIB  # what its libraries and pinned batches add to that

# Bytes of one number, and then of what is held for each weight, entry or logit.
INT8, BF16, FP32, INT64 = 1, 2, 4, 8
LOADED = BF16 + FP32  # a weight that is being loaded, as stored and as computed with
SOLVED = INT8 + BF16  # a weight behind GPTQ: its code, and its value before rounding
FACTORING = 5 * FP32  # a Hessian's entry, with its drift and their factor
SCORED_LOGIT = 5 * FP32  # of both models, with their probabilities
# In forward passes: one with the gradients of both its inputs and its weights.
TRAINING_PASSES = 3
TABLE_PIECE_BYTES = GIB // 4  # for the rows of a large head that are being read or widened
HEAD_PASSES = 1.5  # one through the whole head, and a few through its likely tokens' rows
MULTIPLY_ADD = 2  # the operations for each weight that a token meets
# For each column in GPTQ: of evenly spaced codes, of the slowest GGUF type, and without Triton.
LAUNCHES, TYPED_LAUNCHES, PLAIN_LAUNCHES = 0.1, 2.2, 10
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
    launches: float = 0  # of small kernels, on a GPU
    result_bytes: int = 0  # of a lasting result
    checkpoint_bytes: int = 0
    cache_bytes: int = 0  # what each of its processes computes once, and may keep on disk


@dataclass(frozen=True)
class DeviceFigures:
    """Rough figures of a kind of device. Other work is counted in operations of its matmuls."""

    block: float  # for each operation of a block's matmuls, with all that lies between them
    float32: float  # for each operation in that type
    statistics: float  # for each operation of a Hessian's products, or of a correction by it
    float64: float
    sampling: float  # for each trained weight in each step
    rounding: float  # for each weight that GPTQ rounds to evenly spaced codes
    fitting: float  # the same for a GGUF type
    memory_speed: float  # bytes a second
    weight_bytes: int  # for each weight that is computed with
    resident_bytes: int  # for each weight of a model that generates text
    trained_bytes: int  # for each trained weight: the original, its codes, a draw and gradients


GPU_FIGURES = DeviceFigures(
    block=1.3,
    float32=4,
    statistics=4,
    float64=120,
    sampling=2e4,
    rounding=2e5,
    fitting=4e5,
    memory_speed=8e11,
    weight_bytes=BF16,
    resident_bytes=BF16,
    trained_bytes=11,
)
FLOAT32_GPU_FIGURES = replace(
    GPU_FIGURES, block=4.3, weight_bytes=FP32, resident_bytes=FP32, trained_bytes=15
)
CPU_FIGURES = DeviceFigures(
    block=1.25,
    float32=1.5,
    statistics=1.5,
    float64=3,
    sampling=2e3,
    rounding=3e3,
    fitting=4e3,
    memory_speed=2e10,
    weight_bytes=FP32,
    resident_bytes=2 * FP32,
    trained_bytes=26,
)


@cache
def _figures(machine: Machine, on_gpu: bool, in_float32: bool) -> DeviceFigures:
    if on_gpu:
        figures = FLOAT32_GPU_FIGURES if in_float32 else GPU_FIGURES
        if not machine.float32_flops:
            return figures
        ratio = machine.speed(1) / machine.float32_flops
        block = figures.block - figures.float32 + ratio if in_float32 else figures.block
        return replace(figures, block=block, float32=ratio, statistics=ratio)
    # Unless both are measured, a CPU that beats the assumed one is taken to do so in bfloat16.
    measured = None if machine.on_gpu else machine.float32_flops
    gain = max(1.0, machine.speed(0) / (measured or THREAD_FLOPS * machine.threads))
    unaided = ["float32", "float64", "sampling", "rounding", "fitting", *["block"] * in_float32]
    return replace(CPU_FIGURES, **{name: gain * getattr(CPU_FIGURES, name) for name in unaided})


class Workload:
    """A job of the whole model is measured by the largest layer."""

    def __init__(self, job: Job, sizes: Sizes, machine: Machine, in_float32: bool = False) -> None:
        """`in_float32` is for work that takes that type whatever the run's precision."""
        self.job, self.settings, self.sizes, self.machine = job, job.settings, sizes, machine
        self.config, self.shape = sizes.config, sizes.shape
        self.tokens, self.stream_bytes = sizes.tokens, sizes.stream_bytes
        self.parts = sizes.quantized_by(job)
        self.quantized = sum(part.weights for part in self.parts)
        self.on_gpu = machine.on_gpu and job.uses_gpu
        self.device = "cuda" if self.on_gpu else "cpu"
        self.portions = Portions.of_gpu(machine.planned_gpu_memory) if self.on_gpu else CPU_PORTIONS
        in_float32 |= self.on_gpu and sizes.gpu_precision == "float32"
        self.figures = _figures(machine, self.on_gpu, in_float32)
        # Of a pass's activations, over those that the formulas are fitted to.
        self.widening = FP32 // BF16 if self.on_gpu and in_float32 else 1

        shape, layer = sizes.shape, sizes.largest_layer if job.layer is None else job.layer
        active = sizes.routed_weights(layer, active=True)
        self.met_share = 1.0  # of the tokens, which the job's weights meet
        if job.shard is not None and (experts := shape.experts):
            count = len(range(*job.settings.experts))
            widths = [experts.latent or shape.width, experts.width]
            self.held = self.quantized  # weights in memory at once
            self.largest = 2 * self.quantized // 3  # in one matrix or stack: gate and up
            self.per_token = active * count // experts.count  # weights that a token meets
            self.hessian_entries = count * sum(width**2 for width in widths)
            self.looped_columns = sum(widths)
            self.met_share = 1 - (1 - count / experts.count) ** experts.active
        else:
            linears = shape.linears(layer)
            inputs = {name: columns for name, (_, columns) in linears.items()}
            distinct = (name for name in inputs if not name.endswith(_SHARE_AN_EARLIER_INPUT))
            self.held, widths = sizes.block_weights(layer), list(inputs.values())
            self.largest = max(rows * columns for rows, columns in linears.values())
            self.per_token = sizes.linear_weights(layer) + active
            self.hessian_entries = sum(inputs[name] ** 2 for name in distinct)
            # Each linear may have a type of its own, and queries and keys go in tiles.
            tiled = 2 * (self.config.gptq.row_tiles - 1) * shape.width
            self.looped_columns = sum(widths) + tiled
        self.widest = max(widths)  # of the inputs
        self.head_weights = shape.vocabulary * shape.width
        widest_table = shape.vocabulary * max(shape.width, shape.per_layer_width)

        self.block_bytes, self.table_bytes = LOADED * self.held, LOADED * sizes.table_weights
        self.stored_block_bytes = BF16 * self.held
        self.stored_table_bytes = BF16 * sizes.table_weights  # which a GPU's job keeps on the host
        self.two_blocks_bytes = 2 * FP32 * self.held  # the original and the quantized one
        self.cast_bytes = BF16 * self.held if self.widening == 1 else 0  # none in float32
        self.two_heads_bytes = (LOADED + FP32) * widest_table  # likewise
        self.held_table_bytes = self.figures.weight_bytes * sizes.table_weights  # once it is cast
        if self.on_gpu and self.head_weights > LARGE_TABLE:  # of which it holds only the head
            self.held_table_bytes = BF16 * self.head_weights
            self.table_bytes = self.held_table_bytes + TABLE_PIECE_BYTES
            self.two_heads_bytes = self.table_bytes + self.held_table_bytes
        self.hessian_bytes = 2 * FP32 * self.hessian_entries  # with their drifts
        self.routed_bytes = shape.bytes_per_weight * sizes.routed_weights(layer)
        self.kept_experts_bytes = min(self.routed_bytes, self.portions.round) if self.on_gpu else 0

        # Those of one token, in one block and in the whole model.
        attention = self.config.data.length * shape.width * (job.shard is None)
        self.forward_operations = self.figures.block * MULTIPLY_ADD * (self.per_token + attention)
        self.head_operations = MULTIPLY_ADD * self.head_weights
        self.model_operations = shape.layers * self.forward_operations + self.head_operations

    @property
    def hessian_tokens(self) -> int:
        return self.settings.hessian.sequences * self.config.data.length

    def token_bytes(self, *, per_widest: int, per_width: int) -> int:
        """Return a token's activations in a block, from bytes for each channel of two sizes."""
        return per_widest * self.widest + per_width * self.shape.width

    def pass_tokens(self, length: int | None = None) -> int:
        length = length or self.config.data.length
        return self.portions.windows_per_pass(length) * length

    def pass_bytes(self, length: int | None = None) -> int:
        """Return the activations of one pass through a block, without gradients."""
        per_widest = 8 if self.widening == 1 else 12
        return self.token_bytes(per_widest=per_widest, per_width=16) * self.pass_tokens(length)

    @property
    def embedded_bytes(self) -> int:
        """Return what embedding one pass takes, with any inputs that later layers get from it."""
        return 3 * FP32 * self.pass_tokens() * (self.shape.width + self.shape.per_layer_width)

    def round_bytes(self, tokens: int) -> int:
        """Return the size of the hidden states that go through all blocks together."""
        return min(self.portions.round, FP32 * tokens * self.shape.width)

    def rounds(self, tokens: int) -> int:
        return math.ceil(FP32 * tokens * self.shape.width / self.portions.round)

    def forward(self, tokens: int, length: int | None = None) -> Cost:
        """Return the cost of taking so many tokens through the model, a block at a time."""
        running = FP32 * self.held + self.cast_bytes + self.pass_bytes(length)
        block = max(self.block_bytes, running) + self.kept_experts_bytes
        return Cost(
            memory=self.round_bytes(tokens) + max(self.table_bytes + self.embedded_bytes, block),
            host_memory=self.stored_table_bytes,
            operations=self.model_operations * tokens,
            traffic=self.rounds(tokens) * self.sizes.base_model_bytes,
        )

    def solving_operations(self, weights: int) -> float:
        factoring = self.figures.float32 * self.widest * 0.8 * self.hessian_entries
        correcting = self.figures.statistics * self.widest * 2.5 * weights
        rounding = self.figures.fitting if self.config.uses_gguf_types else self.figures.rounding
        return factoring + correcting + rounding * weights

    def solving_launches(self, columns: float) -> float:
        """Return the kernels that GPTQ's loops over so many columns launch."""
        is_plain, is_typed = self.config.cuda.kernels == "plain", self.config.uses_gguf_types
        return columns * (PLAIN_LAUNCHES if is_plain else TYPED_LAUNCHES if is_typed else LAUNCHES)

    def statistics_operations(self, tokens: int) -> float:
        per_entry = 3.2  # for the Hessian and its drift
        return per_entry * self.figures.statistics * self.hessian_entries * tokens

    def room(self, needed: int) -> int:
        """Return what a GPU has left beside so many bytes."""
        usable = USABLE_SHARE * self.machine.planned_gpu_memory if self.on_gpu else 0
        return max(0, int(usable) - needed)

    def resident(self, cache_bytes: int) -> tuple[int, int, int]:
        """Return the bytes that generation needs, those of blocks that fit too, and the rest."""
        per_weight, tables = self.figures.resident_bytes, self.sizes.table_weights
        ends = self.held_table_bytes if self.on_gpu else per_weight * tables
        least = max(self.table_bytes, ends + self.block_bytes + cache_bytes)
        room = self.room(least) if self.on_gpu else max(0, (self.machine.host_memory or 0) - least)
        # On a GPU, `least` has the last block, while that is being loaded.
        blocks = per_weight * (self.sizes.model_weights - tables - self.held * self.on_gpu)
        held = min(blocks, room)
        return least, held, (blocks - held) * self.shape.bytes_per_weight // per_weight
