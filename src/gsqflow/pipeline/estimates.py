"""Disk, memory and time that a plan will need, projected from config.json alone."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from gsqflow.config.groups import MLP, VO, grouped, phase_of
from gsqflow.pipeline.job import TRAINING_STAGES, Job
from gsqflow.pipeline.plan import Plan
from gsqflow.pipeline.sizes import Sizes
from gsqflow.pipeline.whole_model import WholeModelCosts

GIB = 1 << 30
PROCESS_BYTES = GIB  # Python with torch and transformers
CUDA_BYTES = 3 * GIB  # what its libraries add to that
PINNED_BYTES = 3 * GIB  # for batches on their way to a GPU
CHECKPOINT_BYTES_PER_WEIGHT = 32  # up to four logits and their momenta
# A job that runs a whole layer holds no more of its experts than this at once, or else one.
SLICE_WEIGHTS = 1 << 26
# Slow on purpose: these set time limits, and a limit that is too short kills the job.
GPU_FLOPS, THREAD_FLOPS, DISK_BYTES_PER_SECOND = 2e13, 1e10, 5e7
SECONDS_PER_GENERATED_TOKEN = 0.1
MOST_SAMPLED_WEIGHTS = 2e9  # for the report's samples on a CPU, which hold the whole model
# Endings of the linears that need no Hessian of their own.
_SHARE_AN_EARLIER_INPUT = ("k_proj", "v_proj", "up_proj", "_with_mqa", "_z", "proj_a", "proj_b")


@dataclass(frozen=True)
class _Load:
    """What a job's costs follow from."""

    held: int  # weights in memory at once
    quantized: int
    per_token: int  # weights that a token meets
    hessian_entries: int
    widest: int  # of the inputs


class Estimates:
    def __init__(self, plan: Plan) -> None:
        self._config, self._shape = plan.config, plan.spec.model.shape
        self.sizes, self._choices = Sizes(plan), plan.choices
        self._whole = WholeModelCosts(plan, self.sizes)
        data = self._config.data
        self._tokens = (data.sequences + data.held_out) * data.length
        self._stream_bytes = self._tokens * self._shape.width * self._shape.bytes_per_weight
        self._largest = max(range(self._shape.layers), key=self._block_weights)

    def result_bytes(self, job: Job) -> int:
        """The size of a lasting result. Activations are counted by `activation_bytes`."""
        if job.stage == "export":
            return sum(self.sizes.export_bytes[name] for name in set(self._config.export))
        if job.stage in ("teacher", "distill"):
            return self._whole.result_bytes(job)
        load, scales = self._load(job), self.sizes.scale_bytes(self.sizes.quantized_by(job))
        lags = 4 * self._shape.width * (self._shape.width + load.widest)
        return {
            "hessian": 8 * load.hessian_entries + lags * ("sequential" in job.settings),
            "gptq": 3 * load.quantized + scales,
            "gumbel": load.quantized + scales,
            "factorize": 32 * self.sizes.packed_bytes(job),
            "factor_train": 8 * self.sizes.packed_bytes(job),
            "pack": self.sizes.packed_bytes(job),
        }.get(job.stage.removeprefix("expert_"), 0)

    def activation_bytes(self, jobs: Collection[Job]) -> int:
        """The most that activations take at once while `jobs` run."""
        made = [job for job in jobs if job.makes_activations and job.stage != "route"]
        kept = sum(self._config.keeps_inputs_of(job.feeds_layer) for job in made)
        # A set's targets are the next set's original stream, and are stored once.
        if self._config.schedule == "parallel":
            streams = min(len(made) + 1, self._config.max_activation_sets + 1 + 2 * kept)
        else:
            streams = min(2 * len(made), 4 + 3 * kept)
        # Experts add their inputs on both streams, and the targets of the rest of the block.
        routed = min(self._layers_at_once, sum(job.stage == "route" for job in jobs))
        staged = min(self._layers_at_once, sum(job.phase == VO for job in jobs))  # their targets
        return (streams * bool(made) + 3 * routed + staged) * self._stream_bytes

    def checkpoint_bytes(self, jobs: Collection[Job]) -> int:
        """A job in training has one checkpoint, and a second while that is being replaced."""
        together: Counter[tuple[int | None, str, str | None]] = Counter()
        for job in jobs:
            if job.stage in TRAINING_STAGES and job.settings["steps"]:
                together[job.layer, job.stage, job.phase] += self._load(job).quantized
        weights = sum(count for _, count in together.most_common(self._layers_at_once))
        distilling = self._whole.checkpoint_bytes * any(job.stage == "distill" for job in jobs)
        return 2 * max(CHECKPOINT_BYTES_PER_WEIGHT * weights, distilling)

    def cache_bytes(self, job: Job) -> int:
        """What a training job computes once and may keep on disk, in each of its processes."""
        if job.stage not in TRAINING_STAGES or job.layer is None:
            return 0
        if job.shard is not None and (experts := self._shape.experts):
            streams = 2 * min(1.0, experts.active * len(job.experts) / experts.count)
        else:  # the output of attention, if that is not trained
            linears = self._choices[job.layer].linears
            streams = job.phase == MLP or all(phase_of(name) == MLP for name in linears)
        return int(streams * self._stream_bytes) * job.processes(self._config)

    def disk_bytes(self, jobs: Collection[Job]) -> int:
        passing = self.activation_bytes(jobs) + self.checkpoint_bytes(jobs)
        cached = max(map(self.cache_bytes, jobs), default=0)
        return sum(map(self.result_bytes, jobs)) + passing + cached

    def host_memory_bytes(self, job: Job) -> int:
        """The job's peak outside its GPUs, if it has any: what it loads or saves in one piece."""
        processes, load = job.processes(self._config), self._load(job)
        launchers = 2 * PROCESS_BYTES * job.is_distributed(self._config)
        if job.runs_elsewhere(self._config):
            return launchers
        if not job.uses_gpu or self._config.device == "cpu":
            others = (processes - 1) * (PROCESS_BYTES + 24 * load.held)
            return self.memory_bytes(job) + others + launchers
        if job.stage == "distill":
            each = PROCESS_BYTES + CUDA_BYTES + 12 * load.held + 6 * self.sizes.table_weights
            return processes * each + launchers + 2 * self._whole.checkpoint_bytes
        if job.stage in TRAINING_STAGES:
            each = PROCESS_BYTES + CUDA_BYTES + PINNED_BYTES
            return processes * each + launchers + 2 * CHECKPOINT_BYTES_PER_WEIGHT * load.quantized
        generating = PROCESS_BYTES + self.sizes.base_model_bytes
        return CUDA_BYTES + (
            generating if job.stage in ("tokenize", "task") else self.memory_bytes(job)
        )

    def memory_bytes(self, job: Job) -> int:
        """The job's peak if it computes on the CPU. With a GPU, most of it is on the GPU."""
        load = self._load(job)
        block, tables = 6 * load.held, 6 * self.sizes.table_weights
        tokens = max(1024, self._config.data.length)
        hidden = 4 * tokens * (12 * self._shape.width + 6 * load.widest)
        solving = 5 * block + 8 * load.hessian_entries + 40 * load.widest**2
        # A fifth candidate, and the sums of several draws' gradients.
        further = 12 * (job.settings.get("shifts") == 2) + 20 * ("noise_batch" in job.settings)
        training = (84 + further) * load.quantized + block + hidden
        generating = job.stage == "tokenize" and job.uses_gpu
        sequential = "sequential" in job.settings
        probes = 4 * self._shape.width * self._probed_tokens(job)
        scoring, weights = 2 * block + 3 * tables + hidden + GIB, self.sizes.model_weights
        needs = {
            "preflight": 2 * (block + tables),
            "tokenize": 8 * self.sizes.model_weights + 2 * GIB if generating else 64 * self._tokens,
            "probe": solving + 2 * tables + hidden + 12 * load.quantized + probes,
            "allocate": 0,
            "capture": tables + 12 * self._tokens,
            "hessian": (solving if sequential else block) + 16 * load.hessian_entries + hidden,
            "gptq": solving,
            "gumbel": training,
            "route": 2 * block + hidden,
            "expert_gptq": solving + 4 * load.hessian_entries + hidden,
            "expert_gumbel": training,
            "pack": block
            + 4 * max((self._load(up).quantized for up in job.reads.values()), default=0),
            "propagate": 2 * block + hidden,
            "export": 2 * (block + tables),
            "evaluate": scoring + 8 * weights * (weights <= MOST_SAMPLED_WEIGHTS),
            "score": scoring,
            "factorize": solving,
            "factor_train": 48 * load.quantized + block + hidden,
            "teacher": 2 * block + tables + hidden + GIB,
            "distill": self._whole.memory_bytes + 4 * block + tables + hidden + GIB,
            "task": 8 * weights + GIB if job.uses_gpu else 0,
        }
        return PROCESS_BYTES + needs[job.stage]

    def seconds(self, job: Job, threads: int) -> float:
        """A generous time for the job."""
        load, sizes, stream = self._load(job), self.sizes, self._stream_bytes
        forward = 2 * load.per_token + 2 * self._config.data.length * self._shape.width
        scored = self._config.eval.windows * self._config.eval.length
        trained = (
            job.settings.get("steps", 0) * job.settings.get("batch", 0) * self._config.data.length
        )
        by_split = {"evaluation": scored, "distillation": self._whole.tokens}
        written = by_split.get(job.settings.get("split", ""), self._tokens)
        generated = written if job.stage == "tokenize" and job.uses_gpu else 0
        solving = 100 * load.widest * load.hessian_entries
        training = forward * (5 * trained + self._tokens), 2 * stream * (1 + trained / self._tokens)
        sequential = "sequential" in job.settings
        passes = 3 if sequential else 1
        routed = sizes.routed_weights(job.layer or 0)  # read once from disk, then from the cache
        scoring = 8 * sizes.model_weights * scored, 4 * sizes.base_model_bytes
        # Operations, and bytes read or written.
        work, traffic = {
            "preflight": (0, 2 * sizes.base_model_bytes),
            "tokenize": (2 * sizes.model_weights * generated, sizes.base_model_bytes),
            "probe": (
                3 * (solving + sizes.model_weights * self._probed_tokens(job)),
                4 * sizes.base_model_bytes,
            ),
            "allocate": (0, 0),
            "capture": (0, stream),
            "hessian": (4 * forward * self._tokens + solving * sequential, 3 * stream * passes),
            "gptq": (solving, 8 * load.hessian_entries),
            "gumbel": training,
            "route": (2 * forward * self._tokens, 4 * stream),
            "expert_gptq": (solving + 8 * forward * self._tokens, 2 * stream),
            "expert_gumbel": training,
            "pack": (0, 2 * load.quantized),
            "propagate": (
                4 * forward * self._tokens,
                4 * stream + routed * (8 + self._tokens / 1e6),
            ),
            "export": (0, 4 * self.result_bytes(job)),
            "evaluate": scoring,
            "score": scoring,
            "factorize": (2 * solving, stream),
            "factor_train": training,
            **{stage: self._whole.work(stage) for stage in ("teacher", "distill", "task")},
        }[job.stage]
        on_gpu = job.uses_gpu and self._config.device != "cpu"
        speed = GPU_FLOPS if on_gpu else THREAD_FLOPS * threads
        # Generation is bound by its sequential steps, taken for about 32 windows at a time.
        waiting = SECONDS_PER_GENERATED_TOKEN * generated / 32
        return work / speed + traffic / DISK_BYTES_PER_SECOND + waiting

    def _probed_tokens(self, job: Job) -> int:
        """The tokens that a probe takes through the model, counting each of its trials."""
        if job.stage != "probe" or job.layer is None:
            return 0
        trials = 1 + len(grouped(self._choices[job.layer].linears)) * len(
            job.settings["candidates"]
        )
        windows = job.settings["sequences"] + trials * job.settings["windows"]
        return windows * self._config.data.length

    @property
    def _layers_at_once(self) -> int:
        return self._config.max_activation_sets if self._config.schedule == "parallel" else 1

    def _block_weights(self, layer: int) -> int:
        """The most of a block that is in memory, counting a slice of experts as it is read."""
        sliced = min(
            self.sizes.routed_weights(layer), max(SLICE_WEIGHTS, self._shape.expert_weights)
        )
        return self.sizes.linear_weights(layer) + 2 * sliced

    def _load(self, job: Job) -> _Load:
        shape, layer = self._shape, self._largest if job.layer is None else job.layer
        quantized = sum(part.weights for part in self.sizes.quantized_by(job))
        active = self.sizes.routed_weights(layer, active=True)
        if job.shard is not None and shape.experts:
            count, widths = len(job.experts), (shape.width, shape.experts.width)
            entries = count * sum(width**2 for width in widths)
            share = active * count // shape.experts.count
            return _Load(quantized, quantized, share, entries, max(widths))
        inputs = {name: columns for name, (_, columns) in shape.linears(layer).items()}
        return _Load(
            held=self._block_weights(layer),
            quantized=quantized,
            per_token=self.sizes.linear_weights(layer) + active,
            hessian_entries=sum(
                width**2
                for name, width in inputs.items()
                if not name.endswith(_SHARE_AN_EARLIER_INPUT)
            ),
            widest=max(inputs.values()),
        )
