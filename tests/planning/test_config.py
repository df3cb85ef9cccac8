import json
import re

import pytest
import yaml
from support.project import CHECKOUT

from gsqflow.config.completion import completed
from gsqflow.config.patterns import concerns, matches
from gsqflow.config.recipe import Gumbel
from gsqflow.config.schema import Config
from gsqflow.config.variants import load_sweep
from gsqflow.errors import GsqflowError
from gsqflow.report.recipe import as_yaml, recipe_values

WRONG_BITS = (
    "quant.bits: should be 1, 'ternary', 2 to 6 or 8, or from 0.1 to 1 with `method: littlebit`"
)


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(f"model: m\n{text}".encode(encoding))
        return completed(load_sweep([tmp_path / "c.yaml"], overrides).configs[""])

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gumble: {steps: 1}", "gumble: unknown key; did you mean gumbel?"),
        ("quant: {bit: 2}", "did you mean quant.bits?"),
        ("bits: 2", "did you mean quant.bits or probe.bits?"),
        ("layers: {7: {gumbel: {step: 1}}}", "did you mean layers.7.gumbel.steps?"),
        ("layers: {7: {steps: 1}}", "did you mean layers.7.gumbel.steps?"),
        ("layers: {last: {}}", "layers.last: should be a valid integer"),
        ("data: {zzz: 1}", "the keys here are text_field,"),
        ("quant: {bits: 7}", f"{WRONG_BITS}; got 7"),
        ("quant: {bits: true}", f"{WRONG_BITS}; got 'true'"),
        ("recipe: papr", "recipe: should be 'default'"),
        ("edition: 5", "edition: there are no editions any more. Delete this line"),
        ("probe: {windows: 2}", "probe.windows: target_bits no longer scores held-out windows."),
        ("typed_recipe: {}", "typed_recipe: unknown key"),
        ("recipes: paper", "did you mean recipe?"),
        ("recipe: paper\ngumbel: 3", "gumbel: expected keys and values below it"),
        ("gumbel: {steps: 3, epochs: 2}", "gumbel: give `steps` or `epochs`, not both"),
        ("probe: {bits: [1, 2]}", "probe.bits: should be 2, 3, 4, 5, 6 or 8; got 1"),
        ("allocation: {0: {mlp.down_proj: 7}}", "allocation.0"),
        ("variants: [{quant: {bits: 2}}]", "variants: each entry of the list needs a `name`"),
        ("quant: 3", "quant: expected keys and values below it"),
        ("distill: 300", "distill: expected true, false, or keys and values, as in"),
        ("distill: {data: chats.jsonl}", "distill.data: expected keys and values, as in"),
        ("gumbel: {steps: yes}", "gumbel.steps: should be a valid integer"),
        ("gumbel: {steps: -1}", "gumbel.steps: should be greater than or equal to 0"),
        ("gumbel: {logit_rate: .nan}", "gumbel.logit_rate: should be a valid number"),
        ("gumbel: {logit_rate: nan}", "gumbel.logit_rate: should be a finite number"),
        ("gumbel: {tau: 4}", "gumbel.tau: expected two positive numbers"),
        ("data: {length: 8}", "data.length: should be greater than or equal to 16"),
        ("max_activation_sets: 1", "max_activation_sets: should be greater than or equal to 2"),
        ("keep_activations: some", "keep_activations: expected false, all, or a number"),
        ("output: $NO_SUCH_VARIABLE/x", "environment variable that isn't set"),
        ("include: [{pattern: mlp, bit: 2}]", "did you mean include.0.bits?"),
        ("include: {mlp: 7}", "include.0.bits: should be 1, 'ternary', 2, 3, 4, 5, 6 or 8; got 7"),
        ("exclude: ['re:(']", "exclude.0: not a regular expression"),
        ("exclude: [*.mlp]", "Put quotes around a value that starts with `*`"),
        ("quant: {exclude: mlp}", "did you mean exclude?"),
        ("data: {source: [{source: a, wieght: 2}]}", "did you mean data.source.0.weight?"),
        ("data: {source: {c4: -1}}", "data.source.0.weight: should be greater than 0"),
        ("data: {source: [{weight: 2}]}", "data.source.0.source: required"),
        ("seed: 1\nseed: 2", "line 3: `seed` is given twice"),
        ("data:\n\tlength: 64", "c.yaml, line 3"),
        ("seed:\u00a01\nthreads: 2", "line 2: retype the no-break space"),
        ("data:\n\u00a0\u00a0length: 64", "line 3: retype the no-break space"),
    ],
)
def test_mistakes_are_explained(load, text, message):
    with pytest.raises(GsqflowError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spelling_does_not_matter(load, encoding):
    clean = load("quant: {bits: 2}\ngumbel: {logit_rate: 0.0001}\nlayers: {10: {quant: {bits: 4}}}")
    typed = 'quant: {bits: "2"}\r\ngumbel: {logit_rate: 1e-4}\r\neval:\r\nexport: hf\r\n'
    assert load(typed + "layers: {010: {quant: {bits: 4}}}", encoding=encoding) == clean


def test_command_line_values_merge_deeply(load):
    overrides = {"quant": {"bits": "4"}, "layers": {"7": {"gumbel": {"steps": "9"}}}}
    config = load("quant: {group_size: 32}\nlayers: {7: {gumbel: {batch: 5}}}", overrides)
    recipe = config.recipe(7)
    assert (recipe.quant.bits, recipe.quant.group_size) == (4, 32)
    assert (recipe.gumbel.steps, recipe.gumbel.batch) == (9, 5)
    assert config.recipe(6).gumbel == Gumbel()
    assert type(config).model_validate(config.model_dump()).model_dump() == config.model_dump()


def test_the_output_is_named_after_the_model_and_the_bits():
    assert str(Config(model="org/Name-1.5B").output_folder) == "results/Name-1.5B-3bit"


@pytest.mark.parametrize(
    ("bits", "steps", "rates"),
    [(2, 40, (1e-4, 2e-3)), (2, 100, (2e-4, 2e-3)), (2, 5000, (1e-4, 1e-3)), (3, 40, (7e-5, 1e-3))],
)
def test_rates_follow_bits_and_steps(bits, steps, rates):
    assert Gumbel(steps=steps).learning_rates(bits, in_gguf_types=False) == rates


def test_the_schema_for_editors_is_current():
    stored = json.loads((CHECKOUT / "config" / "schema.json").read_text())
    assert stored == Config.model_json_schema(), "run `make schema`"


def test_the_manual_lists_every_key():
    manual = (CHECKOUT / "docs" / "config.md").read_text()
    for name, field in Config.model_fields.items():
        keys = [f"{name}.{key}" for key in getattr(type(field.default), "model_fields", ())]
        for key in keys or [field.alias or name]:
            assert f"`{key}`" in manual or key == "tensor_types"  # which is stated in `formats`


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("mlp", [True, True, True, False]),
        ("experts", [False, True, False, False]),
        ("mlp.experts.*", [False, True, False, False]),
        ("*_proj", [True, False, True, True]),
        ("layers.1", [True, True, False, False]),
        ("layers.1?", [False, False, True, True]),
        ("model.language_model.layers.1.mlp.up_proj.weight", [True, False, False, False]),
        ("model.layers.*.self_attn", [False, False, False, True]),
        (r"re:^model\.layers\.\d\..*proj$", [True, False, False, False]),
    ],
)
def test_patterns_match_whole_parts_of_names(pattern, expected):
    names = [
        (1, "mlp.up_proj"),
        (1, "mlp.experts"),
        (11, "mlp.shared_experts.up_proj"),
        (12, "self_attn.q_proj"),
    ]
    (pattern,) = Config(model="m", exclude=pattern).exclude
    assert [matches(pattern, *name) for name in names] == expected
    assert all(concerns(pattern, layer) for layer, name in names if matches(pattern, layer, name))


def test_a_recipe_is_nothing_but_its_options(load):
    paper = load("recipe: paper\ngptq: {damping: 0.1}\nhessian:\nlayers: {3: {phases: joint}}")
    assert (paper.streams, paper.gptq.order, paper.gptq.damping) == (1, "column", 0.1)
    assert paper.hessian.sequences == 512 and paper.gumbel.learning_rates(2, False)[1] == 5e-5
    assert (paper.recipe(3).phases, paper.recipe(3).gumbel) == ("joint", paper.gumbel)
    spelled_out = type(paper).model_validate(paper.model_dump() | {"recipe": "default"})
    assert spelled_out.model_dump() | {"recipe": "paper"} == paper.model_dump()


def test_a_budget_in_epochs_or_steps(load):
    text = "data: {sequences: 100}\ngumbel: {epochs: 1.1, batch: 10}\n"
    config = load(text + "layers: {1: {gumbel: {batch: 4}}, 2: {gumbel: {steps: 5}}}")
    assert [config.recipe(layer).gumbel.steps for layer in range(3)] == [11, 28, 5]
    assert load(text, {"gumbel": {"steps": 7}}).gumbel.steps == 7
    assert type(config).model_validate(config.model_dump()).model_dump() == config.model_dump()


@pytest.mark.parametrize(("batch", "most", "draws"), [(64, 8, 8), (2, 8, 1), (10, 4, 5), (7, 6, 7)])
def test_a_batch_is_split_evenly_among_its_draws(batch, most, draws):
    assert Gumbel(batch=batch, noise_batch=most).draws == draws


@pytest.mark.parametrize(
    ("text", "dampings"),
    [
        ("quant: {bits: 4}\nlayers: {1: {quant: {bits: ternary}}}", [0.01, 0.1]),
        ("quant: {bits: 4}\nlayers: {1: {quant: {format: q8_0}}}", [0.01, 0.1]),
        ("quant: {bits: 4}\nformats: {1: {mlp.up_proj: q8_0}}", [0.01, 0.1]),
        ("quant: {bits: 2}\nlayers: {1: {quant: {bits: 4}}}", [0.1, 0.01]),
        ("target_bits: 2.5\nlayers: {1: {gptq: {damping: 0.01}}}", [0.1, 0.01]),
        ("quant: {bits: 2}\ngptq: {damping: 0.03}\nlayers: {1: {}}", [0.03, 0.03]),
        ("quant: {bits: 2}\nrecipe: paper", [0.01, 0.01]),
    ],
)
def test_defaults_follow_each_layers_bits_and_yield_to_what_is_stated(load, text, dampings):
    config = load(text)
    assert [config.recipe(layer).gptq.damping for layer in (0, 1)] == dampings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("effort: best\ndistill: {gpus: 4}", (1000, "cached")),
        ("effort: best\ndistill: true", (1000, "cached")),
        ("effort: best\ndistill: {steps: 300}", (300, "cached")),
        ("effort: best\ndistill: {teacher: live}", (1000, "live")),
        ("effort: best\ndistill: false", (0, "cached")),
        ("effort: best\nquant: {format: bf16}", (0, "cached")),
        ("effort: quick\ndistill: {gpus: 4}", (300, "live")),
        ("effort: quick", (0, "live")),
    ],
)
def test_a_distill_section_changes_only_the_keys_that_it_states(load, text, expected):
    distill = load(text).distill
    assert (distill.steps, distill.teacher) == expected


def test_no_width_takes_less_work_than_another_and_best_takes_more_hessian_windows(load):
    configs = [load(f"quant: {{bits: {bits}}}") for bits in (1, 2, 3, 4)]
    assert {(config.gumbel.steps, config.hessian.sequences) for config in configs} == {(40, 128)}
    assert load("effort: best").hessian.sequences == 1024


@pytest.mark.parametrize(
    "stated",
    [
        {"quant": {"bits": 2}, "hessian": {"sequential": False}},
        {"quant": {"bits": 2}, "gptq": {"damping": 0.01}, "gumbel": {"loss": "normalized"}},
        {"quant": {"format": "q4_0"}, "head": "q8_0", "gptq": {"shrinkage": 0}},
        {"recipe": "paper", "streams": 2, "phases": "joint", "gumbel": {"train_norms": True}},
        {"distill": {"steps": 5, "data": {"source": "fineweb_edu", "sequences": 12}}},
    ],
)
def test_a_cards_recipe_gives_the_same_settings_in_a_new_output(stated):
    def settled(values):
        return completed(Config.model_validate(values | {"model": "m"}))

    config = settled(stated)
    again = settled(yaml.safe_load(as_yaml(recipe_values(config, ()))))
    assert again.model_dump(exclude={"data"}) == config.model_dump(exclude={"data"})


def test_the_weights_of_tokens_keep_their_other_names(load):
    config = load("hessian: {limit_outliers: false}\nlayers: {1: {gumbel: {loss: robust}}}")
    assert not config.recipe(1).hessian.weighted
    assert config.recipe(1).gumbel.loss == "normalized"


def test_a_variant_may_be_called_off(tmp_path):
    (path := tmp_path / "c.yaml").write_text("model: m\nvariants: {off: , on: {distill: on}}")
    steps = {name: each.distill.steps for name, each in load_sweep([path]).configs.items()}
    assert steps == {"off": 0, "on": 300}
