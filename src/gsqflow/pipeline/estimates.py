"""Disk, memory and time that a plan will need, projected from config.json alone."""

from collections import Counter
from collections.abc import Collection

from gsqflow.config.groups import VO
from gsqflow.pipeline.job import Job
from gsqflow.pipeline.plan import Plan
from gsqflow.pipeline.stage import LAYER_INPUTS, ROUTED_TOKENS
from gsqflow.pipeline.workload import CUDA_BYTES, PROCESS_BYTES, Cost, Workload

# Slow on purpose: these set time limits, and a limit that is too short kills the job.
GPU_FLOPS, THREAD_FLOPS, DISK_BYTES_PER_SECOND = 2e13, 1e10, 5e7


class Estimates:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._config = plan, plan.config
        self._costs: dict[Job, Cost] = {}

    def result_bytes(self, job: Job) -> int:
        """The size of a lasting result. Activations are counted by `activation_bytes`."""
        return self._cost(job).result_bytes

    def activation_bytes(self, jobs: Collection[Job]) -> int:
        """The most that activations take at once while `jobs` run."""
        made = [job for job in jobs if job.declaration.output == LAYER_INPUTS]
        kept = sum(self._config.keeps_inputs_of(job.feeds_layer) for job in made)
        # A set's targets are the next set's original stream, and are stored once.
        if self._config.schedule == "parallel":
            streams = min(len(made) + 1, self._config.max_activation_sets + 1 + 2 * kept)
        else:
            streams = min(2 * len(made), 4 + 3 * kept)
        # Experts add their inputs on both streams, and the targets of the rest of the block.
        routing = sum(job.declaration.output == ROUTED_TOKENS for job in jobs)
        routed = min(self._layers_at_once, routing)
        staged = min(self._layers_at_once, sum(job.phase == VO for job in jobs))  # their targets
        return (streams * bool(made) + 3 * routed + staged) * self._plan.sizes.stream_bytes

    def checkpoint_bytes(self, jobs: Collection[Job]) -> int:
        """A job in training has one checkpoint, and a second while that is being replaced."""
        together: Counter[tuple[int, str, str | None]] = Counter()
        whole_model = 0
        for job in jobs:
            size = self._cost(job).checkpoint_bytes
            if job.layer is None:
                whole_model = max(whole_model, size)
            else:
                together[job.layer, job.stage, job.phase] += size
        layers = sum(size for _, size in together.most_common(self._layers_at_once))
        return 2 * max(layers, whole_model)

    def cache_bytes(self, job: Job) -> int:
        """What a training job computes once and may keep on disk."""
        return self._cost(job).cache_bytes * job.launch(self._config).processes

    def disk_bytes(self, jobs: Collection[Job]) -> int:
        passing = self.activation_bytes(jobs) + self.checkpoint_bytes(jobs)
        cached = max(map(self.cache_bytes, jobs), default=0)
        return sum(map(self.result_bytes, jobs)) + passing + cached

    def host_memory_bytes(self, job: Job) -> int:
        """The job's peak outside its GPUs, if it has any: what it loads or saves in one piece."""
        launch = job.launch(self._config)
        launchers = 2 * PROCESS_BYTES * launch.is_distributed
        if launch.ray_address:
            return launchers
        if not self._on_gpu(job):
            each = PROCESS_BYTES + 24 * Workload(job, self._plan.sizes).held
            return self.memory_bytes(job) + (launch.processes - 1) * each + launchers
        return (self._cost(job).host_memory or CUDA_BYTES + self.memory_bytes(job)) + launchers

    def memory_bytes(self, job: Job) -> int:
        """The job's peak if it computes on the CPU. With a GPU, most of it is on the GPU."""
        return PROCESS_BYTES + self._cost(job).memory

    def seconds(self, job: Job, threads: int) -> float:
        """A generous time for the job."""
        cost, speed = self._cost(job), GPU_FLOPS if self._on_gpu(job) else THREAD_FLOPS * threads
        return cost.operations / speed + cost.traffic / DISK_BYTES_PER_SECOND + cost.waiting_seconds

    def _cost(self, job: Job) -> Cost:
        if job not in self._costs:
            self._costs[job] = job.declaration.cost(Workload(job, self._plan.sizes))
        return self._costs[job]

    def _on_gpu(self, job: Job) -> bool:
        return job.uses_gpu and self._config.device != "cpu"

    @property
    def _layers_at_once(self) -> int:
        return self._config.max_activation_sets if self._config.schedule == "parallel" else 1
