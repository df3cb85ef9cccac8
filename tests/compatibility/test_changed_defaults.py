"""A later gsqflow may change any default and any key. Outputs keep what they have trained."""

import json
import shutil

import pytest
import yaml
from support.direct import Direct
from support.matrix import Named
from support.project import FINISH, LEFT_OUT, layer_jobs
from support.stopping import killed_after
from support.stored import SAVED, Stored, packed_layers
from support.tiny import make_model

import gsqflow
from gsqflow.commands import plan as planning
from gsqflow.config import defaults
from gsqflow.config.defaults import Kind
from gsqflow.config.pins import RECIPE_KEYS, RUN_KEYS
from gsqflow.config.schema import Config
from gsqflow.config.values import merged
from gsqflow.config.variants import load_sweep
from gsqflow.errors import GsqflowError
from gsqflow.files import digest_of
from gsqflow.planning.graph import build, job
from gsqflow.planning.graph.registry import STAGES
from gsqflow.store.history import begin_attempt
from gsqflow.store.output import look_at, survey_all
from gsqflow.store.overview import overview

BETTER = {"gumbel": {"decay": "linear", "tau": [3, 0.5]}}
KEPT = {"gumbel": {"decay": "cosine", "tau": [4, 0.5]}}


@pytest.fixture
def upgrade(monkeypatch):
    """Return a function that changes a default in one line, and the spelling of every key."""

    def upgrade(spelling="respelled", better=BETTER):
        for kind in Kind:
            monkeypatch.setitem(defaults.BY_KIND, kind, merged(defaults.BY_KIND[kind], better))
        monkeypatch.setattr(job, "digest_of", lambda *values: digest_of(spelling, *values))

    return upgrade


@pytest.fixture
def project(tmp_path):
    make_model(tmp_path / "model", layers=2)
    return Direct.around(tmp_path, include="v_proj")


def configure(project, **changes):
    project.configure(**{"gumbel": {"steps": 2}, "include": "v_proj"} | changes)


def keys(project):
    return {name: job.key for name, job in project.survey().plan.jobs.items()}


def decay(run, layer):
    return run.record(layer, "gumbel").settings["gumbel"]["decay"]


def test_an_old_output_retrains_nothing_and_a_new_one_takes_the_default(project, upgrade):
    project.finish()
    before, exported = keys(project), project.export()
    upgrade()
    assert keys(project) == before and project.survey().plan.spec.pins == KEPT
    assert 'gumbel.decay: "cosine"' in planning.gather(project.survey())["notice"]
    project.finish()
    assert not project.computed and project.export() == exported

    configure(project, output="new")
    project.output = project.folder / "new"
    assert not set(keys(project).values()) & set(before.values())
    assert decay(project.finish(), 0) == "linear" and not project.survey().plan.spec.pins


def test_an_output_of_the_last_release_survives_such_changes_too(tmp_path, upgrade):
    project = Stored(4, "default").unpack(tmp_path)
    packed = packed_layers(project.output)
    project.finish()
    assert project.computed == {"export", "evaluate"}  # their versions were raised
    for spelling, better in ("first", BETTER), ("second", {"gptq": {"order": "column"}}):
        upgrade(spelling, better)
        project.finish()
        assert not project.computed and packed_layers(project.output) == packed


def test_pending_layers_take_the_pins_and_a_checkpoint_resumes(project, upgrade):
    configure(project, gumbel={"steps": 2 * SAVED}, checkpoint_minutes=1e-9)
    with killed_after("gumbel", SAVED):
        project.finish()
    upgrade()
    # This kill comes only in the second layer, if the first has just its remaining steps to take.
    with killed_after("gumbel", SAVED + 1):
        project.finish()
    assert "layers/000/pack" in project.computed and "layers/000/gptq" not in project.computed
    assert decay(project.finish(), 1) == "cosine"


def test_an_edit_recomputes_what_it_would_have_before(project, upgrade):
    project.finish()
    upgrade()
    configure(project, layers={1: {"gumbel": {"steps": 3}}})
    assert decay(project.finish(), 1) == "cosine"
    assert {name for name in project.computed if "layers" in name} - {
        "layers/000/propagate"
    } == layer_jobs([1], ["gumbel", "pack"])


def test_pins_hold_only_for_their_kind_of_layer(project, upgrade):
    project.finish()
    upgrade()
    configure(project, layers={1: {"quant": {"bits": 4}}})
    assert [decay(project.finish(), layer) for layer in (0, 1)] == ["cosine", "linear"]


def test_pins_lapse_with_the_last_trained_layer_and_return_when_that_is_undone(project, upgrade):
    project.finish()
    exported = project.export()
    upgrade()
    configure(project, seed=1)
    assert 'no longer keeps gumbel.decay: "cosine"' in project.survey().notices[0]
    assert decay(project.finish(), 0) == "linear"
    upgrade("respelled again")
    configure(project)
    assert "no longer" not in " ".join(project.survey().notices)
    project.finish()
    assert not project.computed and project.export() == exported


def test_a_key_that_is_no_longer_stated_is_no_pin(project, upgrade):
    configure(project, gumbel={"steps": 2, "batch": 1})
    project.finish()
    upgrade()
    configure(project, gumbel={"steps": 2, "batch": LEFT_OUT})
    assert project.survey().plan.config.gumbel.batch == 2


def test_nor_is_it_in_an_output_that_never_recorded_what_was_stated(tmp_path):
    project = Stored(4, "default").unpack(tmp_path)
    project.config.write_text(project.config.read_text().replace("sequences:", "# sequences:"))
    assert project.survey().plan.config.data.sequences == 64


def test_stating_the_new_default_moves_an_output_to_it(project, upgrade):
    project.finish()
    upgrade()
    configure(project, gumbel={"steps": 2} | BETTER["gumbel"])
    assert decay(project.finish(), 0) == "linear" and "layers/000/gptq" not in project.computed


def test_a_lost_manifest_loses_neither_pins_nor_results(project, upgrade):
    project.finish()
    upgrade()
    (project.output / "manifest.json").unlink()
    project.finish()
    assert not project.computed and len(project.attempts()) == 2


def test_a_variant_that_is_added_later_takes_its_siblings_pins_and_keys(
    project, upgrade, monkeypatch
):
    monkeypatch.chdir(project.folder)
    configure(project, variants={"early": {}})
    (project.output / "variants").mkdir(parents=True)
    (project.output / "variants/.sweep").touch()
    early = survey_all(load_sweep([project.config]))["early"]
    begin_attempt(early, 1)
    upgrade()
    configure(project, variants={"late": {"layers": {1: {"gumbel": {"steps": 3}}}}, "early": {}})
    late = survey_all(load_sweep([project.config]))["late"].plan
    shared = {name for name, job in late.jobs.items() if job.key == early.plan.jobs[name].key}
    assert late.jobs.keys() - shared == layer_jobs([1], ["gumbel", "pack"]) | FINISH


@pytest.mark.parametrize(
    ("stage", "redone"),
    [
        ("evaluate", {"evaluate"}),
        ("gumbel", layer_jobs([0], ["gumbel", "pack"]) | layer_jobs([1]) | FINISH),
    ],
)
def test_raising_a_stages_version_redoes_its_results_and_says_why(
    project, monkeypatch, stage, redone
):
    metrics = project.finish().metrics
    # The declarations are frozen, and many modules hold them.
    monkeypatch.setitem(vars(STAGES[stage]), "version", STAGES[stage].version + 1)
    monkeypatch.setitem(vars(STAGES[stage]), "mended", "a sign was wrong")
    assert f"`{stage}`, in which a sign was wrong" in planning.gather(project.survey())["notice"]
    monkeypatch.chdir(project.folder)
    assert gsqflow.open_run(project.config).metrics == metrics  # until then, they can be read
    project.finish()
    assert project.computed - {"capture", "layers/000/propagate"} == redone
    assert not project.survey().pending and not project.survey().notices


def test_reading_an_output_plans_nothing_and_needs_none_of_its_inputs(project, monkeypatch):
    metrics = project.finish().metrics
    shutil.rmtree(project.folder / "model")
    monkeypatch.setattr(build, "_quantizing_jobs", None)
    monkeypatch.setattr(job, "digest_of", None)
    assert overview(look_at(project.output, thorough=True))["state"] == "finished"
    run = gsqflow.open_run(project.output)
    assert run.metrics == metrics and len(run.layers()) == 2 and run.block(1).linears


def test_only_the_manifests_of_results_that_are_still_there_are_kept(project):
    for changes in ({}, {}, {"eval": {"windows": 2}}, {"eval": {"windows": 2}}):
        configure(project, **changes)
        project.finish()
    copies = project.output / ".work/manifests"
    assert sorted(path.name for path in copies.iterdir()) == ["2.json", "4.json"]
    shutil.rmtree(project.output / "superseded")
    project.finish()
    assert [path.name for path in copies.iterdir()] == ["5.json"]


def test_pins_that_have_lapsed_stay_away_through_further_changes(project, upgrade):
    project.finish()
    upgrade()
    configure(project, seed=1)
    project.finish("preflight")
    configure(project, seed=2)
    assert not project.survey().plan.spec.pins


def test_an_override_that_no_longer_states_a_key_takes_the_pin_of_the_other_layers(
    project, upgrade
):
    configure(project, layers={1: {"gumbel": {"steps": 3, "decay": "constant"}}})
    project.finish()
    upgrade()
    configure(project, layers={1: {"gumbel": {"steps": 3}}})
    assert project.survey().plan.config.recipe(1).gumbel.decay == "cosine"


def test_taking_out_the_training_takes_its_pins_along(tmp_path):
    project = Stored(4, "trained").unpack(tmp_path)
    values = yaml.safe_load(project.config.read_text())
    project.write({key: value for key, value in values.items() if key != "train"})
    assert project.survey().plan.config.train is None


def test_an_error_that_a_pin_may_have_caused_names_the_pins(project, upgrade):
    configure(project, quant={"group_size": LEFT_OUT})
    project.finish("preflight")
    upgrade(better={"quant": {"group_size": 32}})
    shutil.rmtree(project.folder / "model")
    make_model(project.folder / "model", layers=2, hidden_size=96)
    with pytest.raises(GsqflowError, match=r"keeps what it began with: quant\.group_size: 64"):
        project.survey()


def test_a_rerun_tells_of_the_pins_too(project, upgrade):
    project.finish()
    upgrade()
    work = project.survey()
    assert "gumbel.decay" in work.redoing([work.plan.jobs["evaluate"]], []).notices[0]


def variant_decays(project, **changes):
    configure(project, **changes)
    works = survey_all(load_sweep([project.config]))
    return {name: work.plan.config.gumbel.decay for name, work in works.items()}


def test_a_new_variant_goes_by_its_siblings_as_they_are_now(project, upgrade, monkeypatch):
    monkeypatch.chdir(project.folder)
    variants = {"a": {"gumbel": {"decay": "constant"}}, "b": {}}
    configure(project, variants=variants)
    (project.output / "variants").mkdir(parents=True)
    (project.output / "variants/.sweep").touch()
    for name in variants:
        variant = Named(project.folder, "config", name)
        variant.output = project.output / "variants" / name
        variant.finish("layers/000/pack")
    upgrade()
    assert variant_decays(project, variants=variants | {"new": {}})["new"] == "cosine"
    assert variant_decays(project, variants={"a": variants["a"], "b2": {}})["b2"] == "cosine"
    lapsed = variant_decays(project, seed=1, variants={"b": {}, "new": {}})
    assert lapsed == {"b": "linear", "new": "linear"}


def test_a_new_variant_takes_nothing_that_a_sibling_of_the_last_release_stated(tmp_path):
    project = Stored(4, "sweep").unpack(tmp_path)
    manifest = project.output / "variants/four/manifest.json"
    stored = json.loads(manifest.read_text())
    stored["config"]["gumbel"]["decay"] = "constant"
    manifest.write_text(json.dumps(stored))
    values = yaml.safe_load(project.config.read_text())
    values["variants"]["four"]["gumbel"] = {"decay": "constant"}
    values["variants"]["new"] = {}
    gumbel = project.write(values).survey_all()["new"].plan.config.gumbel
    assert (gumbel.decay, gumbel.steps) == ("cosine", 10)


def test_stating_the_old_default_for_the_two_tables_retrains_nothing(tmp_path):
    project = Stored(4, "single-type").unpack(tmp_path)
    project.config.write_text(project.config.read_text() + "exclude: [embed_tokens, lm_head]\n")
    assert {job.stage for job in project.survey().pending} <= {"preflight", "export", "evaluate"}


def test_each_key_is_pinned_unless_it_is_known_to_need_no_pin():
    empty_by_default = {
        *("model", "revision", "adapter", "effort", "recipe_name", "target_bits", "target_size"),
        *("allocation", "formats", "layers", "include", "exclude", "start_layer", "max_layers"),
        *("self_chat", "baseline", "tensor_types", "fit", "variants", "trust_remote_code"),
        "card",
    }
    shape_no_result = {
        *("output", "device", "threads", "gpus", "cuda", "hardware", "slurm", "wandb"),
        *("keep_activations", "keep_intermediates", "max_activation_sets", "checkpoint_minutes"),
        "validation_steps",
    }
    assert Config.model_fields.keys() - RUN_KEYS - RECIPE_KEYS == empty_by_default | shape_no_result
