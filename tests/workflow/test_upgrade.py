"""`gsqflow run` on projects as releases left them."""

import shutil

import pytest
from support.project import contents
from support.stored import HALF_FINISHED, Stored, packed_layers
from support.tiny import read_weights
from torch.testing import assert_close

STARTING_AGAIN = [stored for stored in HALF_FINISHED if stored.starts_again]


def released_weights(project):
    files = contents(project.output / "release")
    return {name: data for name, data in files.items() if name.endswith((".gguf", ".safetensors"))}


@pytest.mark.long
@pytest.mark.parametrize(
    "stored",
    [Stored(4, name) for name in ("default", "edition-2", "target-bits", "sweep")],
    ids=str,
)
def test_a_run_of_a_finished_project_keeps_its_results_and_its_release(stored, tmp_path):
    project = stored.unpack(tmp_path)

    def records():
        paths = project.output.glob("**/layers/*/*/result.json")
        return {path: path.read_bytes() for path in paths if path.parent.name != "probe"}

    weights, before = released_weights(project), records()
    assert project.run() <= {"export", "evaluate"}  # whose versions were raised
    # A file with unquantized layers now says so in its name.
    assert weights and list(released_weights(project).values()) == list(weights.values())
    assert before and records() == before
    project.gsqflow("status", "--verify")


@pytest.mark.long
@pytest.mark.parametrize("stored", STARTING_AGAIN, ids=str)
def test_a_run_says_what_starts_again(stored, tmp_path):
    project = stored.unpack(tmp_path)
    packed = packed_layers(project.output)
    assert stored.killed in project.run()
    assert "starts again" in project.printed
    assert packed_layers(project.output).items() >= packed.items()


@pytest.mark.parametrize("stored", [Stored(1, "config"), Stored(2, "config")], ids=str)
def test_deleted_results_are_made_anew_from_the_stored_layers(stored, tmp_path):
    project = stored.unpack(tmp_path)
    before = read_weights(project.output / "model")
    for name in ("export", "evaluate", "tokens/evaluation"):
        shutil.rmtree(project.output / name)
    project.finish()
    assert project.computed == {"export", "evaluate", "tokens/evaluation"}
    assert_close(read_weights(project.output / "model"), before, rtol=0, atol=0)
    assert not project.survey().pending
