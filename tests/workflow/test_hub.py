"""Models and text from elsewhere. `Project.call` fails on any traceback."""

import pytest
from support.hub import DATASET, local_hub
from support.project import Project
from support.tiny import make_model


@pytest.mark.parametrize(
    ("changes", "command", "message"),
    [
        ({"model": "someone/mistyped"}, "plan", "the hub doesn't know it. Check the name"),
        ({"model": "someone/gated"}, "plan", "is gated. Accept its terms"),
        (
            {"eval": {"source": "someone/mistyped"}},
            "run",
            "source: someone/mistyped is not a folder",
        ),
    ],
)
def test_what_the_hub_refuses_is_explained_before_any_job(changes, command, message, tmp_path):
    project = Project.create(tmp_path, **changes)
    with local_hub() as environment:
        assert message in project.gsqflow(command, ok=False, **environment)
    assert not project.statuses()


def test_a_missing_and_a_corrupt_shard_are_named(tmp_path):
    project = Project.create(tmp_path)
    (tmp_path / "model/model.safetensors").unlink()
    shard = sorted(make_model(tmp_path / "model", shard="50KB").glob("*.safetensors"))[1]
    data = shard.read_bytes()
    shard.unlink()
    assert f"{shard.name} is missing" in project.gsqflow("run", ok=False)
    shard.write_bytes(data[:-100])
    assert f"{shard.name} is not a readable" in project.gsqflow("run", ok=False)


def test_a_hub_data_set_is_streamed_once(finished):
    files = {"train.jsonl": (finished.folder / "calibration.jsonl").read_bytes()}
    finished.configure(eval={"source": DATASET})
    with local_hub(files) as environment:
        assert finished.run(**environment) == {"tokens/evaluation", "evaluate"}
    assert f"Measured on {DATASET}" in finished.printed
    assert "Nothing to be done" in finished.snakemake()  # with no hub to ask
