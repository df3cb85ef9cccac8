"""Which jobs share an allocation on a cluster."""

import json

import pytest
from recipes import SHAPES

from gsqflow.commands.plan import gather
from gsqflow.config.loading import validated
from gsqflow.driver.grouping import grouped_graphs
from gsqflow.planning.cost.job_groups import job_groups, projected_minutes, requested_minutes
from gsqflow.store.survey import FOR_A_PLAN, survey

NODE = {"gpu_memory": "80GB", "tflops": 150, "disk_speed": "2GB"}
CASES = {
    "dense": {},
    "short limit": {"slurm": {"max_time": "1h"}},
    "layers side by side": {"schedule": "parallel"},
    "hub text": {"data": {"source": "fineweb_edu"}, "eval": {"source": "wikitext2"}},
    "experts": {"model": "qwen3-30b-a3b", "max_layers": 4},
}


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("llama-3.1-8b", "qwen3-30b-a3b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(SHAPES[name]))


def work_of(**values):
    usual = {"model": "llama-3.1-8b", "effort": "standard", "hardware": NODE}
    return survey(validated(usual | {"slurm": {"partition": "p"}} | values, "It"), FOR_A_PLAN)


def test_an_8b_queues_at_most_12_times_for_at_most_twice_its_time():
    planned = gather(work_of(target_size="4GB"))
    assert planned["slurm"]["allocations"] <= 12
    assert 1 < 3600 * planned["slurm"]["gpu_hours"] / planned["seconds"] <= 2


@pytest.mark.parametrize("case", CASES)
def test_groups_keep_the_order_and_wait_for_all_that_they_read(case):
    work = work_of(**CASES[case])
    graph = grouped_graphs({"": work}, {"": work.estimates()}, [])[""]
    groups = [graph.group(job) for job in work.pending if job is graph.group(job)[-1]]
    assert [job for group in groups for job in group] == list(work.pending)
    for group in groups:
        outside = {each for job in group for each in job.upstream} - set(group)
        assert set(map(graph.group_stamp, outside)) <= set(graph.waits_for(group[-1]))
        assert len({(job.layer, job.shard) for job in group if job.shard is not None}) <= 1


def test_a_group_fits_the_time_limit_and_a_retry_asks_for_twice_as_much():
    work = work_of(slurm={"max_time": "1h"})
    estimates = work.estimates()
    groups = job_groups(work.pending, estimates)
    for group in groups:
        longest = max(projected_minutes([job], estimates) for job in group)
        assert projected_minutes(group, estimates) <= max(30, longest + 2)
    assert min(projected_minutes(group, estimates) for group in groups[:-1]) > 2
    assert requested_minutes(groups[2], estimates, attempt=3) == 60
    unlimited = work_of().estimates()
    first, second = (requested_minutes(groups[1], unlimited, attempt) for attempt in (1, 2))
    assert second == pytest.approx(2 * first, abs=1)


def test_a_long_job_on_one_gpu_does_not_hold_eight():
    work = work_of(gpus=8)
    (group,) = (
        g for g in job_groups(work.pending, work.estimates()) if work.plan.jobs["fisher"] in g
    )
    assert max(job.gpus(work.plan.config) for job in group) == 1


def test_a_target_ends_its_group():
    work = work_of()
    target = work.plan.at(3, "pack")
    stamp = str(work.layout.stamp(target))
    assert (
        grouped_graphs({"": work}, {"": work.estimates()}, [stamp])[""].group(target)[-1] is target
    )
