"""A GGUF file states the licence and the base model, whoever wrote its base."""

from pathlib import Path

import pytest
from gguf import GGUFReader
from support import converter
from support.gguf_files import around
from support.hub import DATASET, local_hub, point_at
from support.llama_cpp import make_wide_model
from support.project import NO_QUANT

from gsqflow.gguf import pinned_converter
from gsqflow.planning.resolve.origin import card_values
from gsqflow.report.card import card_of

QUICK = NO_QUANT | {"gumbel": {"steps": 0}, "init": "rtn", "probe": {"sequences": 2}}
TYPED = QUICK | {"quant": NO_QUANT["quant"] | {"format": "q8_0"}}
CARD = "---\nlicense: other\nlicense_name: terms-2\nbase_model: [maker/parent, maker/other]\n---\n"
LICENCE = {"license": "other", "license.name": "terms-2"}


def origin_in(project):
    fields = GGUFReader(project.output / "model.gguf").fields
    wanted = (key for key in fields if key.startswith(("general.license", "general.base_model")))
    return {key.removeprefix("general."): fields[key].contents() for key in wanted}


def base_model(name, number=0):
    owner, _, model = name.partition("/")
    fields = {"name": model, "organization": owner, "repo_url": f"https://huggingface.co/{name}"}
    numbered = {f"base_model.{number}.{key}": value for key, value in fields.items()}
    return numbered | {"base_model.count": number + 1}


@pytest.mark.parametrize(
    "gguf", [{}, pytest.param({"converter": "pinned"}, marks=pytest.mark.long)]
)
def test_a_hub_models_card_is_read_though_the_plan_lacked_it(tmp_path, monkeypatch, gguf):
    if gguf:
        converter.require()
        monkeypatch.setattr(pinned_converter, "fetch", lambda: Path(converter.__file__))
    make_wide_model(tmp_path / "source", splitter="gpt-2", layers=1)
    files = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    project = around(tmp_path, **TYPED, model=DATASET, gguf=gguf)
    with local_hub(files | {"README.md": CARD.encode()}) as environment:
        point_at(environment, monkeypatch, tmp_path)
        spec = project.survey().plan.spec
        card = spec.model.folder / "README.md"
        assert not card.exists()
        spec.model.fetch(spec.config)
    project.finish()
    version = {"base_model.0.version": spec.model.revision}
    assert origin_in(project) == LICENCE | base_model(DATASET) | version
    assert f"model: {DATASET}\nrevision: " in card_of(project.survey(), "gguf")

    card.unlink()  # as in the cache of a machine that is offline
    (project.output / "export/model.gguf").unlink()
    (project.output / "model.gguf").unlink()
    project.finish()
    assert origin_in(project)["license.link"] == f"https://huggingface.co/{DATASET}"
    assert f"page](https://huggingface.co/{DATASET})" in card_of(project.survey(), "gguf")


@pytest.mark.long
def test_a_folders_origin_counts_toward_the_size_and_never_retrains(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    (card := tmp_path / "model/README.md").write_text(CARD)
    (project := around(tmp_path, **QUICK, target_size="10MB")).finish("allocate")
    work = project.survey()
    exact = work.finished[work.plan.jobs["allocate"]].metrics["model_bytes"]
    (project := around(tmp_path, **QUICK, target_size=exact)).finish()
    parents = base_model("maker/parent") | base_model("maker/other", 1)
    assert origin_in(project) == LICENCE | parents

    card.write_text(CARD + "Only its prose has changed.")
    assert not project.survey().pending
    (project := around(tmp_path, **QUICK, target_size=exact, card={"base_model": "a/b"})).finish()
    assert project.computed == {"export", "evaluate"}
    assert origin_in(project) == LICENCE | base_model("a/b")

    project = around(tmp_path, **QUICK, target_size=exact, card={"base_model": "a/" + 190 * "b"})
    project.finish()
    assert project.computed == {"export", "evaluate"} and origin_in(project) == LICENCE
    assert "no room to name the model's base model" in str(project.statuses())


@pytest.mark.long
def test_a_new_base_file_keeps_types_that_leave_no_room_for_the_origin(tmp_path):
    converter.require()
    make_wide_model(tmp_path / "model", splitter="gpt-2", layers=1)
    stated = QUICK | {"gguf": {"converter": converter.__file__}}
    (project := around(tmp_path, **stated, target_size="10MB")).finish("allocate")
    work = project.survey()
    stated["target_size"] = work.finished[work.plan.jobs["allocate"]].metrics["model_bytes"] + 64
    around(tmp_path, **stated).finish("export")
    (tmp_path / "model/README.md").write_text("---\nlicense: mit\n---\n")
    (project := around(tmp_path, **stated, card={"base_model": "a/b"})).finish()
    assert "allocate" in project.computed and not any("layers" in n for n in project.computed)
    assert origin_in(project) == {"license": "mit"}


@pytest.mark.parametrize(
    ("stated", "values"),
    [
        ("license: [mit, /srv/terms]\nbase_model: /srv/runs/3", {"license": "mit"}),
        (
            "license: [mit, odbl]\nbase_model: a/b",
            {"license": ["mit", "odbl"], "base_model": ["a/b"]},
        ),
        ("license: 3\nlicense_link: {a: b}\nbase_model: 7", {}),
        ("license_link: file:///srv/terms\nbase_model: [./a, data/a.bin, [a/b]]", {}),
    ],
)
def test_only_public_text_is_taken_from_a_card(tmp_path, stated, values):
    (tmp_path / "README.md").write_text(f"---\n{stated}\n---\n")
    assert card_values(tmp_path) == values
