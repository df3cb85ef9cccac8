"""Starts a job's processes through Ray Train, on a cluster or on a private Ray of this machine."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

from gsqflow.files import write_json
from gsqflow.jobs import PLAIN_TORCH
from gsqflow.jobs.imports import long_imports
from gsqflow.jobs.meeting import BACKENDS, OUTCOME, PATIENCE, end_with_the_job
from gsqflow.jobs.scripts import workflow_folder
from gsqflow.jobs.start_worker import start_worker
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest
from gsqflow.store.tickets import read_ticket

PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, has it listen on loopback alone
    "RAY_worker_niceness": "0",  # at their usual low priority, workers starve on a busy machine
}


def _work(settings: dict[str, Any]) -> None:
    import ray.train

    context = ray.train.get_context()
    os.environ.update(RANK=str(context.get_world_rank()), WORLD_SIZE=str(context.get_world_size()))
    script, output, key, threads, meeting = settings["arguments"]
    script = workflow_folder() / "stages" / Path(script).name  # as installed on this machine
    if start_worker(str(script), output, key, threads, meeting):
        raise RuntimeError("A process failed.")  # so that Ray ends the others


def _join_the_cluster(address: str, on_gpu: bool) -> Any:
    """Return the config with which Ray forms the process group."""
    with long_imports():
        import ray
        from ray.train.torch import TorchConfig

    ray.init(address=address, runtime_env={"env_vars": PLAIN_TORCH})
    return TorchConfig(BACKENDS[on_gpu], timeout_s=int(PATIENCE.total_seconds()))


def _start_a_private_ray(workers: int, gpus: int) -> Any:
    """Return a config with which the workers form their process group themselves, through a file.

    Ray would have them meet at a TCP store, which listens on every interface.
    """
    os.environ.update(PRIVATE_RAY)
    with long_imports():
        import ray
        from ray._private.node import Node
        from ray.train.backend import Backend
        from ray.train.torch import TorchConfig
        from ray.train.v2._internal.execution.callback import ControllerCallback
        from ray.train.v2.api import data_parallel_trainer

    class SharingGpus(Backend):
        share_cuda_visible_devices = True

    class WithoutAGroup(TorchConfig):
        backend_cls = SharingGpus

    # Without the dashboard, all that this process does is to ask the clouds' metadata addresses
    # where it is and to report to Ray's makers, even if statistics are off. No option stops that.
    Node.start_api_server = lambda *_, **__: None
    # The cleaner needs that process, and has nothing to do in a Ray that ends with its one job.
    data_parallel_trainer.PlacementGroupCleanerCallback = ControllerCallback
    ray.init("local", num_cpus=workers + 1, num_gpus=gpus, include_dashboard=False)
    return WithoutAGroup()


def drive(script: str, output: str, key: str, threads: str, meeting: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    layout = Layout(Path(output))
    config, job = require_manifest(layout).config, read_ticket(layout, key)
    assert job
    count, address = job.launch(config).processes, job.launch(config).ray_address
    if address:
        on_gpu = config.device != "cpu"  # even if it has none yet, as one that scales up
        torch_config = _join_the_cluster(address, on_gpu)
    else:
        with long_imports():
            import torch

        gpus = torch.cuda.device_count() if config.device != "cpu" else 0
        torch_config, on_gpu = _start_a_private_ray(count, gpus), gpus > 0

    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        _work,
        train_loop_config={"arguments": [script, output, key, threads, meeting]},
        torch_config=torch_config,
        scaling_config=ScalingConfig(num_workers=count, use_gpu=on_gpu),
        run_config=RunConfig(name=f"gsqflow-{key}", storage_path=meeting),
    ).fit()


if __name__ == "__main__":
    # Ray ends a driver's workers with it.
    threading.Thread(target=end_with_the_job, daemon=True).start()
    folder = Path(sys.argv[-1])
    try:
        drive(*sys.argv[1:])
    except Exception as error:  # Ray's own have no common class
        reason = " ".join(str(error).split()[:40])
        write_json(folder / f"{OUTCOME}-ray", {"error": f"Ray failed: {reason}"})
        raise
