"""Each export is what transformers makes of the model's folder, or is refused before any layer."""

import json
import pickle

import gguf
import pytest
import torch
from support import llama_cpp
from support.direct import Direct
from support.families import edit_config, make_family, stock_load
from support.gguf_files import MOST_KL, around, divergence, file_kl
from support.llama_cpp import make_wide_model
from support.oracles import stock_scores, with_packed_layers
from support.tiny import make_model, make_tokenizer, read_weights, rewrite
from tokenizers import normalizers, processors
from torch.overrides import TorchFunctionMode

from gsqflow.errors import GsqflowError
from gsqflow.gguf import writer
from gsqflow.gguf.chat import STOP_NAMES
from gsqflow.gguf.names import row_order
from gsqflow.models.building import build_empty
from gsqflow.report.card import card_of

QUICK = {"init": "rtn", "gumbel": {"steps": 0}, "quant": {"bits": 4}, "include": "k_proj"}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
}


def state(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


@torch.no_grad()
def kl_in_llama_cpp(project):
    windows, actual = llama_cpp.log_chances(
        project.output / "model.gguf", project.folder / "scored.txt"
    )
    expected = stock_load(project.output / "model")(windows).logits.log_softmax(-1)
    return abs(divergence(expected[:, 32:-1], actual))


@pytest.mark.parametrize("stored", ["two that differ", "two alike", "only the head"])
def test_a_tied_config_goes_by_the_matrices_that_are_stored(stored, tmp_path):
    source = tmp_path / "model"
    make_wide_model(source, layers=1)
    state(source / "config.json", tie_word_embeddings=True)
    if stored == "two alike":
        rewrite(source, lambda t: t["lm_head.weight"].copy_(t["model.embed_tokens.weight"]))
    elif stored == "only the head":
        rewrite(source, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    project, differ = around(tmp_path, export=["hf", "gguf"], **QUICK), stored == "two that differ"
    project.finish("export")
    assert kl_in_llama_cpp(project) < MOST_KL
    names = {each.name for each in gguf.GGUFReader(project.output / "model.gguf").tensors}
    assert (
        ("output.weight" in names)
        == differ
        != project.read("model/config.json")["tie_word_embeddings"]
    )
    if differ:
        project.configure(export="gguf", head="q8_0", quant={"bits": 4})
        with pytest.raises(GsqflowError, match='State "tie_word_embeddings": false'):
            project.finish("preflight")


def test_each_format_is_scored_from_its_own_file(tmp_path, monkeypatch):
    make_wide_model(tmp_path / "model", layers=1)
    project = around(tmp_path, export=["hf", "gguf", "dense"], **QUICK)
    project.finish("preflight")
    # A fault that only the GGUF file has: its rows are in the wrong order.
    monkeypatch.setattr(
        writer,
        "row_order",
        lambda family, name, rows, width: (
            [*reversed(range(rows))] if "ffn_up" in name else row_order(family, name, rows, width)
        ),
    )
    run = project.finish()
    windows, scores = run.tokens("evaluation").long(), run.metrics["exports"]
    for name, folder in (("hf", "model"), ("dense", "model-dense")):
        expected = stock_scores(project.output / folder, tmp_path / "model", windows)
        assert {key: scores[name][key] for key in expected} == pytest.approx(expected, rel=1e-2)
    in_file = file_kl(project.output / "model.gguf", tmp_path / "model", windows)
    assert scores["gguf"]["kl"] == pytest.approx(in_file, rel=1e-3)
    assert in_file > 10 * run.metrics["kl"] == 10 * scores["hf"]["kl"]
    assert f"{in_file:.3f}"[:-1] in card_of(project.survey(), "gguf")

    project.configure(export="gguf", output="other", **QUICK)
    with pytest.raises(GsqflowError, match="a trial export of its first layer is at a KL"):
        project.finish("preflight")


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_llama_cpp_stops_and_samples_as_transformers_does(file, tmp_path):
    source = tmp_path / "model"
    tokenizer = make_wide_model(source, layers=1)
    tokenizer.add_tokens([*STOP_NAMES, "<a>", "<b>", "<c>"], special_tokens=True)
    tokenizer.save_pretrained(source)
    (source / "generation_config.json").unlink()
    ends = tokenizer.convert_tokens_to_ids(["<a>", tokenizer.eos_token, *STOP_NAMES, "<b>", "<c>"])
    state(source / file, eos_token_id=ends[:-1], do_sample=True, temperature=0.5, top_k=7)
    project = around(tmp_path, export="gguf", **QUICK)
    project.finish("export")
    path = project.output / "model.gguf"
    assert llama_cpp.tokenize(path, "<a>") == ends[:1] and llama_cpp.stop_tokens(path) == set(
        ends[:-1]
    )
    fields = gguf.GGUFReader(path).fields
    assert [fields[f"general.sampling.{name}"].contents() for name in ("temp", "top_k")] == [0.5, 7]

    state(source / file, eos_token_id=ends)
    project.configure(export="gguf", output="other", **QUICK)
    with pytest.raises(GsqflowError, match="can name only three such tokens"):
        project.finish("preflight")


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("config", {"rope_parameters": YARN | {"truncate": False}}, "with truncate"),
        ("config", {"rope_parameters": YARN | {"beta_slow": 4.0}}, "with beta_slow"),
        (
            "config",
            {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
            "with mscale",
        ),
        ("config", {"rope_scaling": YARN | {"attention_factor": 1.5}}, "with attention_factor"),
        ("config", {"is_causal": False}, "causal attention"),
        ("config", {"configuration_files": ["config.5.0.json"]}, "choose among"),
        ("generation_config", {"suppress_tokens": [3]}, "generates with suppress_tokens"),
        (
            "tokenizer_config",
            {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
            "trust_remote_code: true",
        ),
    ],
)
def test_what_an_export_would_drop_is_refused_before_any_layer(file, values, message, tmp_path):
    make_wide_model(tmp_path / "model", "qwen3", layers=1)
    state(tmp_path / f"model/{file}.json", **values)
    with pytest.raises(GsqflowError, match=message):
        around(tmp_path, export="gguf", **QUICK).finish("preflight")


def test_yarn_options_at_their_usual_values_are_no_obstacle(tmp_path):
    usual = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
    make_wide_model(tmp_path / "model", "qwen3", layers=1)
    state(tmp_path / "model/config.json", rope_scaling=YARN | usual)
    project = around(tmp_path, export=["hf", "gguf"], **QUICK)
    project.finish("export")
    assert kl_in_llama_cpp(project) < MOST_KL


@pytest.mark.parametrize(
    ("part", "step", "message"),
    [
        ("normalizer", normalizers.Sequence([normalizers.Lowercase()]), "Lowercase normalizer"),
        (
            "post_processor",
            processors.TemplateProcessing("! $A", None, [("!", 1)]),
            "adds more than",
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_apply_otherwise_is_refused(part, step, message, tmp_path):
    tokenizer = make_wide_model(tmp_path / "model", layers=1)
    setattr(tokenizer.backend_tokenizer, part, step)
    tokenizer.chat_template = None  # with one, only chat prompts count
    (tmp_path / "model/chat_template.jinja").unlink()
    tokenizer.save_pretrained(tmp_path / "model")
    with pytest.raises(GsqflowError, match=message):
        around(tmp_path, export="gguf", **QUICK).finish("preflight")


@pytest.mark.parametrize("infinity", [{"__float__": "Infinity"}, float("inf")])
def test_infinity_in_a_config_is_read_and_passed_on(infinity, tmp_path):
    mamba = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
    mamba |= {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
    }
    source = make_model(tmp_path / "model", "granitemoehybrid", 2, torch.float32, **mamba)
    state(source / "config.json", time_step_limit=[0.0, infinity])
    project = Direct.around(tmp_path, init="rtn", gumbel={"steps": 0})
    run = project.finish()
    assert project.read("model/config.json")["time_step_limit"] == [0, infinity]
    tokens = run.tokens("evaluation").long()
    expected = with_packed_layers(stock_load(source), run)(tokens).logits
    torch.testing.assert_close(
        stock_load(project.output / "model")(tokens).logits, expected, atol=1e-4, rtol=1e-4
    )


def test_a_token_without_a_row_is_refused_wherever_it_would_be_met(tmp_path):
    make_model(tmp_path / "model", layers=1)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(tmp_path / "model")
    project = Direct.around(tmp_path)
    (tmp_path / "a.txt").write_text("a <pad> in every few words " * 200)
    (tmp_path / "a.csv").write_text("question,answer\nWhat is <pad>?,a")
    for changes in (
        {"eval": {"source": "a.txt"}},
        {"data": {"source": "a.txt"}},
        {"distill": {"steps": 1, "data": {"source": "a.txt"}}},
        {"eval": {"answers": "a.csv"}},
    ):
        project.configure(**changes)
        with pytest.raises(GsqflowError, match=r"a\.(txt|csv) holds <pad>, which is token 257"):
            project.finish("capture")
    project.configure(eval={"samples": True, "prompts": "<pad>"}, **QUICK)
    project.finish()
    assert "embedding lacks" in project.read("evaluate/samples.json")["left_out"]


def move_shard(source, name, index="model.safetensors.index.json"):
    keys = dict.fromkeys(read_weights(source), name)
    (source / name).parent.mkdir(exist_ok=True)
    (source / "model.safetensors").rename(source / name)
    (source / index).write_text(json.dumps({"metadata": {}, "weight_map": keys}))


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "own.safetensors.index.json"])
def test_a_shard_in_a_subfolder_is_hashed(index, tmp_path):
    source = make_model(tmp_path / "model", layers=1)
    move_shard(source, "parts/a.safetensors", index)
    state(source / "config.json", **{"transformers_weights": index} if "own" in index else {})
    project = Direct.around(tmp_path, **QUICK)
    project.finish()
    stock_load(project.output / "model")
    assert not project.survey().pending
    other = make_model(tmp_path / "other", layers=1, initializer_range=0.2)
    (other / "model.safetensors").replace(source / "parts/a.safetensors")
    assert not project.survey().finished


@pytest.mark.parametrize("how", ["../outside.safetensors", "absolute", "link"])
def test_a_shard_outside_the_folder_is_refused(how, tmp_path):
    source, outside = make_model(tmp_path / "model", layers=1), tmp_path / "outside.safetensors"
    if how == "link":
        (source / "model.safetensors").symlink_to((source / "model.safetensors").rename(outside))
    else:
        move_shard(source, str(outside) if how == "absolute" else how)
    with pytest.raises(GsqflowError, match="outside the model's folder"):
        Direct.around(tmp_path).finish("preflight")


def test_pickles_and_what_links_lead_to_stay_out_of_the_export(tmp_path):
    source, secret = make_model(tmp_path / "model", layers=1), tmp_path / "secret"
    secret.write_text("private")
    (source / "LICENSE").symlink_to(secret)
    (source / "NOTICE").write_text("kept")
    (source / "tokenizer.pkl").write_bytes(pickle.dumps({}, 0))
    (source / "vocab.dat").write_bytes(pickle.dumps({}))
    torch.save({}, source / "head.model")
    project = Direct.around(tmp_path, **QUICK)
    project.finish("export")
    left_out = {path.name for path in source.iterdir()} - project.export().keys()
    assert left_out == {"LICENSE", "tokenizer.pkl", "vocab.dat", "head.model"}
    assert all(name in str(project.read("preflight/result.json")["warnings"]) for name in left_out)
    (source / "chat_template.jinja").symlink_to(secret)
    with pytest.raises(GsqflowError, match=r"chat_template\.jinja is a link to"):
        project.finish("export")


def test_a_folder_of_links_into_one_other_is_a_model_like_any(tmp_path):
    (tmp_path / "model").mkdir()
    for path in make_model(tmp_path / "real", layers=1).iterdir():
        (tmp_path / "model" / path.name).symlink_to(path)
    project = Direct.around(tmp_path, **QUICK)
    project.finish("export")
    assert project.export().keys() == {path.name for path in (tmp_path / "real").iterdir()}


def test_an_empty_model_allocates_none_of_its_large_tensors(tmp_path):
    make_family(tmp_path, "kimi_k2")
    edit_config(
        tmp_path,
        lambda c: c.update(n_routed_experts=384, hidden_size=7168, moe_intermediate_size=2048),
    )
    sizes = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                sizes.append(result.nbytes)
            return result

    with Watch():
        model = build_empty(tmp_path, False, False)
    assert model.model.layers[1].mlp.experts.gate_up_proj.nbytes > 45e9 and max(sizes) < 1e8
    assert not any(buffer.is_meta for buffer in model.buffers())


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (
            "gemma3",
            [
                "language_model.model.layers.0.mlp.up_proj",
                "vision_tower.vision_model.embeddings.patch_embedding",
            ],
        ),
        ("kimi_k2", ["model.layers.1.self_attn.q_a_proj", "model.layers.1.mlp.experts.0.up_proj"]),
        (
            "kimi_k25",
            [
                "language_model.model.layers.1.mlp.experts.0.up_proj",
                "mm_projector.pre_norm",
                "vision_tower.patch_embed.proj",
            ],
        ),
    ],
)
def test_the_tiny_models_have_keys_of_the_published_ones(family, keys, tmp_path):
    make_family(tmp_path, family)
    assert {f"{key}.weight" for key in keys} <= read_weights(tmp_path).keys()
