"""Starts a job's processes through Ray Train, on a cluster or on a private Ray of this machine."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from gsqflow.files import write_json
from gsqflow.runner import worker
from gsqflow.runner.launchers import OUTCOME
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest


def _work(settings: dict[str, Any]) -> None:
    from gsqflow.runner.worker import main  # by name, on the worker's own machine

    if main(*settings["arguments"]):
        raise RuntimeError("A process failed.")  # so that Ray ends the others


def drive(script: str, output: str, key: str, threads: str, meeting: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    config = require_manifest(Layout(Path(output))).config
    count, address = config.distill_processes, config.distill.ray_address
    if address:
        ray.init(address=address)
    else:
        gpus = torch.cuda.device_count() if config.device != "cpu" else 0
        ray.init("local", num_cpus=count + 1, num_gpus=gpus, include_dashboard=False)
    on_gpu = config.device != "cpu" and bool(ray.cluster_resources().get("GPU"))
    TorchTrainer(
        _work,
        train_loop_config={"arguments": [script, output, key, threads, meeting]},
        torch_config=TorchConfig(
            worker.BACKENDS[on_gpu], timeout_s=int(worker.PATIENCE.total_seconds())
        ),
        scaling_config=ScalingConfig(num_workers=count, use_gpu=on_gpu),
        run_config=RunConfig(name=f"gsqflow-{key}", storage_path=meeting),
    ).fit()


if __name__ == "__main__":
    # Ray ends a driver's workers with it.
    threading.Thread(target=worker.end_with_the_job, daemon=True).start()
    try:
        drive(*sys.argv[1:])
    except Exception as error:  # Ray's own have no common class
        reason = " ".join(str(error).split()[:40])
        write_json(Path(sys.argv[-1]) / f"{OUTCOME}-ray", {"error": f"Ray failed: {reason}"})
        raise
