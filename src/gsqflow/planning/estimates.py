"""Disk, memory and time that a plan will need, projected from config.json alone."""

from collections.abc import Collection

from gsqflow.planning.jobs import Job
from gsqflow.planning.plan import Plan

GIB = 1 << 30
PROCESS_BYTES = GIB  # Python with torch and transformers
CUDA_BYTES = 3 * GIB  # what its libraries add to that
CHECKPOINT_BYTES_PER_WEIGHT = 32  # up to four logits and their momenta
# Slow on purpose: these set time limits, and a limit that is too short kills the job.
GPU_FLOPS, THREAD_FLOPS, DISK_BYTES_PER_SECOND = 2e13, 1e10, 5e7
SECONDS_PER_GENERATED_TOKEN = 0.1


class Estimates:
    """Assumes blocks of attention and a gated MLP."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._config = plan, plan.config
        self._shape = shape = plan.spec.model.shape
        self._mlp = shape.mlp_width or 4 * shape.width
        self.block_weights = shape.width * (
            2 * (shape.query_width + shape.key_width) + 3 * self._mlp
        )
        self._table_weights = shape.vocabulary * shape.width * (1 if shape.tied else 2)
        self._model_weights = shape.layers * self.block_weights + self._table_weights
        self._hessian_entries = 2 * shape.width**2 + shape.query_width**2 + self._mlp**2
        data = self._config.data
        self._tokens = (data.sequences + data.held_out) * data.length
        self._stream_bytes = self._tokens * shape.width * shape.bytes_per_weight

    @property
    def base_model_bytes(self) -> int:
        return self._model_weights * self._shape.bytes_per_weight

    @property
    def model_bytes(self) -> int:
        dense = len(self._plan.layers) * self.block_weights * self._shape.bytes_per_weight
        return self.base_model_bytes - dense + sum(map(self._packed_bytes, self._plan.layers))

    @property
    def bits_per_weight(self) -> float:
        packed = sum(map(self._packed_bytes, self._plan.layers))
        return 8 * packed / (len(self._plan.layers) * self.block_weights)

    def result_bytes(self, job: Job) -> int:
        """The size of a lasting result. Activations are counted by `activation_bytes`."""
        if job.layer is None:
            return self.model_bytes if job.stage == "export" else 0
        scales = self._scale_bytes(job.layer)
        return {
            "hessian": 8 * self._hessian_entries,
            "gptq": 3 * self.block_weights + scales,
            "gumbel": self.block_weights + scales,
            "pack": self._packed_bytes(job.layer),
        }.get(job.stage, 0)

    def activation_bytes(self, jobs: Collection[Job]) -> int:
        """The most that activations take at once while `jobs` run."""
        made = [job for job in jobs if job.makes_activations]
        kept = sum(self._config.keeps_inputs_of(job.feeds_layer) for job in made)
        # A set's targets are the next set's original stream, and are stored once.
        if self._config.schedule == "parallel":
            streams = min(len(made) + 1, self._config.max_activation_sets + 1 + 2 * kept)
        else:
            streams = min(2 * len(made), 4 + 3 * kept)
        return streams * self._stream_bytes if made else 0

    def checkpoint_bytes(self, jobs: Collection[Job]) -> int:
        """A layer in training has one checkpoint, and a second while that is being replaced."""
        training = sum(job.stage == "gumbel" and job.settings["steps"] > 0 for job in jobs)
        together = self._config.max_activation_sets if self._config.schedule == "parallel" else 1
        return min(training, together) * 2 * CHECKPOINT_BYTES_PER_WEIGHT * self.block_weights

    def disk_bytes(self, jobs: Collection[Job]) -> int:
        passing = self.activation_bytes(jobs) + self.checkpoint_bytes(jobs)
        return sum(map(self.result_bytes, jobs)) + passing

    def host_memory_bytes(self, job: Job) -> int:
        """The job's peak outside its GPU, if it has one: what it loads or saves in one piece."""
        if not job.uses_gpu or self._config.device == "cpu":
            return self.memory_bytes(job)
        smaller = {
            "tokenize": PROCESS_BYTES + self.base_model_bytes,
            "gumbel": PROCESS_BYTES + 2 * CHECKPOINT_BYTES_PER_WEIGHT * self.block_weights,
        }
        return CUDA_BYTES + smaller.get(job.stage, self.memory_bytes(job))

    def memory_bytes(self, job: Job) -> int:
        """The job's peak if it computes on the CPU. With a GPU, most of it is on the GPU."""
        block, tables = 6 * self.block_weights, 6 * self._table_weights
        tokens = max(1024, self._config.data.length)
        hidden = 4 * tokens * (12 * self._shape.width + 6 * self._mlp)
        generating = job.stage == "tokenize" and job.uses_gpu
        needs = {
            "preflight": 2 * (block + tables),
            "tokenize": 8 * self._model_weights + 2 * GIB if generating else 32 * self._tokens,
            "capture": tables + 12 * self._tokens,
            "hessian": block + 16 * self._hessian_entries + hidden,
            "gptq": 5 * block + 8 * self._hessian_entries + 40 * self._mlp**2,
            "gumbel": 90 * self.block_weights + hidden,
            "pack": block,
            "propagate": 2 * block + hidden,
            "export": min(2 * self.model_bytes, 4 * GIB) + tables,
            "evaluate": 2 * block + 3 * tables + hidden + GIB,
        }
        return PROCESS_BYTES + needs[job.stage]

    def seconds(self, job: Job, threads: int) -> float:
        """A generous time for the job."""
        forward = 2 * self.block_weights + 2 * self._config.data.length * self._shape.query_width
        scored = self._config.eval.windows * self._config.eval.length
        trained = (
            job.settings.get("steps", 0) * job.settings.get("batch", 0) * self._config.data.length
        )
        written = scored if job.settings.get("split") == "evaluation" else self._tokens
        generated = written if job.stage == "tokenize" and job.uses_gpu else 0
        # Operations, and bytes read or written.
        work, traffic = {
            "preflight": (0, 2 * self.base_model_bytes),
            "tokenize": (2 * self._model_weights * generated, self.base_model_bytes),
            "capture": (0, self._stream_bytes),
            "hessian": (4 * forward * self._tokens, 3 * self._stream_bytes),
            "gptq": (100 * self._mlp**3, 8 * self._hessian_entries),
            "gumbel": (
                forward * (4 * trained + self._tokens),
                2 * self._stream_bytes * (1 + trained / self._tokens),
            ),
            "pack": (0, 2 * self.block_weights),
            "propagate": (2 * forward * self._tokens, 4 * self._stream_bytes),
            "export": (0, 4 * self.model_bytes),
            "evaluate": (8 * self._model_weights * scored, 4 * self.base_model_bytes),
        }[job.stage]
        on_gpu = job.uses_gpu and self._config.device != "cpu"
        speed = GPU_FLOPS if on_gpu else THREAD_FLOPS * threads
        # Generation is bound by its sequential steps, taken for about 32 windows at a time.
        waiting = SECONDS_PER_GENERATED_TOKEN * generated / 32
        return work / speed + traffic / DISK_BYTES_PER_SECOND + waiting

    def _scale_bytes(self, layer: int) -> int:
        group_size = self._config.recipe(layer).quant.group_size
        return self.block_weights // group_size * self._shape.bytes_per_weight

    def _packed_bytes(self, layer: int) -> int:
        bits = self._config.recipe(layer).quant.bits
        return self.block_weights * bits // 8 + self._scale_bytes(layer)
