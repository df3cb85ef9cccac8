"""All types, llama.cpp's mixes, the embedding and the head, through the real stages."""

import shutil
from itertools import cycle

import pytest
import torch
from support import llama_cpp
from support.families import make_family, stock_load
from support.gguf_files import (
    MOST_KL,
    around,
    assert_it_holds_and_runs_our_weights,
    divergence,
    file_kl,
    model_from,
    tensors_of,
    types_of,
)
from support.llama_cpp import make_wide_model
from support.moments import EVERY_STEP
from support.oracles import stock_scores
from support.project import NO_QUANT, contents
from support.stopping import killed_after
from support.tiny import make_model

from gsqflow.commands import plan
from gsqflow.errors import GsqflowError
from gsqflow.formats.mixes import MIXES
from gsqflow.formats.table import TRAINABLE
from gsqflow.gguf.names import weight_name
from gsqflow.planning.resolve.gguf_types import quantized_modules

LINEARS = [f"self_attn.{n}_proj" for n in "qkvo"] + [
    f"mlp.{n}_proj" for n in ("gate", "up", "down")
]


def typed(name, **changes):
    return {"quant": NO_QUANT["quant"] | {"format": name}} | changes


def test_llama_cpp_runs_every_type_as_we_do(tmp_path):
    make_wide_model(tmp_path / "model", layers=3, num_attention_heads=8)
    names = cycle([*TRAINABLE, "f16", "bf16"])
    formats = {layer: dict(zip(LINEARS, names, strict=False)) for layer in range(3)}
    project = around(tmp_path, **NO_QUANT, formats=formats, embedding="iq3_s", head="q5_k")
    run = project.finish()
    expected = {
        weight_name(layer, linear).removesuffix(".weight"): name
        for layer, own in formats.items()
        for linear, name in own.items()
    }
    tables = {"token_embd": "iq3_s", "output": "q5_k"}
    assert types_of(project.output / "model.gguf") == expected | tables
    model, disagreement = assert_it_holds_and_runs_our_weights(project, run)
    # The check would notice any one of them being misread.
    for weight in (each.data for each in model.parameters() if each.ndim == 2):
        weight.neg_()
        assert disagreement() > 2 * MOST_KL
        weight.neg_()


@pytest.mark.parametrize("name", ["bf16", "f16"])
def test_a_whole_file_is_written_unquantized(name, tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    run = (project := around(tmp_path, **typed(name))).finish()
    assert set(types_of(project.output / "model.gguf").values()) == {name}
    assert run.metrics["kl"] < 1e-6
    assert_it_holds_and_runs_our_weights(project, run)


@pytest.mark.parametrize("shared_by", [2, 4])
def test_the_mixes_have_the_types_of_llama_quantize(shared_by, tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8 // shared_by}
    make_wide_model(tmp_path / "model", layers=16, **heads)
    (project := around(tmp_path, **typed("f16"))).finish("export")
    original = shutil.copy(project.output / "model.gguf", tmp_path)
    for name in MIXES:
        theirs = llama_cpp.planned_types(original, name.upper())
        project.configure(**typed(name))
        spec = project.survey().plan.spec
        ours = {
            weight_name(layer, linear): scheme.format
            for layer, linear, scheme, _ in quantized_modules(spec.config, spec.model.shape)
        }
        tables = {"token_embd.weight": spec.config.embedding, "output.weight": spec.config.head}
        assert ours | tables == theirs, name


def test_a_single_type_gives_the_tables_the_types_of_llama_quantize(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    (project := around(tmp_path, **typed("f16"))).finish("export")
    original = shutil.copy(project.output / "model.gguf", tmp_path)
    for name in TRAINABLE:
        theirs = llama_cpp.planned_types(original, name.upper())
        project.configure(**typed(name))
        config = project.survey().plan.config
        assert (config.embedding, config.head) == (
            theirs["token_embd.weight"],
            theirs["output.weight"],
        ), name


@pytest.mark.parametrize("tied", [True, False])
def test_layers_are_calibrated_between_the_quantized_tables(tied, tmp_path):
    make_wide_model(tmp_path / "model", layers=1, tie_word_embeddings=tied)
    tables = {"embedding": "iq2_s", "head": "iq2_s"}
    project = around(tmp_path, **typed("q4_k"), **tables, keep_activations="all")
    run, path = project.finish(), project.output / "model.gguf"
    assert ("embedding" in project.computed) != tied and ("output" in types_of(path)) != tied
    model, _ = assert_it_holds_and_runs_our_weights(project, run)
    original, windows = stock_load(tmp_path / "model"), run.tokens().long()
    for stream, own in (("quantized", model), ("original", original)):
        expected = own.model.embed_tokens.weight.detach()[windows]
        torch.testing.assert_close(
            run.activations(0, stream).float(), expected, atol=1e-3, rtol=2**-7
        )
    figures = run.record(0, "gumbel").figures
    held_out = file_kl(path, tmp_path / "model", windows[8:])
    assert figures[f"{figures['kept']}_loss"] == pytest.approx(held_out, rel=0.03)


@torch.no_grad()
def test_the_head_is_quantized_against_the_logits(tmp_path):
    """It beats the same matrix rounded as an embedding is, although its weights are further off."""
    make_wide_model(tmp_path / "model", layers=1)
    changes = typed("bf16", embedding="q2_k", head="q2_k", data={"sequences": 56})
    changes["gptq"] = {"shrinkage": 0}  # which gives up some of the gain, for other text
    original = stock_load(tmp_path / "model")
    original.model.embed_tokens.weight.copy_(original.lm_head.weight)
    original.bfloat16().save_pretrained(tmp_path / "model")
    run = (project := around(tmp_path, **changes)).finish()
    model = model_from(project.output / "model.gguf", tmp_path / "model")
    hidden = original.float().model(run.tokens("evaluation").long()).last_hidden_state
    exact, head, rounded = (
        (hidden @ each.weight.T).log_softmax(-1)
        for each in (original.lm_head, model.lm_head, model.model.embed_tokens)
    )
    assert divergence(exact, head) < 0.5 * divergence(exact, rounded)


@pytest.mark.parametrize(("bits", "tied"), [(5, False), (6, True), (8, False)])
def test_stock_transformers_loads_wide_codes_and_an_untied_head(bits, tied, tmp_path):
    make_model(tmp_path / "model", layers=1, tie_word_embeddings=tied)
    project = around(tmp_path, quant={"bits": bits}, embedding=bits, head=bits)
    assert "stays unquantized" in plan.gather(project.survey())["notice"]
    run = project.finish()
    assert ("head" in project.computed) != tied and "embedding" not in project.computed
    windows = run.tokens("evaluation").long()
    expected = stock_scores(project.output / "model", tmp_path / "model", windows)
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=0.01, abs=1e-6)
    assert 0 < run.metrics["kl"] < 20 / 4**bits


@pytest.mark.parametrize("name", ["iq2_xs", "q4_k"])
def test_experts_take_the_types_too(name, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    make_family(tmp_path / "model", "qwen3_moe", **sizes)
    changes = typed(name, include="experts", export="dense", experts={"shards": 2})
    run = (project := around(tmp_path, **changes)).finish()
    windows = run.tokens("evaluation").long()
    expected = stock_scores(project.output / "model-dense", tmp_path / "model", windows)
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=0.01)
    assert run.metrics["bits_per_weight"] == {"iq2_xs": 2.3125, "q4_k": 4.5}[name]
    assert len(run.losses(0, shard=1)) == 2


def stock_file(project, *arguments):
    project.finish("export")
    source, start = project.output / "model.gguf", project.folder / "start.gguf"
    *flags, kind = arguments
    llama_cpp.call("llama-quantize", *flags, source, start, kind, 1)
    return start


def test_refining_improves_every_tensor_of_a_mix_with_its_scales(tmp_path):
    make_wide_model(tmp_path / "model", num_attention_heads=8, num_key_value_heads=4)
    project = around(tmp_path, **typed("bf16"))
    start = stock_file(project, "--tensor-type", "ffn_up=iq4_xs", "IQ3_M")
    project.configure(**NO_QUANT, init={"gguf": "start.gguf"}, data={"sequences": 48})
    run, refined = project.finish(), project.output / "model.gguf"
    assert types_of(refined) == types_of(start) and len(set(types_of(start).values())) == 4
    assert refined.stat().st_size == start.stat().st_size
    before, after = tensors_of(start), tensors_of(refined)
    changed = {name for name in before if (before[name].data != after[name].data).any()}
    assert changed == {f"{name}.weight" for name in types_of(start)}
    scales = [each["blk.0.attn_q.weight"].data[:, :2] for each in (before, after)]
    assert (scales[0] != scales[1]).any(1).mean() > 0.9
    assert_it_holds_and_runs_our_weights(project, run)
    held_out = run.tokens()[48:]
    kls = [file_kl(path, tmp_path / "model", held_out) for path in (refined, start)]
    assert kls[0] < 0.7 * kls[1]
    compared = project.read("compare/result.json")["figures"]
    assert sorted(run.layers()["types"][0].split()) == ["iq3_s", "iq4_xs", "q4_k"]
    assert [compared["refined_kl"], compared["file_kl"]] == pytest.approx(kls, rel=1e-3)


def test_a_file_that_refining_makes_worse_is_returned_as_it_was(tmp_path):
    """One window is too few for the head's Hessian, which then steers errors into unseen inputs."""
    make_wide_model(tmp_path / "model", layers=1)
    project = around(tmp_path, **typed("q8_0", head="q2_k", data={"sequences": 56}))
    project.finish("export")
    start = shutil.copy(project.output / "model.gguf", tmp_path / "start.gguf")
    few = {"data": {"sequences": 1, "held_out": 8}, "gumbel": {"steps": 0, "batch": 1}}
    project.configure(**NO_QUANT, init={"gguf": "start.gguf"}, **few)
    run = project.finish()
    assert (project.output / "model.gguf").read_bytes() == start.read_bytes()
    assert "keeps the file's weights" in project.read("compare/result.json")["warnings"][0]
    assert run.metrics["kl"] == run.metrics["start_kl"]


def test_tied_tables_cannot_differ(tmp_path):
    make_wide_model(tmp_path / "model", layers=1, tie_word_embeddings=True)
    with pytest.raises(GsqflowError, match="are one matrix"):
        around(tmp_path, **typed("q4_k", embedding="q4_k", head="q6_k")).survey()


def test_refining_the_tables_alone_notices_another_file(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    project, keys = around(tmp_path), set()
    for kind in ("Q4_K_M", "Q3_K_M"):
        project.configure(**typed("bf16"))
        stock_file(project, "--token-embedding-type", "q4_k", kind)
        project.configure(**NO_QUANT, init={"gguf": "start.gguf"}, exclude=["mlp", "self_attn"])
        jobs = project.survey().plan.jobs
        keys |= {jobs["compare"].key, jobs["export"].key}
    assert len(keys) == 4


@pytest.mark.parametrize("tables", [{"head": "bf16"}, {"embedding": "q4_k", "export": "hf"}])
def test_a_table_that_stays_unquantized_changes_no_layer(tables, tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    plans = [around(tmp_path, **changes).survey().plan for changes in ({}, tables)]
    assert len({each.jobs["export"].key for each in plans}) == 1


def test_the_report_says_what_the_initialization_and_training_each_gave(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    project = around(tmp_path, **typed("iq2_xs", include="up_proj", gumbel={"steps": 20}))
    (layer,) = project.finish().layers().itertuples()
    assert layer.inherited_loss < 0.01 * layer.gptq_loss
    project.gsqflow("report")
    page = (project.output / "report.html").read_text()
    for after, before in (
        (layer.gptq_loss, layer.rounded_loss),
        (layer.trained_loss, layer.gptq_loss),
    ):
        assert f" by</td><td>{1 - after / before:.1%}<" in page


def test_an_output_is_named_after_its_mix(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    for name, folder in (
        ("q4_k_m", "q4_k_m"),
        ("bf16", "bf16"),
        ("q4_k", "q4_k"),
        ("q2_k", "2bit"),
    ):
        work = around(tmp_path, **typed(name, output=None)).survey()
        assert work.layout.root.name == work.plan.config.output_folder.name == f"model-{folder}"


def test_killed_training_of_a_codebook_resumes_to_the_same_bytes(tmp_path, caplog):
    caplog.set_level("INFO", "gsqflow")
    make_wide_model(tmp_path / "model", layers=1)
    formats, found = {0: {"mlp.up_proj": "q4_k"}}, []
    changes = typed("iq1_s", formats=formats, head="q4_0", include=["v_proj", "up_proj"])
    for output in ("whole", "killed"):
        project = around(tmp_path, **changes, **EVERY_STEP, output=output, gumbel={"steps": 4})
        project.output = tmp_path / output
        if output == "killed":
            with killed_after("gumbel", steps=2):
                project.finish("export")
        project.finish("export")
        files = contents(project.output / "layers/000/gumbel")
        found.append([data for name, data in files.items() if name.endswith(".safetensors")])
    assert "Resuming after step 2" in caplog.text
    assert found[0] == found[1]
