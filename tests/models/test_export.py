"""What an export holds, and how it loads."""

import json

import pytest
import torch
from compressed_tensors.utils import is_match
from safetensors.torch import load_file, save_file
from support.direct import Direct
from support.families import edit_config, make_family, stock_load
from support.oracles import stock_scores, with_packed_layers
from support.tiny import VOCABULARY, make_model, read_weights, rewrite
from transformers import AutoConfig

import gsqflow
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.evaluation import scoring
from gsqflow.export import folder as export_folder
from gsqflow.export import stock, writer
from gsqflow.export.declarations import EXPORTS
from gsqflow.export.exporters import exporter_of
from gsqflow.export.gguf_file import GgufOptions
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU, Checkpoint
from gsqflow.planning.notices import stock_loader_problem

UNTRAINED = {"gumbel": {"steps": 0}}
TOKENS = torch.randint(VOCABULARY, (2, 20), generator=torch.Generator().manual_seed(0))


def widths(by_layer):
    return {"layers": {layer: {"quant": {"bits": bits}} for layer, bits in by_layer.items()}}


@torch.no_grad()
def assert_same_logits(model, expected, **tolerance):
    torch.testing.assert_close(
        model(input_ids=TOKENS).logits, expected(input_ids=TOKENS).logits, **tolerance
    )


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"tie_word_embeddings": True}, widths({0: 3, 1: 3, 2: 3})),
        ({"attention_bias": True, "dtype": torch.float16}, widths({0: 2, 1: 4, 2: 3})),
        (
            {"family": "qwen3", "layers": 12, "dtype": torch.float32},
            {"start_layer": 1, "max_layers": 1},
        ),
        ({"family": "gemma3_text"}, {}),
        (
            {},
            {
                "include": ["*", {"q_proj": 4}, {"layers.1.mlp": 3}],
                "exclude": "layers.0.mlp.up_proj",
            },
        ),
    ],
)
def test_stock_transformers_loads_exactly_our_weights(options, changes, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 40_000)
    source = make_model(tmp_path / "model", **options)
    project = Direct.around(tmp_path, **changes)
    run, target = project.finish(), project.output / "model"
    assert_same_logits(stock_load(target), with_packed_layers(stock_load(source), run))
    assert run.metrics["stock_loader"]["model"]["refusal"] is None
    assert len(list(target.glob("*.safetensors"))) > 1


@pytest.mark.parametrize(
    ("family", "changes", "misread"),
    [
        ("qwen3_moe", {"include": "experts"}, False),
        ("deepseek_v3", {"include": {"*": 4, "experts": 2}}, False),
        ("qwen3_moe", widths({1: 4}), True),
        ("mixtral", {"max_layers": 1}, True),
        ("qwen3_moe", {"exclude": "experts"}, True),
        ("granitemoe", {"exclude": "experts"}, False),
    ],
)
def test_planning_foresees_what_the_stock_loader_misreads(family, changes, misread, tmp_path):
    original = make_family(tmp_path / "model", family, torch.float32)
    project = Direct.around(tmp_path, **UNTRAINED, **changes)
    assert bool(stock_loader_problem(project.survey().plan)) == misread
    run = project.finish()
    expected, close = with_packed_layers(original, run), {"atol": 1e-4, "rtol": 1e-4}
    assert_same_logits(gsqflow.load(project.output / "model"), expected, **close)
    verdict = run.metrics["stock_loader"]["model"]
    assert verdict["problem"] is None
    # What would be misread depends on the version, so the verdict is held against the loader.
    if verdict["refusal"]:
        assert misread
        with pytest.raises(ValueError, match=r"can't run this model: .* Use gsqflow\.load"):
            stock_load(project.output / "model")
    else:
        assert_same_logits(stock_load(project.output / "model"), expected, **close)


def test_a_misreading_that_cannot_be_barred_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(stock, "NAMED_WEIGHTS", "a_key_that_transformers_has_dropped")
    make_family(tmp_path / "model", "granitemoe")
    (project := Direct.around(tmp_path, **UNTRAINED, init="rtn")).finish(until="export")
    verdict = project.read("export/result.json")["figures"]["stock_loader"]["model"]
    assert "other values" in verdict["problem"]


def test_a_large_model_is_verified_on_a_slice_with_every_kind_of_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(stock, "STOCK_WEIGHTS", 1)
    monkeypatch.setattr("gsqflow.models.experts.routed.SLICE_WEIGHTS", 3 * 3 * 64 * 32)
    make_family(tmp_path / "model", "deepseek_v3", num_hidden_layers=7)
    changes = {"include": ["*", {"layers.3.self_attn": 4}], "export": ["hf", "dense"]}
    verdicts = Direct.around(tmp_path, **UNTRAINED, **changes).finish().metrics["stock_loader"]
    assert list(verdicts.values()) == 2 * [
        {"problem": None, "refusal": None, "layers": [0, 1, 3, 6]}
    ]


def test_an_export_that_differs_from_the_packed_layers_is_not_published(tmp_path, monkeypatch):
    scales = "model.layers.1.mlp.up_proj.weight_scale"

    def faulty(entries, target):
        writer.write_weights(entries, target)
        if scales in read_weights(target):  # preflight's trial export has no such layer
            rewrite(target, lambda tensors: tensors[scales].neg_())

    monkeypatch.setattr(export_folder, "write_weights", faulty)
    make_model(tmp_path / "model")
    project = Direct.around(tmp_path, **UNTRAINED)
    with pytest.raises(GsqflowError, match=r"Layer 1's mlp\.up_proj\.weight .* differs"):
        project.finish()
    assert not (project.output / "model").exists()
    assert [job.name for job in project.survey().pending] == ["export", "evaluate"]


def test_a_dense_export_alone_is_scored_and_is_within_rounding(tmp_path):
    original = make_family(tmp_path / "model", "granitemoe")
    project = Direct.around(tmp_path, export="dense")
    assert stock_loader_problem(project.survey().plan) is None
    run = project.finish()
    assert not (project.output / "model").exists() and run.metrics["kl"] > 0
    expected = with_packed_layers(original, run).bfloat16().state_dict()
    for model in (stock_load(project.output / "model-dense", "auto"), gsqflow.load(project.output)):
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_all_that_is_not_quantized_is_carried_over(family, tmp_path):
    source = tmp_path / "model"
    make_family(source, family, tie_word_embeddings=True)
    head = {
        "mtp.layers.0.self_attn.q_proj.weight": torch.randn(64, 64),
        "mtp.steps": torch.tensor(3),
    }
    rewrite(source, lambda tensors: tensors.update(head))
    for name in ("chat_template.jinja", "preprocessor_config.json", "processor_config.json"):
        (source / name).write_bytes(
            b"\xef\xbb\xbf{ }\r\n" if name.endswith("jinja") else b"{ }\r\n"
        )
    (source / "pytorch_model.bin").write_bytes(b"never opened")
    project = Direct.around(tmp_path, **UNTRAINED, export=["hf", "dense"], start_layer=1)
    project.finish()

    before = read_weights(source)
    copied = {path.name for path in source.iterdir()} - {
        "config.json",
        "model.safetensors",
        "pytorch_model.bin",
    }
    for target in (project.output / "model", project.output / "model-dense"):
        after = read_weights(target)
        changed = {k for k in before if k not in after or not torch.equal(before[k], after[k])}
        assert changed and all(".layers.1." in key and "vis" not in key for key in changed)
        assert all(".layers.1." in key for key in after.keys() - before.keys())
        assert {path.name for path in target.iterdir()} == copied | {
            "config.json",
            "model.safetensors",
        }
        for name in copied:
            assert (target / name).read_bytes() == (source / name).read_bytes()
        if family != "qwen3_5":
            for model in (stock_load(target), gsqflow.load(target)):
                assert model.lm_head.weight is model.get_input_embeddings().weight
            assert not any("lm_head" in key for key in after)


def test_a_head_that_a_target_would_match_is_listed_as_dense(tmp_path):
    name = "mtp.layers.0.self_attn.q_proj"
    rewrite(
        make_model(tmp_path / "model"),
        lambda each: each.update({f"{name}.weight": torch.ones(2, 2)}),
    )
    project = Direct.around(tmp_path, **UNTRAINED)
    project.finish()
    config = json.loads((project.output / "model/config.json").read_text())
    ignore, linear = config["quantization_config"]["ignore"], torch.nn.Linear(1, 1)
    assert name in ignore and is_match("lm_head", linear, ignore)
    assert not is_match(name.replace("mtp", "model"), linear, ignore)


def packing_of(module, export):
    """Return the bits that compressed-tensors finds for a module, or None if it is ignored."""
    config = json.loads((export / "config.json").read_text())["quantization_config"]
    linear = torch.nn.Linear(1, 1)
    if is_match(module, linear, config["ignore"]):
        return None
    groups = config["config_groups"].values()
    (group,) = (each for each in groups if is_match(module, linear, each["targets"]))
    return group["weights"]["num_bits"]


# Modules as vLLM and SGLang name them. SGLang refuses one that is neither targeted nor ignored.
@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        (
            "gemma4_moe",
            {"include": {"self_attn": 4, "layers.1.experts": 3}},
            {
                "model.layers.1.self_attn.qkv_proj": 4,
                "model.layers.1.self_attn.v_proj": 4,  # which this layer lacks
                "model.layers.1.mlp.gate_up_proj": None,
                "model.layers.1.router.proj": None,
                "model.layers.1.moe.experts.0.gate_proj": 3,
                "model.layers.0.moe.experts.0.gate_proj": None,
            },
        ),
        (
            "gemma3",
            {"max_layers": 1},
            {
                "language_model.model.layers.0.mlp.gate_up_proj": 2,
                "language_model.model.layers.1.mlp.gate_up_proj": None,
                "language_model.lm_head": None,
                "vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj": None,
                "vision_tower.vision_model.encoder.layers.0.self_attn.proj": None,
            },
        ),
    ],
)
def test_the_config_names_the_modules_that_engines_build(family, changes, expected, tmp_path):
    make_family(tmp_path / "model", family)
    project = Direct.around(tmp_path, **UNTRAINED, **changes, init="rtn")
    project.finish(until="export")
    assert {name: packing_of(name, project.output / "model") for name in expected} == expected


def test_our_writer_agrees_with_the_safetensors_library(tmp_path):
    types = [
        torch.bfloat16,
        torch.int64,
        torch.bool,
        torch.float8_e4m3fn,
        torch.float32,
        torch.uint8,
    ]
    shapes = [(), (3,), (0, 2), (5, 7)]
    tensors = {
        f"é{n}.{len(shape)}{shape[:1]}": (5 * torch.rand(shape)).to(dtype)
        for n, dtype in enumerate(types)
        for shape in shapes
    }
    save_file(tensors, tmp_path / "theirs")
    source = Checkpoint([tmp_path / "theirs"])
    writer.write_weights((writer.stored_entry(key, source, key) for key in tensors), tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, rtol=0, atol=0)


def test_a_weight_that_overflows_its_type_is_named(tmp_path):
    entry = writer.dense_entry("a.weight", torch.float16, [1], lambda: [torch.tensor([7e4])])
    with pytest.raises(GsqflowError, match=r"a\.weight overflows torch\.float16"):
        writer.write_weights([entry], tmp_path)


def test_scores_match_stock_transformers_however_the_work_is_split(tmp_path, monkeypatch):
    source = make_model(tmp_path / "model")
    project = Direct.around(tmp_path, **UNTRAINED, **widths({2: 3}), exclude="layers.1")
    project.finish()
    monkeypatch.setattr(scoring, "windows_per_round", lambda *_: 2)
    monkeypatch.setattr(scoring, "POSITIONS_PER_SLICE", 8)
    target, windows = project.output / "model", torch.randint(VOCABULARY, (5, 25))
    scores = scoring.score(
        BlockModel(target, CPU), BlockModel(source, CPU), windows, lambda *_: None
    )
    assert scores == pytest.approx(
        stock_scores(target, source, windows, with_spread=True), rel=1e-4
    )


def test_code_that_is_not_copied_is_not_named(tmp_path):
    classes = {"auto_map": {"AutoConfig": "own.Config"}}
    edit_config(make_model(tmp_path / "model", layers=1), lambda values: values.update(classes))
    project = Direct.around(tmp_path, **UNTRAINED)
    project.finish()
    assert AutoConfig.from_pretrained(project.output / "model", trust_remote_code=True).vocab_size
    assert gsqflow.load(project.output, torch_dtype=torch.float32).dtype == torch.float32
    with pytest.raises(GsqflowError, match="dtype must be"):
        gsqflow.load(project.output, dtype="bf16")


def test_the_config_names_every_export_and_each_has_an_exporter():
    names = Config.model_json_schema()["properties"]["export"]["items"]["enum"]
    assert sorted(names) == sorted(EXPORTS)
    assert len({type(exporter_of(export, GgufOptions())) for export in EXPORTS.values()}) == len(
        names
    )
