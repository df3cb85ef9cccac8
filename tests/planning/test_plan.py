import json
import random

import pytest
from support.project import FINISH, LAYER_STAGES, layer_jobs
from support.tiny import SIZES

from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.store.survey import survey

ALL = range(4)
TOKENS = {"tokens/calibration", "tokens/evaluation"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    describe_model(tmp_path)
    for name in ("a.txt", "b.txt", "m/model.safetensors", "m/generation_config.json"):
        (tmp_path / name).write_text(name)
    return tmp_path


def describe_model(folder, **changes):
    values = SIZES | {"model_type": "llama", "num_hidden_layers": 4, "intermediate_size": 128}
    (folder / "m" / "config.json").write_text(
        json.dumps(values | {"max_position_embeddings": 512} | changes)
    )


def keys(**changes):
    config = Config.model_validate({"model": "m", "data": {"source": "a.txt"}} | changes)
    jobs = survey(config).plan.jobs.values()
    return {job.name: job.key for job in jobs if not job.makes_activations}


def differing(before, after):
    return {name for name in after if after[name] != before.get(name)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"output": "x", "threads": 3, "device": "cpu", "keep_activations": 2}, set()),
        ({"gumbel": {"logit_rate": 7e-5}, "layers": {1: {}}, "hessian": {"sequences": 99}}, set()),
        ({"eval": {"windows": 3}}, {"tokens/evaluation", "evaluate"}),
        ({"max_layers": 2}, FINISH | {"preflight"}),
        ({"seed": 1}, TOKENS | {"fisher"} | layer_jobs(ALL) | FINISH),
        (
            {"gumbel": {"steps": 9}},
            layer_jobs([0], LAYER_STAGES[2:]) | layer_jobs([1, 2, 3]) | FINISH,
        ),
        ({"quant": {"bits": 2}}, layer_jobs(ALL) | FINISH),  # whose Hessians are sequential
        ({"schedule": "parallel"}, layer_jobs([1, 2, 3]) | FINISH),
        ({"exclude": ["layers.4.mlp.gate"]}, {"preflight"}),
        ({"exclude": "layers.2.mlp"}, layer_jobs([2, 3]) | FINISH | {"preflight"}),
    ],
)
def test_a_setting_changes_only_what_follows_from_it(changes, expected):
    assert differing(keys(), keys(**changes)) == expected


def test_the_first_hessians_are_shared_among_the_widths_that_take_them_in_one_pass():
    changed = differing(keys(quant={"bits": 4}), keys(quant={"bits": 5}))
    assert changed == layer_jobs([0], LAYER_STAGES[1:]) | layer_jobs([1, 2, 3]) | FINISH


def test_an_override_reaches_the_later_layers_unless_it_keeps_them():
    source = random.Random(0)
    sections = {"hessian": {"sequences": 5}, "gptq": {"damping": 0.1}, "gumbel": {"batch": 7}}
    for _ in range(30):
        layer, stage = source.choice(ALL), source.choice(list(sections))
        keep, schedule = source.random() < 0.5, source.choice(["sequential", "parallel"])
        override = {layer: {stage: sections[stage], "keep_later": keep}}
        later = () if keep or schedule == "parallel" else ALL[layer + 1 :]
        expected = layer_jobs([layer], LAYER_STAGES[LAYER_STAGES.index(stage) :]) | layer_jobs(
            later
        )
        usual = {"schedule": schedule, "quant": {"bits": 4}}
        changed = differing(keys(**usual), keys(**usual, layers=override))
        assert changed == expected | FINISH


def test_excluding_what_is_never_quantized_changes_nothing():
    names = ["lm_head", "re:.*mlp.gate$", "mtp.layers.0", "model.vision_tower.*.layers.*.self_attn"]
    config = Config.model_validate({"model": "m", "exclude": names})
    assert [len(each.linears) for each in survey(config).plan.choices.values()] == 4 * [7]


def test_contents_count_and_names_do_not(folder):
    before = keys()
    (folder / "a.txt").rename("moved.txt")
    assert keys(data={"source": "moved.txt"}) == before
    assert differing(before, keys(data={"source": "b.txt"})) == set(before) - {"preflight"}
    (folder / "m" / "generation_config.json").write_text("{}")
    assert differing(before, keys(data={"source": "moved.txt"})) == FINISH
    (folder / "m" / "model.safetensors").write_text("other")
    assert differing(before, keys(data={"source": "moved.txt"})) == set(before)


def test_a_gguf_type_in_one_layer_or_in_an_untied_head_leaves_the_earlier_layers_alone():
    usual = keys(export="gguf")
    for typed in (
        {"layers": {2: {"quant": {"format": "q4_0"}}}},
        {"formats": {2: {"mlp.down_proj": "q4_0"}}},
    ):
        assert differing(usual, keys(**typed)) == layer_jobs([2, 3]) | FINISH
    head = {"preflight", "head"} | layer_jobs([3], LAYER_STAGES[2:])
    assert differing(usual, keys(head="q8_0")) == head | FINISH


def test_keep_later_spares_the_later_layers_of_an_allocation_in_gguf_types():
    formats = {layer: {"mlp.down_proj": "q4_0"} for layer in ALL}
    override = {1: {"gumbel": {"steps": 9}, "keep_later": True}}
    changed = differing(keys(formats=formats), keys(formats=formats, layers=override))
    assert changed == layer_jobs([1], LAYER_STAGES[2:]) | FINISH


@pytest.mark.parametrize(
    ("changes", "tables"),
    [
        ({}, {"embedding": "q4_0", "head": "q6_k"}),
        ({"max_layers": 1, "embedding": None}, {"embedding": "q4_0", "head": "q6_k"}),
        ({"head": "bf16"}, {"embedding": "q4_0", "head": "bf16"}),
        ({"exclude": "lm_head"}, {"embedding": "q4_0"}),
        ({"include": "mlp"}, {}),
        ({"export": ["hf", "gguf"]}, {}),
    ],
)
def test_a_single_gguf_type_quantizes_the_embedding_and_the_head_too(changes, tables):
    config = Config.model_validate({"model": "m", "quant": {"format": "q4_0"}} | changes)
    assert survey(config).plan.config.tables == tables


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant": {"group_size": 128}}, "Sizes that fit: 32, 64"),
        ({"layers": {4: {}}}, "layers are 0 to 3"),
        ({"start_layer": 4}, "layers are 0 to 3"),
        ({"eval": {"length": 513}}, "takes 512 tokens"),
        ({"data": {"source": "missing.txt"}}, "there is no file"),
        ({"data": {"source": "c5"}}, "is no file, folder or preset"),
        ({"data": {"source": "*.csv"}}, "no file matches"),
        ({"data": {"source": "m/model.safetensors"}}, "is none of .txt"),
        ({"data": {"source": "a.txt", "split": "test"}}, "are for data sets"),
        ({"eval": {"source": ["self_chat", "a.txt"]}}, "`self_chat` needs a chat template"),
        ({"exclude": "down_porj"}, "`down_porj` matches nothing .* mlp.down_proj"),
        ({"include": "layers.4"}, "`layers.4` matches nothing"),
        ({"include": "mlp", "exclude": "*_proj"}, "leave nothing to quantize"),
        (
            {"include": [{"pattern": "o_proj", "group_size": 128}]},
            "o_proj, 64. Sizes that fit: 32, 64",
        ),
        ({"gpus": 3}, "batch of 2 would leave some without a sequence"),
        ({"experts": {"shards": 2}}, "a layer has no experts"),
        ({"model": "./missing"}, "there is no folder"),
        ({"model": "no/such-model"}, "no/such-model is not a folder here, and offline mode is on"),
        ({"output": "a.txt"}, "is a file"),
        ({"output": "{x}"}, "braces"),
    ],
)
def test_a_config_that_cannot_work_is_refused_at_planning(changes, message):
    with pytest.raises(GsqflowError, match=message):
        survey(Config.model_validate({"model": "m"} | changes))


MIXTURE = {"model_type": "qwen3_moe", "num_experts": 10, "moe_intermediate_size": 96}


def test_a_group_size_must_divide_the_experts_too(folder):
    describe_model(folder, **MIXTURE)
    with pytest.raises(GsqflowError, match=r"experts' down_proj, 96\. Sizes that fit: 32\."):
        keys()
    assert keys(exclude="experts") and keys(include=["*", {"pattern": "experts", "group_size": 32}])


def test_shards_cover_the_experts_and_follow_the_rest_of_their_layer(folder):
    describe_model(folder, **MIXTURE | {"moe_intermediate_size": 64})
    for shards in range(1, 11):
        config = Config.model_validate({"model": "m", "experts": {"shards": shards}})
        parts = [
            range(*job.settings.experts) for job in survey(config).plan.all_at(2, "expert_gumbel")
        ]
        assert [expert for part in parts for expert in part] == list(range(10))
        assert len(parts) == shards and max(map(len, parts)) - min(map(len, parts)) <= 1
    before = keys(experts={"shards": 2})
    assert len(set(before.values())) == len(before)
    last = {name for name in before if name.startswith("layers/003")}
    changed = differing(before, keys(experts={"shards": 2}, layers={3: {"gumbel": {"steps": 9}}}))
    assert changed == last - layer_jobs([3], ["hessian", "gptq"]) | FINISH
    assert not differing(before, keys(experts={"shards": 5})) & layer_jobs([0], LAYER_STAGES[:3])


def test_the_bits_of_a_pattern_reach_the_keys(folder):
    def changed(**gumbel):
        return differing(
            keys(include={"*": 3, "mlp": 2}), keys(include={"*": 3, "mlp": 2}, gumbel=gumbel)
        )

    assert changed(logit_rate=7e-5)  # the default at 3 bits, but not at 2
    wider = differing(*(keys(include={"mlp": n}, quant={"bits": 4}) for n in (2, 4)))
    assert wider & layer_jobs([0]) == layer_jobs([0], LAYER_STAGES[1:])


def test_a_multimodal_config_may_leave_out_its_defaults(folder):
    text = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
    }
    (folder / "m/config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert survey(Config(model="m")).plan.spec.model.shape.linears(0)["self_attn.q_proj"] == (
        2048,
        2560,
    )


def test_a_folder_with_someone_elses_model_is_not_taken_over(folder):
    (folder / "model").mkdir()
    with pytest.raises(GsqflowError, match="didn't write"):
        survey(Config(model="m", output="."))
