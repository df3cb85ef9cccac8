"""Disk, memory and time that a plan will need, projected from config.json alone."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from gsqflow.config.groups import VO
from gsqflow.planning.cost import final_costs, first_costs, layer_costs, whole_model_costs
from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.cost.sizes import Sizes
from gsqflow.planning.cost.workload import CUDA_BYTES, PROCESS_BYTES, Cost, Workload
from gsqflow.planning.graph.gsq import GUMBEL
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.stage import LAYER_INPUTS, ROUTED_TOKENS

JOB_SECONDS = 0.3  # to start a job, and to check its inputs
LAUNCH_SECONDS = 1.5e-5  # for Python to launch a small kernel, which no quicker GPU saves
# A stage's formula is the function STAGE_cost of one of these modules. Without one, it is free.
FORMULAS = {
    stage: getattr(module, f"{stage}_cost")
    for module in (first_costs, layer_costs, whole_model_costs, final_costs)
    for stage in STAGES
    if hasattr(module, f"{stage}_cost")
}


class Estimates:
    def __init__(
        self, plan: Plan, machine: Machine | None = None, suits_bfloat16: bool = True
    ) -> None:
        self.sizes, self.config, self._plan = Sizes(plan, suits_bfloat16), plan.config, plan
        self.machine = machine or Machine.here(plan.config)
        self._costs: dict[Job, Cost] = {}
        self._seconds: dict[Job, float] = {}
        self._is_parallel = plan.config.schedule == "parallel"
        self._layers_at_once = plan.config.max_activation_sets if self._is_parallel else 1

    def activation_bytes(self, jobs: Collection[Job]) -> int:
        """The most that activations take at once while `jobs` run."""
        if not (made := [job for job in jobs if job.declaration.output == LAYER_INPUTS]):
            return 0
        kept = sum(self.config.keeps_inputs_of(job.feeds_layer) for job in made)
        routing = sum(job.declaration.output == ROUTED_TOKENS for job in jobs)
        # A set's targets are the next set's original stream, and are stored once.
        if self._is_parallel:
            streams = min(len(made) + 1, self.config.max_activation_sets + 1 + 2 * kept)
            # Experts add their inputs on both streams, and the targets of the rest of the block.
            streams += 3 * min(self._layers_at_once, routing)
        else:  # where those inputs are gone by the time that the next set is made
            streams = min(2 * len(made) + 1, 4 + 3 * kept) + bool(routing) * (1 + kept)
        streams += min(self._layers_at_once, sum(job.phase == VO for job in jobs))  # their targets
        return streams * self.sizes.stream_bytes + self.sizes.side_bytes

    def checkpoint_bytes(self, jobs: Collection[Job]) -> int:
        return max(map(self._checkpoints_beside, jobs), default=0)

    def _checkpoints_beside(self, job: Job) -> int:
        """Those of the job and of the like ones that run beside it."""
        periods = self._computing_seconds(job) / (60 * self.config.checkpoint_minutes)
        # There is a second while the first is being replaced. The job may be twice as slow.
        saved = min(2, int(2 * periods)) * self._cost(job).checkpoint_bytes
        if job.layer is None:
            return saved
        shards = (self.config.experts.shards or 1) if job.shard is not None else 1
        alike = shards * self._layers_at_once
        return saved * min(alike, self.machine.jobs_at_once or alike)

    def cache_bytes(self, job: Job) -> int:
        """What a job computes once and may keep on disk."""
        return self._cost(job).cache_bytes * job.launch(self.config).processes

    def lasting_bytes(self, jobs: Collection[Job]) -> int:
        """The most that the results of `jobs` take. Intermediates go layer by layer."""
        by_layer: Counter[int | None] = Counter()
        for job in jobs:
            by_layer[job.layer if job in self._dropped else None] += self._cost(job).result_bytes
        kept = by_layer.pop(None, 0)
        return kept + sum(size for _, size in by_layer.most_common(self._layers_at_once))

    def disk_bytes(self, jobs: Sequence[Job]) -> int:
        """Follow the jobs in their order, and return the most that is on disk at once."""
        with_sets = [n for n, job in enumerate(jobs) if _handles_activations(job)]
        sets, waiting = self.activation_bytes(jobs), set(jobs)
        last = len(jobs) if self.config.keep_activations else max(with_sets, default=0)
        held = peak = 0
        for number, job in enumerate(jobs):
            held += self._cost(job).result_bytes
            passing = self.cache_bytes(job) + self._checkpoints_beside(job)
            if with_sets and with_sets[0] <= number <= last:
                # A layer is trained before its outputs are written.
                is_early = job.stage == GUMBEL.name and job.settings.gumbel.steps > 0
                passing += sets - is_early * self.sizes.stream_bytes
            dropped = (each for each in self._plan.dropped_by(job) if each in waiting)
            freed = sum(self._cost(each).result_bytes for each in dropped)
            peak = max(peak, held + passing + freed * (self._layers_at_once - 1))
            held -= freed
        return peak

    @cached_property
    def _dropped(self) -> set[Job]:
        return {each for job in self._plan.jobs.values() for each in self._plan.dropped_by(job)}

    def gpu_memory_bytes(self, job: Job) -> int:
        """The peak of the tensors on each of the job's GPUs."""
        return self._cost(job).memory + self._cost(job).spare_memory if self._gpus(job) else 0

    def least_gpu_memory_bytes(self, job: Job) -> int:
        """The same without what the job keeps there only because there is room."""
        return self._cost(job).memory if self._gpus(job) else 0

    def host_memory_bytes(self, job: Job) -> int:
        """The peak of all the job's processes, outside their GPUs."""
        launch, cost = job.launch(self.config), self._cost(job)
        launchers = 2 * PROCESS_BYTES * launch.is_distributed
        if launch.ray_address:
            return launchers
        process = CUDA_BYTES + cost.host_memory if self._gpus(job) else cost.memory
        return launch.processes * (PROCESS_BYTES + process) + cost.saving_memory + launchers

    def traffic_bytes(self, job: Job) -> float:
        """What the job reads and writes, if the page cache is of no help."""
        cost = self._cost(job)
        # A new result is read once for its checksum.
        return cost.traffic + 2 * cost.result_bytes + self.checkpoint_traffic_bytes(job)

    def checkpoint_traffic_bytes(self, job: Job) -> float:
        saves = self._computing_seconds(job) // (60 * self.config.checkpoint_minutes)
        return saves * self._cost(job).checkpoint_bytes

    def seconds(self, job: Job) -> float:
        """Reading and writing count in full, although a GPU computes during most of it."""
        if job not in self._seconds:
            disk = self.traffic_bytes(job) / self.machine.disk_speed
            self._seconds[job] = JOB_SECONDS + self._computing_seconds(job) + disk
        return self._seconds[job]

    def launches(self, job: Job) -> float:
        """The kernels of the job's loops over columns, if it has a GPU."""
        return self._cost(job).launches if self._gpus(job) else 0

    def _computing_seconds(self, job: Job) -> float:
        cost = self._cost(job)
        waiting = cost.waiting_seconds + LAUNCH_SECONDS * self.launches(job)
        return cost.operations / self.machine.speed(self._gpus(job)) + waiting

    def _cost(self, job: Job) -> Cost:
        if job not in self._costs:
            formula, load = FORMULAS.get(job.stage), Workload(job, self.sizes, self.machine)
            self._costs[job] = formula(load) if formula else Cost()
        return self._costs[job]

    def _gpus(self, job: Job) -> int:
        return job.launch(self.config).processes if job.uses_gpu and self.machine.on_gpu else 0


def _handles_activations(job: Job) -> bool:
    return job.makes_activations or any(read.makes_activations for read in job.reads.values())
