"""Keys that the rest of a config leaves without effect."""

import pytest
from support.direct import Direct
from support.tiny import make_model

from gsqflow.errors import GsqflowError
from gsqflow.store.output import look_at

TRAIN = {"data": {"graphs": True, "length": 32}}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "model", layers=1)
    return Direct.around(tmp_path)


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("distill.code_rate", {"distill": {"code_rate": 0.1}}),
        ("distill.cycles", {"distill": {"cycles": 3}}),
        ("train.stable_share", {"train": TRAIN | {"stable_share": 0.5}}),
        (
            "train.curriculum.latents",
            {"train": TRAIN | {"curriculum": {"mode": "no_steps", "latents": 2}}},
        ),
    ],
)
def test_a_key_without_effect_is_refused(project, key, changes):
    project.configure(**changes)
    with pytest.raises(GsqflowError, match=f"^{key} has no effect without"):
        look_at(project.config)


@pytest.mark.parametrize(
    "changes",
    [
        {"distill": {"code_rate": 0.1, "train": "codes"}},
        {"distill": {"code_rate": 0.1, "steps": 0}},
        {"init": "rtn", "gptq": {"damping": 0.5}, "probe": {"sequences": 2}},
    ],
)
def test_it_passes_where_it_has_one_or_misleads_nobody(project, changes):
    project.configure(**changes)
    assert look_at(project.config).pending


def test_one_variant_that_uses_a_key_is_enough(project):
    variants = {"scales": {}, "codes": {"distill": {"train": "codes"}}}
    project.configure(distill={"code_rate": 0.1}, variants=variants)
    assert look_at(project.config, variant="scales").pending


def test_an_output_that_began_with_such_a_key_goes_on_but_takes_no_other_value(project):
    project.configure(distill={"code_rate": 0.1})
    project.finish(until="preflight")  # which plans as the earlier release did, without the check
    assert look_at(project.config).finished
    project.configure(distill={"code_rate": 0.2})
    with pytest.raises(GsqflowError, match="code_rate has no effect"):
        look_at(project.config)
