"""Peaks and traffic at real models' sizes, on a simulated device that computes nothing."""

import json
import os
import subprocess
import sys

import pytest
from recipes import stand_in
from support.needs import lacking
from support.project import CHECKOUT
from support.simulated_cuda.shim import Unavailable, build_shim
from support.simulated_cuda.sizes import GPUS, layer_traffic, memory_cases, small_card_cases

from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.cost.workload import TYPED_LAUNCHES
from gsqflow.portions import USABLE_SHARE
from gsqflow.store.output import look_at

pytestmark = pytest.mark.long
STAGES = {"calibration", "capture", "hessian", "gptq", "gumbel", "propagate", "teacher", "distill"}
STAGES |= {"evaluate", "measure", "fisher", "head"}


def counted(folder, *cases):
    try:
        build_shim()
    except Unavailable as error:
        lacking(str(error))
    command = [sys.executable, "-m", "support.simulated_cuda.sizes", *cases, "--json=counts.json"]
    paths = ":".join(str(CHECKOUT / name) for name in ("tests", "benchmarks", "src"))
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads((folder / "counts.json").read_text())


@pytest.mark.parametrize(("model", "memory"), GPUS.items())
def test_every_stage_fits_the_card_and_is_projected_within_30_percent(model, memory, tmp_path):
    seen = set()
    for case in memory_cases(model):
        # A process for each, or the gigabytes that one case leaves behind would add to the next's.
        jobs = counted(tmp_path, case)[case]
        for job, counts in jobs.items():
            seen.add(job.rpartition("/")[2])
            assert counts["peak"] <= USABLE_SHARE * 1e9 * int(memory.removesuffix("GB")), (
                case,
                job,
            )
            # A job that takes no memory finds a few bytes of earlier jobs' constants.
            peak = pytest.approx(counts["peak"], rel=0.3, abs=1000)
            assert counts["planned peak"] == peak, (case, job)
    assert seen >= STAGES


@pytest.mark.parametrize("case", small_card_cases())
def test_a_modest_card_holds_these_and_the_plan_is_within_30_percent(case, tmp_path):
    (jobs,) = counted(tmp_path, case).values()
    memory = small_card_cases()[case][2]["hardware"]["gpu_memory"]
    peak, planned = (max(each[name] for each in jobs.values()) for name in ("peak", "planned peak"))
    assert peak <= USABLE_SHARE * 1e9 * int(memory.removesuffix("GB"))
    assert planned == pytest.approx(peak, rel=0.3)
    for job, counts in jobs.items():
        if counts["peak"] > 2e9:  # smaller ones decide nothing on these cards
            assert counts["planned peak"] == pytest.approx(counts["peak"], rel=0.3), job


def test_gptq_launches_no_more_kernels_than_the_plan_counts(tmp_path):
    launches = counted(tmp_path, "--launches", "q8_0", "q4_k", "iq4_xs", "iq2_xxs", "iq3_s")
    assert 0.7 * TYPED_LAUNCHES < max(launches.values()) <= TYPED_LAUNCHES


@pytest.mark.parametrize(("model", "most"), [("llama-3.1-8b", 700e9), ("qwen3-30b-a3b", 1000e9)])
def test_a_layer_of_a_recipe_moves_no_more_than_its_target(model, most, tmp_path):
    (jobs,) = counted(tmp_path, f"{model} traffic").values()
    plan = look_at(stand_in(model, tmp_path, device="cuda")).plan
    estimates, own = Estimates(plan), [job for job in plan.jobs.values() if job.layer == 1]
    # Checkpoints go by the clock, so a simulation writes none.
    total = layer_traffic(jobs) + sum(map(estimates.checkpoint_traffic_bytes, own))
    assert total <= most
    assert sum(map(estimates.traffic_bytes, own)) == pytest.approx(total, rel=0.3)
