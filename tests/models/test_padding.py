"""When a size pads widths, and a run on the rewritten model against the user's own."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from support import converter, llama_cpp
from support.families import stock_load, to_mxfp4
from support.gguf_files import MOST_KL, around, divergence, tensors_of
from support.odd_models import make_odd_model
from support.project import NO_QUANT
from support.sizes import UNTRAINED, assert_the_range_is_true, exported_bytes, resize
from support.tiny import rewrite
from test_every_byte import GPT_OSS_20B, planned
from transformers import AutoTokenizer

import gsqflow
from gsqflow.commands import plan as plan_command
from gsqflow.errors import GsqflowError
from gsqflow.gguf import pinned_converter
from gsqflow.jobs import conversion
from gsqflow.models.rewrite import proof
from gsqflow.report import baseline
from gsqflow.report.card import card_of

SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True}
SMOLLM2_135M = SMOLLM2 | {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
SMOLLM2_360M = SMOLLM2 | {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
}
# Seven heads don't divide 256, as fifteen don't divide 1,024.
ODD = {"hidden_size": 224, "num_attention_heads": 7, "num_key_value_heads": 1}
BELOW_REACH, NEAR_THE_LEAST = "3.6bpw", "4.4bpw"  # of the model as it is


def padded(plan):
    return sorted(plan.spec.rewriting.widths) if plan.spec.rewriting else []


@pytest.mark.parametrize(
    ("model", "config", "widths"),
    [
        (SMOLLM2_135M, {"target_size": "80MB"}, []),
        (SMOLLM2_135M, {"target_size": "60MB"}, ["hidden"]),
        (SMOLLM2_360M, {"target_size": "169MB"}, ["hidden"]),
        (SMOLLM2_360M, {"target_size": "185MB"}, ["hidden"]),  # which it could reach as it is
        (SMOLLM2_360M, {"target_size": "250MB"}, []),
        (SMOLLM2_360M, {"fit": {"memory": "330MB", "context": 1024}}, ["hidden"]),
        (SMOLLM2_360M, {"target_size": "185MB", "rewrite": False}, []),
        (SMOLLM2_360M, {"target_size": "200MB", "export": "hf"}, []),
        (SMOLLM2_360M, {"quant": {"format": "iq2_s"}}, []),
        (SMOLLM2_360M, {"quant": {"format": "iq2_s"}, "rewrite": "hidden"}, ["hidden"]),
        (GPT_OSS_20B, {"target_size": "12.1GB"}, []),
        (GPT_OSS_20B, {"target_size": "8GB"}, ["experts", "hidden"]),
    ],
)
def test_widths_are_padded_only_where_a_size_gains(tmp_path, model, config, widths):
    assert padded(planned(tmp_path, model, **config)) == widths


def test_a_family_that_cannot_be_proved_goes_without(tmp_path):
    family = SMOLLM2_135M | {"model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"]}
    with pytest.raises(GsqflowError, match=r"the export takes at least [67]\d"):
        planned(tmp_path, family, target_size="60MB")
    with pytest.raises(GsqflowError, match="can't prove a rewrite of olmo2 models"):
        planned(tmp_path, family, target_size="60MB", rewrite=["hidden"])


def test_the_least_size_is_that_with_padding_unless_that_is_ruled_out(tmp_path):
    sizes = planned(tmp_path, SMOLLM2_360M, target_size="250MB").spec.size_range
    assert sizes.least_bytes < 95e6 and sizes.weights == pytest.approx(362e6, rel=0.01)
    assert padded(planned(tmp_path, SMOLLM2_360M, target_size=sizes.least_bytes)) == ["hidden"]
    with pytest.raises(GsqflowError, match="by padding the hidden width from 960 to 1,024"):
        planned(tmp_path, SMOLLM2_360M, target_size=sizes.least_bytes - 1)
    with pytest.raises(GsqflowError, match=r"at least 1[78]\d MB"):
        planned(tmp_path, SMOLLM2_360M, target_size="169MB", rewrite=False)
    with pytest.raises(GsqflowError, match=r"`mlp` can't be padded.* only hidden can"):
        planned(tmp_path, SMOLLM2_360M, target_size="169MB", rewrite="mlp")


@pytest.fixture
def project(tmp_path):
    llama_cpp.make_wide_model(tmp_path / "model", layers=1, tie_word_embeddings=True, **ODD)
    return around(tmp_path, **NO_QUANT | UNTRAINED, target_size=BELOW_REACH)


@torch.no_grad()
def assert_the_scores_are_against_the_users_model(project, run, source="model"):
    original, ours = stock_load(project.folder / source), gsqflow.load(project.output, "float32")
    windows = run.tokens("evaluation").long()
    kl = divergence(*(model(windows).logits.log_softmax(-1) for model in (original, ours)))
    assert run.metrics["kl"] == pytest.approx(kl, rel=1e-3)
    perplexity = float(original(windows, labels=windows).loss.exp())
    assert run.metrics["base_perplexity"] == pytest.approx(perplexity, rel=1e-5)

    path = project.output / "model.gguf"
    windows, actual = llama_cpp.log_chances(path, project.folder / "evaluation.txt")
    assert abs(divergence(ours(windows).logits.log_softmax(-1)[:, 32:-1], actual)) < MOST_KL


def test_a_padded_file_runs_in_llama_cpp_and_speaks_of_the_users_model(project):
    assert "hidden width from 224 to 256" in plan_command.gather(project.survey())["notice"]
    run, path = project.finish(), project.output / "model.gguf"
    source = project.folder / "model"
    weights = stock_load(source).num_parameters()
    assert path.stat().st_size <= 3.6 * weights / 8
    assert tensors_of(path)["blk.0.attn_q.weight"].shape[0] == 256
    assert_the_scores_are_against_the_users_model(project, run)
    assert run.metrics["base_model_bytes"] == (source / "model.safetensors").stat().st_size
    stored = sum(tensor.n_bytes for tensor in tensors_of(path).values() if len(tensor.shape) > 1)
    assert run.metrics["bits_per_weight"] == pytest.approx(8 * stored / weights, rel=0.01)
    card = card_of(project.survey(), "gguf")
    assert "pads the hidden width from 224 to 256" in card and "rewrite: [hidden]" in card

    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    resize(project, target_size=BELOW_REACH, baseline=str(shutil.copy(path, project.folder)))
    project.finish()
    assert not {"rewrite/weights", "measure"} & project.computed
    assert b"{{ messages[0].content }}" in path.read_bytes()
    (again,) = baseline.named_files(project.survey())
    assert again["kl"] == pytest.approx(run.metrics["kl"], rel=1e-4)

    resize(project, init={"gguf": "model.gguf"})
    with pytest.raises(GsqflowError, match="of a rewritten model"):
        project.survey()


def test_a_llama_that_becomes_a_mistral_splits_text_as_before(project):
    """As in SmolLM2, the stated class leaves out what tokenizer.json does with digits."""
    source = project.folder / "model"
    llama_cpp.byte_level("smollm").save_pretrained(source)
    settings = json.loads((path := source / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "GPT2Tokenizer"}))
    project.finish("rewrite/result")
    folders = source, project.output / "rewrite/result/model"
    original, rewritten = (AutoTokenizer.from_pretrained(folder) for folder in folders)
    assert original.tokenize("in 2024  12") == rewritten.tokenize("in 2024  12")


def test_without_a_proof_the_model_is_quantized_as_it_is_if_the_size_allows(project, monkeypatch):
    monkeypatch.setattr(proof, "_kl", lambda *_: math.inf)
    with pytest.raises(GsqflowError, match=r"needs padded widths.* Set `rewrite: false`"):
        project.finish()
    assert not (project.output / "measure").exists()
    resize(project, target_size=NEAR_THE_LEAST)
    assert padded(project.survey().plan) == ["hidden"]
    assert_the_scores_are_against_the_users_model(project, project.finish())
    assert tensors_of(project.output / "model.gguf")["blk.0.attn_q.weight"].shape[0] == 224
    assert "pads" not in card_of(project.survey(), "gguf")


def test_an_earlier_releases_output_stays_as_it_is(project):
    resize(project, target_size=NEAR_THE_LEAST, rewrite=False)
    project.finish("layers/000/pack")
    for path in [project.output / "manifest.json", *project.output.glob(".work/manifests/*")]:
        manifest = json.loads(path.read_text())
        del manifest["config"]["rewrite"], manifest["stated"]["rewrite"]
        path.write_text(json.dumps(manifest))
    project.config.write_text(project.config.read_text().replace("rewrite: false\n", ""))
    work = project.survey()
    assert work.plan.spec.pins == {"rewrite": False}
    assert [job.name for job in work.pending] == ["export", "evaluate"]


@pytest.mark.long
def test_the_plans_range_is_true_with_padding(project):
    assert_the_range_is_true(project, slack=12_000)


@pytest.mark.long
def test_a_converted_mixture_is_padded_and_its_baselines_are_not(tmp_path):
    converter.require()
    make_odd_model(tmp_path / "model", "gpt_oss")
    dense = shutil.copytree(tmp_path / "model", tmp_path / "dense")
    rewrite(dense, lambda tensors: tensors.update(to_mxfp4(tmp_path / "model")))
    llama_cpp.byte_level("gpt-2").save_pretrained(tmp_path / "model")
    config = {"gguf": {"converter": converter.__file__}, "rewrite": ["hidden", "experts"]}
    project = around(tmp_path, **NO_QUANT | UNTRAINED | config, target_size="1GB", effort="draft")
    run, path = project.finish(), project.output / "model.gguf"
    assert_the_scores_are_against_the_users_model(project, run, "dense")
    experts = tensors_of(path)["blk.0.ffn_up_exps.weight"]
    assert (experts.tensor_type.name, [*experts.shape[:2]]) == ("MXFP4", [256, 256])
    assert exported_bytes(project) <= project.survey().plan.spec.size_range.greatest_bytes

    shutil.copytree(project.output / "export", tmp_path / "theirs")
    values = yaml.safe_load(project.config.read_text())
    values |= {"baseline": ["theirs/model.gguf"], "effort": "quick", "seed": 1}
    project.config.write_text(yaml.safe_dump(values))
    later = project.finish()
    evaluate = project.read("evaluate/result.json")["figures"]
    assert evaluate["contest"]["rival_kl"] == pytest.approx(run.metrics["kl"], rel=0.1)
    (draft,) = baseline.named_files(project.survey())
    assert draft["kl"] == pytest.approx(evaluate["contest"]["rival_kl"], rel=1e-3)
    assert later.metrics["llama_cpp"]["problem"] is None
    original = tensors_of(project.output / "rewrite/original/base.gguf")
    assert original["token_embd.weight"].shape[0] == 96


@pytest.mark.long
@pytest.mark.parametrize("name", ["glm4_moe_with_multi_token", "gpt_oss"])
def test_the_pinned_converter_gets_the_same_weights_without_a_copy(tmp_path, monkeypatch, name):
    converter.require()
    make_odd_model(model := tmp_path / "model", name)
    if name == "gpt_oss":
        to_mxfp4(model)
    llama_cpp.byte_level("gpt-2").save_pretrained(model)
    monkeypatch.setattr(pinned_converter, "fetch", lambda: Path(converter.__file__))
    monkeypatch.syspath_prepend(converter.FOLDER / "gguf-py")  # which isn't beside that script
    written, write = [], conversion.write_weights
    monkeypatch.setattr(
        conversion,
        "write_weights",
        lambda each, to: written.append([*each]) or write(written[-1], to),
    )
    files = []
    for script in ("pinned", converter.__file__):
        config = {"gguf": {"converter": script}, "rewrite": ["experts"], "target_size": "1GB"}
        (project := around(tmp_path, **NO_QUANT | UNTRAINED | config)).finish("convert")
        files.append((project.output / "convert/base.gguf").read_bytes())
    assert files[0] == files[1] and not written[0] and written[1]
    assert sum(path.stat().st_size for path in project.output.glob("rewrite/**/*.safet*")) < 20_000
