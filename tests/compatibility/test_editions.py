"""A changed default must neither reuse nor discard old results silently."""

import json
from dataclasses import asdict, replace

import pytest
import yaml
from gsqflow.config.editions import EDITIONS
from support.direct import Direct
from support.project import CHECKOUT
from support.tiny import make_model

from gsqflow.config.completion import choose_edition, completed
from gsqflow.config.loading import load_config
from gsqflow.config.schema import Config
from gsqflow.config.text import Source
from gsqflow.config.values import Section
from gsqflow.errors import GsqflowError
from gsqflow.report.recipe import recipe_of
from gsqflow.store.history import begin_attempt
from gsqflow.store.output import look_at, look_at_all

RECORDED = json.loads((CHECKOUT / "tests/support/editions.json").read_text())
NEWEST = max(EDITIONS)
FROZEN = "A released default never changes: put the new one into a new edition, in editions.py."


def field_defaults(section, prefix=""):
    defaults = {}
    for name, info in section.model_fields.items():
        if isinstance(info.default, Section):
            defaults |= field_defaults(type(info.default), f"{prefix}{name}.")
        elif not info.is_required():
            defaults[prefix + name] = info.default
    return defaults


def as_json(value):
    return json.loads(json.dumps(value))


def test_the_defaults_of_the_fields_are_frozen():
    """Keys leave these out, so a change to one would let old results pass for new ones."""
    present = as_json(field_defaults(Config) | field_defaults(Source, "source."))
    assert {key: present[key] for key in RECORDED["fields"]} == RECORDED["fields"], FROZEN
    assert present.keys() == RECORDED["fields"].keys(), "Add the new key to editions.json."


@pytest.mark.parametrize("number", EDITIONS)
def test_an_edition_is_frozen(number):
    assert as_json(asdict(EDITIONS[number])) == RECORDED["editions"][str(number)], FROZEN


def keys(project):
    return {name: job.key for name, job in project.survey().plan.jobs.items()}


def test_after_a_changed_default_an_old_output_keeps_its_results_and_a_new_one_gets_other_keys(
    tmp_path, monkeypatch
):
    make_model(tmp_path / "model", layers=2)
    project = Direct.around(tmp_path, max_layers=1)
    project.finish()
    before, exported = keys(project), project.export()

    changes = {"gumbel": {"decay": "linear", "train_norms": False}}
    monkeypatch.setitem(EDITIONS, NEWEST + 1, replace(EDITIONS[NEWEST], changes=changes))
    assert keys(project) == before and not project.survey().pending
    manifest = (project.output / "manifest.json").rename(tmp_path / "lost.json")
    assert keys(project) == before and not project.survey().pending
    manifest.rename(project.output / "manifest.json")

    # What the old output has yet to compute goes by its own edition too.
    project.configure(gumbel={"steps": 2})
    run = project.finish()
    assert "layers/000/gumbel" not in project.computed
    assert run.config.edition == NEWEST and "decay" not in run.record(1, "gumbel").settings

    project.configure(gumbel={"steps": 2}, max_layers=1, output="new")
    fresh = keys(project)
    changed = {name for name in before if fresh[name] != before[name]}
    assert changed == {"layers/000/gumbel", "layers/000/pack", "export", "evaluate"}
    settings = project.survey().plan.jobs["layers/000/gumbel"].typed_settings()
    assert (settings.gumbel.decay, settings.gumbel.train_norms) == ("linear", False)

    # The key `edition` moves an output, and moving it back costs nothing.
    project.configure(gumbel={"steps": 2}, max_layers=1, edition=NEWEST + 1)
    project.finish()
    assert keys(project) == fresh and "layers/000/gumbel" in project.computed
    project.configure(gumbel={"steps": 2}, max_layers=1, edition=NEWEST)
    project.finish()
    assert not project.computed and project.export() == exported


def test_what_is_stated_beats_an_editions_defaults_and_these_switch_nothing_on(monkeypatch):
    changes = {
        "gumbel": {"steps": 7, "batch": 4},
        "gptq": {"damping": 0.5},
        "distill": {"batch": 2},
    }
    monkeypatch.setitem(EDITIONS, 99, replace(EDITIONS[NEWEST], changes=changes, three_bit={}))
    layers = {1: {"gumbel": {"epochs": 2}}, 2: {"quant": {"bits": 2}, "gumbel": {"batch": 1}}}
    config = completed(Config(model="m", layers=layers), 99)
    found = [(r.gumbel.steps, r.gumbel.batch, r.gptq.damping) for r in config.recipes]
    assert found == [(7, 4, 0.5), (32, 4, 0.5), (7, 1, 0.1)]
    assert (config.distill.steps, config.distill.batch) == (0, 2)


def test_the_demo_keeps_its_steps_on_earlier_editions_and_an_effort_sets_its_own():
    demo = load_config([CHECKOUT / "config/config.yaml"])
    assert [completed(demo, number).gumbel.steps for number in (1, 2, 3, 4)] == [40, 40, 40, 10]
    config = completed(Config(model="m", effort="standard"), 4)
    assert (config.gumbel.steps, config.hessian.sequential) == (640, True)


def test_an_unknown_edition_is_refused():
    with pytest.raises(GsqflowError, match=f"editions 1 to {NEWEST}, and not 99"):
        completed(Config(model="m"), 99)


def test_a_variant_that_is_added_later_takes_its_sweeps_edition(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path, variants={"own": {"edition": 2}, "early": {}}, edition=1)
    for work in look_at_all(project.config, False, None).values():
        begin_attempt(work, 1)
    project.configure(variants={"own": {"edition": 2}, "late": {}, "early": {}})
    works = look_at_all(project.config, False, None)
    editions = {name: work.plan.config.edition for name, work in works.items()}
    assert editions == {"own": 2, "late": 1, "early": 1}
    assert look_at(project.config, variant="late").plan.config.edition == 1


@pytest.mark.parametrize(
    "stated",
    [
        {"edition": 1, "quant": {"bits": 2}},
        {"quant": {"bits": 2}, "gptq": {"damping": 0.01}, "gumbel": {"loss": "normalized"}},
        {"recipe": "paper", "streams": 2, "phases": "joint", "gumbel": {"train_norms": True}},
        {"distill": {"steps": 5, "data": {"source": "fineweb_edu", "sequences": 12}}},
    ],
)
def test_a_cards_recipe_gives_the_same_settings_in_a_new_output(stated):
    def settled(values):
        config = Config.model_validate(values | {"model": "m"})
        return completed(config, choose_edition(config, None))

    config = settled(stated)
    assert settled(yaml.safe_load(recipe_of(config))).model_dump(
        exclude={"data"}
    ) == config.model_dump(exclude={"data"})
