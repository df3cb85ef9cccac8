"""The machine that a plan is projected for: what `hardware` says, and else what this one has."""

from dataclasses import dataclass, replace

from gsqflow import machine
from gsqflow.config.schema import Config
from gsqflow.planning.cost.speeds import remembered_speed

# What is assumed unless `hardware` says otherwise: a consumer card, one core with AVX-512, an SSD.
GPU_FLOPS, THREAD_FLOPS, DISK_SPEED = 150e12, 1e11, 1e9
CLUSTER_THREADS = 8
UNKNOWN_GPU = 80 * 10**9  # sizes the batches of a projection, and gives no verdict
TRIAL_NOTICE = (
    "The default text and steps are meant for a trial on a CPU. On a GPU, `effort: quick`, "
    "`standard` or `best` gives a better model."
)


@dataclass(frozen=True)
class Machine:
    on_gpu: bool
    gpu_memory: int | None  # None where it isn't known
    host_memory: int | None
    flops: float | None  # of a job, where they are stated or measured
    disk_speed: float
    threads: int
    float32_flops: float | None = None  # where they are measured
    device: str | None = None  # what is measured here, if this machine has it
    jobs_at_once: int | None = None  # None on a cluster

    @classmethod
    def here(cls, config: Config) -> "Machine":
        """A config that has a `slurm` section is for other machines than this one."""
        stated = cls.on_a_cluster(config)
        if config.slurm.model_dump(exclude_defaults=True):
            return stated
        gpu = machine.first_gpu() if stated.on_gpu else None
        wants_gpu = config.device == "cuda" or stated.gpu_memory or config.gpus > 1
        on_gpu, cores = stated.on_gpu and bool(gpu or wants_gpu), machine.cores()
        threads = config.threads or cores
        device = gpu.name if gpu else None if on_gpu else f"{threads} {config.cpu_precision}"
        if gpu and stated.gpu_memory and abs(stated.gpu_memory / gpu.memory - 1) > 0.2:
            device = None  # the config describes another card
        speed = remembered_speed(device) if device and not stated.flops else None
        return replace(
            stated,
            on_gpu=on_gpu,
            gpu_memory=stated.gpu_memory or (gpu.memory if gpu else None),
            host_memory=stated.host_memory or machine.host_memory(),
            flops=speed.flops if speed else stated.flops,
            float32_flops=speed.float32_flops if speed else None,
            threads=threads,
            device=device,
            jobs_at_once=max(1, len(machine.visible_gpus()) if on_gpu else cores // threads),
        )

    @classmethod
    def on_a_cluster(cls, config: Config) -> "Machine":
        stated = config.hardware
        return cls(
            on_gpu=config.device != "cpu",
            gpu_memory=stated.gpu_memory,
            host_memory=stated.host_memory,
            flops=stated.tflops and 1e12 * stated.tflops,
            disk_speed=stated.disk_speed or DISK_SPEED,
            threads=config.threads or CLUSTER_THREADS,
        )

    @property
    def planned_gpu_memory(self) -> int:
        return self.gpu_memory or UNKNOWN_GPU

    @property
    def speed_source(self) -> str:
        return "measured" if self.float32_flops else "stated" if self.flops else "guessed"

    def speed(self, gpus: int) -> float:
        """Return the operations a second of a job that has so many GPUs."""
        if gpus:
            return gpus * (self.flops or GPU_FLOPS)
        return (None if self.on_gpu else self.flops) or THREAD_FLOPS * self.threads


def trial_notices(config: Config, on_gpu: bool) -> list[str]:
    usual = Config(model=config.model)
    texts = {(each.data.sequences, each.data.length) for each in (config, usual)}
    is_trial = len(texts) == 1 and config.gumbel.steps <= usual.gumbel.steps
    return [TRIAL_NOTICE] if on_gpu and is_trial else []
