"""Experts and linears that transformers arranges or computes in other ways than usual."""

import shutil

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import save_file
from support.direct import Direct
from support.families import make_family, stock_load, to_mxfp4
from support.oracles import expert_matrices, stock_scores, with_packed_layers
from support.project import LEFT_OUT
from support.tiny import VOCABULARY, make_model, read_weights, rewrite
from transformers import AutoModelForCausalLM

import gsqflow
from gsqflow.activations.routed import RoutedTokens
from gsqflow.config.recipe import Gptq, Hessian
from gsqflow.errors import GsqflowError
from gsqflow.methods.allocation.routed import RoutedSensitivity
from gsqflow.methods.gptq.experts import expert_hessians
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts import routed as experts_module
from gsqflow.models.preflight import check_replay
from gsqflow.models.sources.checkpoint import CPU, Checkpoint
from gsqflow.models.sources.model_files import weight_files
from gsqflow.models.states import States
from gsqflow.report.weights import folder_bytes_by_type

SPARSE = ["gpt_oss", "llama4", "nemotron_h", "nemotron_h_latent"]
LAYER = 1  # which has experts in each of them
EXPERTS = "model.layers.0.mlp.experts"  # in gpt-oss
TOKENS = torch.randint(VOCABULARY, (2, 20), generator=torch.Generator().manual_seed(0))


def opened(folder, family):
    make_family(folder, family, torch.float32)
    return BlockModel(folder, CPU), AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("family", SPARSE)
def test_one_expert_at_a_time_gives_the_stock_logits_and_gradients(family, tmp_path, monkeypatch):
    monkeypatch.setattr(experts_module, "SLICE_WEIGHTS", 1)
    model, stock = opened(tmp_path, family)
    expected = stock(input_ids=TOKENS, output_hidden_states=True)
    with torch.no_grad():
        hidden = model.final_hidden(TOKENS)
        with model.ends():
            torch.testing.assert_close(model.logits(hidden), expected.logits, atol=1e-4, rtol=1e-4)

    inputs, seen = expected.hidden_states[LAYER], []
    stock.model.layers[LAYER].register_forward_hook(lambda _, args, out: seen.extend([*args, out]))
    stock(input_ids=TOKENS)
    upstream, own = torch.randn_like(inputs), inputs.detach().requires_grad_()
    with model.block(LAYER) as block:
        outputs = block(States(own), routed=RoutedSensitivity(block.experts, 1, CPU, False)).hidden
        torch.testing.assert_close(
            torch.autograd.grad(outputs, own, upstream),
            torch.autograd.grad(seen[-1], seen[0], upstream),
            atol=1e-3,
            rtol=1e-3,
        )
    assert check_replay(model) < 1e-4


@pytest.mark.parametrize("family", SPARSE)
def test_an_experts_linears_are_read_as_outputs_by_inputs(family, tmp_path):
    model, stock = opened(tmp_path, family)
    experts = model.experts(LAYER)
    expected = {
        f"{experts.local_name}.{number}.{name}_proj": matrix
        for number in (1, 2)
        for name, matrix in expert_matrices(stock.get_submodule(experts.name), number).items()
    }
    torch.testing.assert_close(experts.read_linears(range(1, 3)), expected, atol=0, rtol=0)


def test_transposed_linears_are_read_as_outputs_by_inputs(tmp_path):
    model, stock = opened(tmp_path, "gpt2")
    with model.block(1) as block:
        for name, weight in block.weights.items():
            assert torch.equal(weight, stock.transformer.h[1].get_submodule(name).weight.T)
            key = model.source_key(1, f"{name}.weight")
            assert torch.equal(model.read_rows(key, range(3, 7)), weight[3:7])
    assert len(block.linears) == 4


@pytest.mark.long
@torch.no_grad()
def test_hessians_are_of_the_gated_inputs_where_the_router_weighs_those(tmp_path):
    stock = make_family(tmp_path / "model", "llama4", torch.float32)
    project = Direct.around(tmp_path, include="experts", keep_activations="all")
    tokens = project.finish("layers/001/route").tokens().long()[:16]
    module, seen = stock.language_model.model.layers[LAYER].feed_forward.experts, []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].unflatten(0, (4, -1))))
    stock(input_ids=tokens)
    gate, up = (seen[0] @ module.gate_up_proj).chunk(2, -1)

    experts = BlockModel(tmp_path / "model", CPU).experts(LAYER)
    routed = RoutedTokens.open(
        next(project.output.glob("activations/001-routed-*/")), CPU, False, {}
    )
    settings, every = Hessian(sequences=16, weighted=False), range(4)
    hessians, _ = expert_hessians(
        experts.read(every),
        experts.function(every),
        routed,
        every,
        settings,
        Gptq(),
        lambda *_: None,
    )
    for stack, rows in (("gate_up_proj", seen[0]), ("down_proj", up * module.act_fn(gate))):
        torch.testing.assert_close(hessians[stack], rows.mT @ rows, atol=1e-2, rtol=1e-3)


BIASES = "model.layers.1.mlp.experts.down_proj_bias"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(BIASES), f"lack {BIASES}"),
        (lambda tensors: tensors[BIASES][2].fill_(torch.nan), "bias of expert 2 holds NaN"),
        (lambda tensors: tensors.update({BIASES: torch.zeros(4, 3)}), f"{BIASES} has the shape"),
    ],
)
def test_bad_biases_are_named(change, message, tmp_path):
    make_family(tmp_path, "gpt_oss")
    rewrite(tmp_path, change)
    with pytest.raises(GsqflowError, match=message):
        check_replay(BlockModel(tmp_path, CPU))


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    make_family(tmp_path, "gpt_oss", intermediate_size=96)
    expected, checkpoint = to_mxfp4(tmp_path), Checkpoint.of_model(tmp_path)
    assert checkpoint.quantized == set(expected) and len(expected) == 4
    for key, weights in expected.items():
        assert checkpoint.shape(key) == list(weights.shape)
        assert torch.equal(checkpoint.read(key, range(1, 3)), weights[1:3].float())


@pytest.mark.long
def test_an_mxfp4_source_gives_what_its_dequantized_copy_gives(tmp_path):
    for name in ("mxfp4", "dense"):
        make_family(tmp_path / name / "model", "gpt_oss", intermediate_size=96)
    weights, exports = to_mxfp4(tmp_path / "mxfp4/model"), []
    rewrite(tmp_path / "dense/model", lambda tensors: tensors.update(weights))
    for name in ("mxfp4", "dense"):
        project = Direct.around(tmp_path / name, export=["hf", "dense"], max_layers=1)
        project.finish("export")
        exports.append([read_weights(project.output / each) for each in ("model", "model-dense")])
    torch.testing.assert_close(*exports, atol=0, rtol=0)


@pytest.fixture(scope="module")
def packed_gpt_oss(tmp_path_factory):
    """An export, and the experts that it stands for. Their matrices aren't square."""
    folder = tmp_path_factory.mktemp("gpt_oss")
    stock = make_family(folder / "model", "gpt_oss", torch.float32, intermediate_size=96)
    quant = {"bits": 4, "group_size": 32}
    project = Direct.around(folder, quant=quant, max_layers=1, gumbel={"steps": 0})
    expected = with_packed_layers(stock, project.finish("export")).get_submodule(EXPERTS)
    return project.output / "model", expected


def test_gpt_oss_is_packed_under_vllms_keys_with_the_rows_in_the_sources_order(packed_gpt_oss):
    export, expected = packed_gpt_oss
    tensors = read_weights(export)
    for number in range(4):
        prefix = f"{EXPERTS}.{number}."
        own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
        for matrix, stack in (("w13", expected.gate_up_proj), ("w2", expected.down_proj)):
            weights = stack[number].T
            codes = unpack_from_int32(own.pop(f"{matrix}_weight_packed"), 4, weights.shape)
            scales = own.pop(f"{matrix}_weight_scale").repeat_interleave(32, 1)
            assert torch.equal(codes * scales, weights)
        # vLLM fails on any other key that starts like those.
        assert set(own) == {f"{name}_proj.weight_shape" for name in ("gate", "up", "down")}


def test_the_report_counts_joined_experts_as_codes(packed_gpt_oss):
    export, _ = packed_gpt_oss
    codes = sum(each.nbytes for each in read_weights(export).values() if each.dtype == torch.int32)
    assert folder_bytes_by_type(export)["4-bit codes"] == codes


def test_some_rows_of_a_joined_linear_are_read_alone(packed_gpt_oss):
    export, _ = packed_gpt_oss
    joint = read_weights(export)[f"{EXPERTS}.2.w13_weight_packed"]
    key = f"{EXPERTS}.2.up_proj.weight_packed"
    assert torch.equal(Checkpoint.of_model(export).read_stored(key, range(3, 6)), joint[7:12:2])


@pytest.mark.parametrize("shape", [(3, 8), (0, 8), (8,)])
def test_a_joint_tensor_without_two_halves_is_named(shape, tmp_path):
    save_file({f"{EXPERTS}.0.w13_weight_scale": torch.ones(shape)}, tmp_path / "weights")
    with pytest.raises(GsqflowError, match="w13_weight_scale as"):
        Checkpoint([tmp_path / "weights"])


@pytest.mark.long
def test_a_gpt_oss_export_can_be_quantized_again(packed_gpt_oss, tmp_path):
    shutil.copytree(packed_gpt_oss[0], tmp_path / "model")
    source = gsqflow.load(tmp_path / "model")
    project = Direct.around(tmp_path, quant={"bits": 2, "group_size": 32}, gumbel={"steps": 0})
    expected = with_packed_layers(source, project.finish("export"))
    torch.testing.assert_close(gsqflow.load(project.output).state_dict(), expected.state_dict())
    assert f"{EXPERTS}.0.w13_weight_packed" in read_weights(project.output / "model")


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "nemotron_h_latent", "gpt2"])
def test_a_target_size_is_met_and_the_score_is_that_of_the_stock_model(family, tmp_path):
    make_family(tmp_path / "model", family, torch.float32, hidden_size=128)
    changes = {"export": ["hf", "dense"], "head": "bf16", "gumbel": {"steps": 0}}
    project = Direct.around(tmp_path, quant={"bits": 4}, **changes)
    project.finish("export")
    target = sum(path.stat().st_size for path in weight_files(project.output / "model"))
    project.configure(quant={"bits": LEFT_OUT}, target_size=target, **changes)
    run = project.finish()
    assert 0.9 * target < run.metrics["model_bytes"] <= target
    windows = run.tokens("evaluation").long()
    expected = stock_scores(project.output / "model-dense", tmp_path / "model", windows)
    assert run.metrics["kl"] == pytest.approx(expected["kl"], rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_oss", {"distill": {"steps": 2, "batch": 2}}),
        ("nemotron_h", {"distill": {"steps": 2, "batch": 2}, "target_bits": 3.2}),
        ("llama4", {"recipe": "paper", "gumbel": {"steps": 2, "hessian_steps": 2}}),
        ("nemotron_h", {"recipe": "paper", "gumbel": {"steps": 2, "hessian_steps": 2}}),
        ("gpt2", {"recipe": "paper", "distill": {"steps": 2, "batch": 2}}),
        ("gpt2", {"quant": {"method": "littlebit", "bits": 0.9, "group_size": LEFT_OUT}}),
    ],
)
def test_other_recipes_give_a_model_that_both_loaders_agree_on(family, changes, tmp_path):
    make_family(tmp_path / "model", family, torch.float32)
    project = Direct.around(tmp_path, export=["hf", "dense"], **changes)
    project.finish("export")
    ours, stock = gsqflow.load(project.output), stock_load(project.output / "model-dense")
    torch.testing.assert_close(
        ours(input_ids=TOKENS).logits, stock(input_ids=TOKENS).logits, atol=1e-4, rtol=1e-4
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bamba", {"attn_layer_indices": [1]}),
        ("falcon_h1", {"mamba_d_ssm": 128}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"], "num_local_experts": 4}),
    ],
)
def test_unlisted_mamba_hybrids_work(family, options, tmp_path):
    mamba = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
    source = make_model(tmp_path / "model", family, 2, torch.float32, **mamba, **options)
    project = Direct.around(tmp_path, export="dense")
    expected = with_packed_layers(stock_load(source), project.finish())(input_ids=TOKENS).logits
    actual = stock_load(project.output / "model-dense")(input_ids=TOKENS).logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
