"""Starts a job's processes through Ray Train, on a cluster or on a private Ray of this machine."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

from gsqflow.files import write_json
from gsqflow.jobs.imports import long_imports
from gsqflow.jobs.meeting import BACKENDS, OUTCOME, PATIENCE, end_with_the_job
from gsqflow.jobs.scripts import workflow_folder
from gsqflow.jobs.start_worker import start_worker
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest
from gsqflow.store.tickets import read_ticket

# At their usual low priority, the workers of a private Ray starve on a busy machine.
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}


def _work(settings: dict[str, Any]) -> None:
    script, output, key, threads, meeting = settings["arguments"]
    script = workflow_folder() / "stages" / Path(script).name  # as installed on this machine
    if start_worker(str(script), output, key, threads, meeting):
        raise RuntimeError("A process failed.")  # so that Ray ends the others


def drive(script: str, output: str, key: str, threads: str, meeting: str) -> None:
    os.environ.update(ENVIRONMENT | os.environ)
    with long_imports():
        import ray
        import torch
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchConfig, TorchTrainer

    layout = Layout(Path(output))
    config, job = require_manifest(layout).config, read_ticket(layout, key)
    assert job
    count, address = job.launch(config).processes, job.launch(config).ray_address
    if address:
        ray.init(address=address)
        on_gpu = config.device != "cpu"  # even if it has none yet, as one that scales up
    else:
        gpus = torch.cuda.device_count() if config.device != "cpu" else 0
        ray.init("local", num_cpus=count + 1, num_gpus=gpus, include_dashboard=False)
        on_gpu = gpus > 0
    TorchTrainer(
        _work,
        train_loop_config={"arguments": [script, output, key, threads, meeting]},
        torch_config=TorchConfig(BACKENDS[on_gpu], timeout_s=int(PATIENCE.total_seconds())),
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
