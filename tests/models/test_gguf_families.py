"""Every family through llama.cpp's converter and our pipeline, and then in llama.cpp."""

import re
import shutil
from functools import partial

import pytest
import torch
import yaml
from gguf import GGUFReader, LlamaFileType
from support import converter
from support.direct import Direct
from support.families import FAMILIES, edit_config, make_family, stock_load
from support.llama_cpp import VOCABULARY, byte_level, call, log_chances
from support.project import NO_QUANT
from support.tiny import make_model, rewrite

import gsqflow
from gsqflow.gguf.assembly import GgufFile
from gsqflow.gguf.places import Places
from gsqflow.gguf.trimmed import filled
from gsqflow.models.block_model import BlockModel
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.checkpoint import CPU
from gsqflow.report.baseline import named_files

pytestmark = pytest.mark.long

QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "mtp_num_hidden_layers": 1,
    # A block of 32 has to fit each head that the converter moves.
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MAMBA = {"mamba_num_heads": 2, "mamba_head_dim": 64}
NEMOTRON = {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*"}
# llama.cpp takes these for granted, since the family's real models all have them.
CHANGES = {
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "position_embedding_type": "rope",
        "mamba_n_heads": 8,
    },
    "phi3": {"original_max_position_embeddings": 128},
    "qwen3": {"use_sliding_window": False, "sliding_window": None, "layer_types": None},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "gemma3": {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16},
    "gemma4": {"vocab_size_per_layer_input": VOCABULARY},
    "gpt_oss": {"swiglu_limit": 7.0},
    "llama4": {
        "num_hidden_layers": 4,
        "no_rope_layers": None,
        "attention_chunk_size": 8192,
        "num_experts_per_tok": 1,
    },
    **dict.fromkeys(("nemotron_h", "nemotron_h_latent"), MAMBA | NEMOTRON),
}


def with_multi_token_head(tensors):
    """As Qwen3.5 is published. transformers ignores it, and the converter insists on it."""
    prefix = "model.language_model.layers.3."
    for key in [key for key in tensors if key.startswith(prefix)]:
        tensors[f"mtp.layers.0.{key.removeprefix(prefix)}"] = tensors[key].clone()
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{name}.weight"] = torch.zeros(64, dtype=torch.bfloat16)
    tensors["mtp.fc.weight"] = torch.ones(64, 128, dtype=torch.bfloat16)


def through_converter(folder, family, **config):
    converter.require()
    make = make_family if family in FAMILIES else partial(make_model, layers=2)
    make(model := folder / "model", family, vocab_size=VOCABULARY, **CHANGES.get(family, {}))
    tokenizer = byte_level("gpt-2")
    if family.startswith("gemma"):  # or the converter would cut the embedding, but not the list
        tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), VOCABULARY)])
    tokenizer.save_pretrained(model)
    if family.startswith("qwen3_5"):
        rewrite(model, with_multi_token_head)
    own = {"gguf": {"converter": converter.__file__}, "export": ["gguf", "dense"]}
    return Direct.around(folder, **NO_QUANT | own | config)


def distances(project):
    """Return the KL of llama.cpp's logits from those of the dense export, and of the original."""
    windows, theirs = log_chances(project.output / "model.gguf", project.folder / "evaluation.txt")
    found = []
    for folder in (project.output / "model-dense", project.folder / "model"):
        if "kimi_k2" in read_model_config(folder).values():  # which transformers calls otherwise
            edit_config(folder, lambda values: values.update(model_type="deepseek_v3"))
        with torch.no_grad():
            ours = stock_load(folder)(input_ids=windows).logits[:, 32:-1].log_softmax(-1)
        found.append(float((ours.exp() * (ours - theirs)).sum(-1).median()))
    return found


def assert_that_trimming_loses_nothing(project):
    whole, short = (project.output / name for name in ("convert/base.gguf", "trim/trimmed.gguf"))
    places, model = Places.load(short.with_name("places.json")), project.folder / "model"
    restored = filled(GgufFile.open(short), places, BlockModel(model, CPU))
    assert short.stat().st_size < whole.stat().st_size
    assert b"".join(restored.data()) == whole.read_bytes()


@pytest.mark.parametrize("family", [*FAMILIES, "qwen2", "mistral"])
def test_llama_cpp_computes_what_was_trained(tmp_path, family):
    quant = NO_QUANT["quant"] | {"format": "q4_0"}
    project = through_converter(tmp_path, family, quant=quant, head="q5_0")
    metrics = project.finish().metrics
    from_ours, from_original = distances(project)
    assert from_ours < from_original / 10
    assert metrics["llama_cpp"]["problem"] is None
    # Only what the file holds in 16 bits differs, by that rounding.
    assert metrics["kl"] == pytest.approx(metrics["exports"]["dense"]["kl"], rel=0.1)

    base, ours = (GGUFReader(project.output / n) for n in ("convert/base.gguf", "model.gguf"))
    assert_that_trimming_loses_nothing(project)
    assert [each.name for each in ours.tensors] == [each.name for each in base.tensors]
    for theirs, own in zip(base.tensors, ours.tensors, strict=True):
        if own.tensor_type == theirs.tensor_type and "norm" not in own.name:
            assert own.data.tobytes() == theirs.data.tobytes()
        in_block = re.match(
            r"blk\.[01]\.(attn|ffn)_(q|qkv|output|up|down)(_exps)?\.weight", own.name
        )
        assert not in_block or own.tensor_type.name == "Q4_0"
    differing = {
        k for k, each in base.fields.items() if each.contents() != ours.fields[k].contents()
    }
    # The converter is told that the tokenizer splits as GPT-2's, which Qwen's classes overrule.
    assert differing <= {"general.file_type", "GGUF.kv_count", "tokenizer.ggml.pre"}
    assert ours.fields["general.file_type"].contents() == LlamaFileType.MOSTLY_Q4_0


def test_an_unquantized_file_is_made_where_planning_only_guesses_the_linears(tmp_path):
    quant = NO_QUANT["quant"] | {"format": "bf16"}
    project = through_converter(tmp_path, "granitemoehybrid", quant=quant, export="gguf")
    project.finish()
    tensors = GGUFReader(project.output / "model.gguf").tensors
    assert {each.tensor_type.name for each in tensors} == {"BF16", "F32"}


# What llama-quantize quantizes, and `match` has no place for.
UNSCORED = r"per_layer_token_embd|attn_[kv]_b|ffn_latent_"


@pytest.mark.parametrize("family", [*FAMILIES, "granitemoehybrid", "phi3"])
def test_a_file_loads_and_its_types_and_llama_quantizes_file_come_back_in(tmp_path, family):
    """Planning only guesses the linears of the last two families."""
    formats = {"ffn_down": "q5_0", r"blk\.1\.(attn|ffn)_(q|up|gate)": "q8_0"}
    config = {"quant": NO_QUANT["quant"] | {"format": "q4_0"}, "export": "gguf", "formats": formats}
    project = through_converter(tmp_path, family, init="rtn", gumbel={"steps": 0}, **config)
    run, path = project.finish(), project.output / "model.gguf"
    ours = {each.name: each.tensor_type.name for each in GGUFReader(path).tensors}
    for name, kind in ours.items():
        if re.fullmatch(r"blk\.[01]\.ffn_down(_shexp)?\.weight", name):
            assert kind == "Q5_0"
        elif re.fullmatch(r"blk\.[01]\.(attn_q(kv)?|ffn_up(_shexp)?)\.weight", name):
            assert kind == ("Q8_0" if name.startswith("blk.1") else "Q4_0")

    windows, model = run.tokens("evaluation").long(), gsqflow.load(project.output, "float32")
    with torch.no_grad():
        logits = model(input_ids=windows).logits[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    assert float(loss.exp()) == pytest.approx(run.metrics["perplexity"], rel=1e-4)
    assert model.generate(windows[:1, :4], min_new_tokens=3, max_new_tokens=3).shape == (1, 7)

    types = shutil.copy(project.output / "tensor-types.txt", tmp_path)
    base, stock = project.output / "convert/base.gguf", tmp_path / "stock.gguf"
    call("llama-quantize", "--tensor-type-file", types, base, stock, "Q8_0", 1)
    assert {each.name: each.tensor_type.name for each in GGUFReader(stock).tensors} == ours

    call("llama-quantize", base, stock, "Q6_K", 1)  # which rows of any width fall back from
    values = yaml.safe_load(project.config.read_text())
    values |= {"formats": {}, "allocation": types, "baseline": str(stock)}
    project.config.write_text(yaml.safe_dump(values))
    project.finish()
    assert {each.name: each.tensor_type.name for each in GGUFReader(path).tensors} == ours
    (scores,) = named_files(project.survey())
    assert 0 < scores["kl"] < run.metrics["kl"] / 5
    assert all(re.search(UNSCORED, name) for name in scores["unscored"])


def planned_bytes(project):
    work = project.survey()
    return work.finished[work.plan.jobs["allocate"]].metrics["model_bytes"]


@pytest.mark.parametrize("family", ["granitemoe", "gpt_neox", "qwen3_5_moe", "deepseek_v3"])
def test_a_target_size_is_met_with_the_bytes_that_were_planned(tmp_path, family):
    project = through_converter(tmp_path, family, target_size="10MB")
    project.finish(until="allocate")
    target = int(0.8 * planned_bytes(project))
    project.config.write_text(project.config.read_text().replace("10MB", str(target)))
    project.finish()
    planned = planned_bytes(project)
    assert 0.97 * target < (project.output / "model.gguf").stat().st_size == planned <= target
    assert not {"convert", "match", "measure"} & project.computed
    from_ours, from_original = distances(project)
    assert from_ours < from_original / 4


def test_the_converters_whole_file_goes_early_and_no_later_export_needs_it(tmp_path):
    changes = {"quant": NO_QUANT["quant"] | {"format": "q4_0"}, "keep_intermediates": False}
    project = through_converter(tmp_path, "qwen3_moe", **changes, max_layers=1)
    project.finish("preflight")
    assert not (project.output / "convert/base.gguf").exists()
    assert project.finish().metrics["llama_cpp"]["problem"] is None
    values = yaml.safe_load(project.config.read_text()) | {"max_layers": 2}
    project.config.write_text(yaml.safe_dump(values))
    project.finish()
    assert "export" in project.computed and not {"convert", "trim"} & project.computed
