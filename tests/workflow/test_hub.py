"""Models and text from elsewhere. `Project.call` fails on any traceback."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from support.direct import Direct
from support.hub import DATASET, local_hub, point_at
from support.project import Project
from support.tiny import make_model, read_weights

from gsqflow.errors import GsqflowError


@pytest.fixture
def reach(monkeypatch, tmp_path):
    return partial(point_at, monkeypatch=monkeypatch, folder=tmp_path)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("someone/mistyped", "the hub doesn't know it. Check the name"),
        ("someone/gated", "is gated. Accept its terms"),
        ("someone/forbidden", r"refuses access to it \(403\)"),
        (DATASET, "has no config.json on the hub"),
    ],
)
def test_what_the_hub_refuses_is_explained(model, message, reach, tmp_path):
    project = Direct.around(tmp_path, model=model)
    with pytest.raises(GsqflowError, match="offline mode is on"):
        project.survey()
    with local_hub() as environment, pytest.raises(GsqflowError, match=message) as raised:
        reach(environment)
        project.survey()
    assert "connection" not in str(raised.value)


def test_a_data_set_that_the_hub_lacks_is_named_before_any_job(tmp_path):
    project = Project.create(tmp_path, eval={"source": "someone/mistyped"})
    with local_hub() as environment:
        printed = project.gsqflow("run", ok=False, **environment)
    assert "source: someone/mistyped is not a folder" in printed and not project.statuses()


def test_a_hub_models_shards_are_fetched_whatever_their_names(reach, tmp_path, capsys):
    source = make_model(tmp_path / "model", layers=1)
    extra, tensors = {"mtp.fc.weight": torch.ones(2, 2)}, read_weights(source)
    save_file(extra, source / "mtp[0].safetensors")
    (source / "model.safetensors").rename(source / "weights.safetensors")
    places = dict.fromkeys(tensors, "weights.safetensors") | dict.fromkeys(
        extra, "mtp[0].safetensors"
    )
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    files |= {"consolidated.safetensors": b"unlisted", "adapter_config.json": b"{}"}
    project = Direct.around(tmp_path, model=DATASET, adapter="ignore", gumbel={"steps": 0})
    with local_hub(files) as environment:
        reach(environment)
        spec = project.survey().plan.spec
        with pytest.raises(GsqflowError, match="holds a LoRA adapter"):
            spec.model.fetch(spec.config.model_copy(update={"adapter": None}))
        assert not list(spec.model.folder.glob("*.safetensors"))
        spec.model.fetch(spec.config)
        capsys.readouterr()
        spec.model.fetch(spec.config)
        assert "Fetching" not in capsys.readouterr().err
    assert not (spec.model.folder / "consolidated.safetensors").exists()
    project.finish()
    assert "mtp.fc.weight" in read_weights(project.output / "model")

    # The results say which commit they are of, whatever the hub's branch has moved to.
    (project.output / "manifest.json").write_text("{")
    (spec.model.folder.parents[1] / "refs/main").write_text("b" * 40)
    assert not project.survey().pending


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
