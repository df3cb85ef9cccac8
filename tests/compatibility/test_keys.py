"""A key names a stored result, so a job whose key changes is computed again for every user."""

import json

import pytest
from support.matrix import CONFIGS, INPUTS, KEYS, planned_keys, unpack

RELEASED = json.loads(KEYS.read_text())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return unpack(INPUTS, tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("name", RELEASED | CONFIGS)
def test_planning_gives_the_released_keys(name, inputs):
    released, planned = RELEASED[name], planned_keys(inputs, name)
    differing = [
        f"{job}: released {released.get(job, 'no such job')}, now {planned.get(job, 'no such job')}"
        for job in released | planned
        if released.get(job) != planned.get(job)
    ]
    assert not differing, "\n".join(["Later jobs may only follow the first:", *differing])
