"""A data set on the hub is read at one commit, which is part of the windows' key."""

from contextlib import contextmanager

import pytest
from huggingface_hub import HfApi, constants
from support import hub
from support.direct import Direct
from support.tiny import make_model

from gsqflow.stage_io.user_files import UserFiles


@pytest.fixture
def hub_at(monkeypatch):
    @contextmanager
    def hub_at(commit):
        with hub.local_hub() as environment, monkeypatch.context() as patch:
            patch.setenv("no_proxy", environment["no_proxy"])
            patch.setattr(hub, "COMMIT", commit)
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setattr(
                "huggingface_hub.dataset_info", HfApi(environment["HF_ENDPOINT"]).dataset_info
            )
            yield

    return hub_at


def project_in(folder):
    make_model(folder / "model", layers=1)
    return Direct.around(folder, data={"source": hub.DATASET})


def key_and_commit(project):
    plan = project.survey().plan
    (part,) = UserFiles(plan.spec, None).texts["calibration"]
    return plan.jobs["layers/000/pack"].key, part.revision


def test_an_output_stays_on_its_commit_without_the_hub_and_another_gets_another_key(
    hub_at, tmp_path
):
    project = project_in(tmp_path)
    with hub_at("a" * 40):
        project.finish("preflight")
    key, commit = key_and_commit(project)
    assert commit == "a" * 40
    with hub_at("b" * 40):
        assert key_and_commit(project) == (key, commit)
        project.configure(data={"source": hub.DATASET}, output="other")
        other, moved = key_and_commit(project)
    assert other != key and moved == "b" * 40


def test_an_output_from_before_commits_were_kept_keeps_its_keys(hub_at, monkeypatch, tmp_path):
    project = project_in(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("gsqflow.planning.resolve.spec.find_commits", lambda *_: {})
        project.finish("preflight")
        before = key_and_commit(project)
    with hub_at("b" * 40):
        assert key_and_commit(project) == before
