"""Run every scenario on the device, each in a folder of its own, and write down what happened."""

import gc
import json
import logging
import time
import traceback
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from unittest.mock import patch

from gsqflow.device import choose_device
from gsqflow.jobs.gpu_check import check_device
from support.simulated_cuda import misuse, product
from support.simulated_cuda.scenarios import (
    TRAINING,
    WHOLE_RUNS,
    finish_after_a_kill,
    on_a_card,
    one_linear,
    pooled,
    spoilt,
)
from support.simulated_cuda.state import state


def _train(folder, device, **cuda):
    one_linear(folder, device, **{"kernels": "auto"} | cuda).finish(TRAINING)


def _resume(folder, device):
    finish_after_a_kill(one_linear(folder, device, kernels="auto"), "gumbel", TRAINING)


# A context manager made by `contextmanager` or `patch` also decorates a function.
ONE_LINEAR = {
    "graph": _train,
    "float32": partial(_train, precision="float32"),
    "no graph": partial(_train, graphs=False),
    "two draws, graph": partial(_train, noise_batch=1),
    "two draws, no graph": partial(_train, noise_batch=1, graphs=False),
    "resumed": _resume,
    "spoilt": spoilt,
    "streamed": patch.object(state, "free_bytes", 1 << 30)(_train),
    "check": lambda _, device: check_device(choose_device(device), "auto"),
    "left on the cpu": product.tensor_left_on_the_cpu()(partial(_train, kernels="plain")),
    "wait in every step": product.wait_in_the_step(only_while_capturing=False)(_train),
    "wait while capturing": product.wait_in_the_step(only_while_capturing=True)(_train),
}
_outgrown = patch("gsqflow.portions.outgrows", lambda *_: True)
_large_tables = patch("gsqflow.portions.LARGE_TABLE", 0)
ONE_LINEAR["small card"] = _outgrown(_large_tables(partial(on_a_card, "12GB")))
ONE_LINEAR["large card"] = partial(on_a_card, "80GB")
for _family in ("llama", "qwen3_moe"):
    _pooled = partial(pooled, _family)
    # With so large a state, there is no room for all the data, but there is for a pool.
    _crowded = patch("gsqflow.training.tuning.WHOLE_BYTES_PER_WEIGHT", 1 << 40)
    ONE_LINEAR[f"{_family}, pool on the device"] = _crowded(_pooled)
    ONE_LINEAR[f"{_family}, pool on the host"] = patch.object(state, "free_bytes", 1 << 30)(_pooled)


def write_report(path):
    gc.freeze()  # or each collection would walk all the imports
    report = {"misuse": misuse.errors(), "totals of a graph": misuse.totals_of_a_graph()}
    for name, scenario in (WHOLE_RUNS | ONE_LINEAR).items():
        report[name] = _observe(scenario, path.parent / name)
    path.write_text(json.dumps(report, indent=1))


def _observe(scenario, folder):
    stages, error, started = set(), "", time.process_time()

    @contextmanager
    def note_stage(_name, stage):
        before = state.counts["operations"]
        yield
        if state.counts["operations"] > before:
            stages.add(stage)

    state.counts.clear()
    with product.around_each_job(note_stage), _logged() as records:
        try:
            scenario(folder, "cuda")
        except Exception:  # for the test of this scenario to show, while the others go on
            error = traceback.format_exc()
    return {
        "error": error,
        "stages": sorted(stages),
        "counts": dict(state.counts),
        "log": "\n".join(record.getMessage() for record in records),
        "seconds": round(time.process_time() - started, 1),
    }


@contextmanager
def _logged():
    logger, handler = logging.getLogger("gsqflow"), BufferingHandler(float("inf"))
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
