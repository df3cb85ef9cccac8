"""Disk, memory and time that a plan will need, projected from config.json alone."""

from collections import Counter
from collections.abc import Collection

from gsqflow.config.groups import VO
from gsqflow.planning.cost import final_costs, first_costs, layer_costs, whole_model_costs
from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.cost.sizes import Sizes
from gsqflow.planning.cost.workload import CUDA_BYTES, PROCESS_BYTES, Cost, Workload
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.stage import LAYER_INPUTS, ROUTED_TOKENS

JOB_SECONDS = 0.3  # to start a job, and to check its inputs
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
        self.sizes, self._config = Sizes(plan, suits_bfloat16), plan.config
        self.machine = machine or Machine.here(plan.config)
        self._costs: dict[Job, Cost] = {}
        is_parallel = plan.config.schedule == "parallel"
        self._layers_at_once = plan.config.max_activation_sets if is_parallel else 1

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
        return (streams * bool(made) + 3 * routed + staged) * self.sizes.stream_bytes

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

    def lasting_bytes(self, jobs: Collection[Job]) -> int:
        """The most that the results of `jobs` take. Hessians that aren't kept go layer by layer."""
        dropped = set() if self._config.keep_hessians else {s.drops for s in STAGES.values()}
        by_layer: Counter[int | None] = Counter()
        for job in jobs:
            by_layer[job.layer if job.stage in dropped else None] += self._cost(job).result_bytes
        kept = by_layer.pop(None, 0)
        return kept + sum(size for _, size in by_layer.most_common(self._layers_at_once))

    def disk_bytes(self, jobs: Collection[Job]) -> int:
        passing = self.activation_bytes(jobs) + self.checkpoint_bytes(jobs)
        cached = max(map(self.cache_bytes, jobs), default=0)
        return self.lasting_bytes(jobs) + passing + cached

    def gpu_memory_bytes(self, job: Job) -> int:
        """The peak of the tensors on each of the job's GPUs."""
        return self._cost(job).memory + self._cost(job).spare_memory if self._gpus(job) else 0

    def least_gpu_memory_bytes(self, job: Job) -> int:
        """The same without what the job keeps there only because there is room."""
        return self._cost(job).memory if self._gpus(job) else 0

    def host_memory_bytes(self, job: Job) -> int:
        """The peak of all the job's processes, outside their GPUs."""
        launch, cost = job.launch(self._config), self._cost(job)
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
        saves = self._computing_seconds(job) // (60 * self._config.checkpoint_minutes)
        return saves * self._cost(job).checkpoint_bytes

    def seconds(self, job: Job) -> float:
        """Reading and writing count in full, although a GPU computes during most of it."""
        disk = self.traffic_bytes(job) / self.machine.disk_speed
        return JOB_SECONDS + self._computing_seconds(job) + disk

    def _computing_seconds(self, job: Job) -> float:
        cost = self._cost(job)
        return cost.operations / self.machine.speed(self._gpus(job)) + cost.waiting_seconds

    def _cost(self, job: Job) -> Cost:
        if job not in self._costs:
            formula, load = FORMULAS.get(job.stage), Workload(job, self.sizes, self.machine)
            self._costs[job] = formula(load) if formula else Cost()
        return self._costs[job]

    def _gpus(self, job: Job) -> int:
        return job.launch(self._config).processes if job.uses_gpu and self.machine.on_gpu else 0
