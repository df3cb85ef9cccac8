"""The tokens' shares, against autograd through stock transformers, and what they are used for."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from support.direct import Direct
from support.families import make_family
from support.shares import stored_shares

from gsqflow import portions
from gsqflow.activations.sets import ActivationSet, StateStream
from gsqflow.activations.shares import as_shares
from gsqflow.config.recipe import Hessian
from gsqflow.methods.fisher import probe
from gsqflow.methods.fisher.information import Information
from gsqflow.methods.gptq.calibration import LockStep
from gsqflow.models.block_model import BlockModel
from gsqflow.models.column_scales import ColumnScales
from gsqflow.models.paused import Wiring

CPU = torch.device("cpu")
DATA = {"sequences": 6, "held_out": 2, "length": 32}


def fixed_noise(logits, _random=None):
    """A probe that both sides can make, whatever their batches."""
    return logits.softmax(-1) * (logits - logits.mean(-1, keepdim=True))


def sizes(vectors):
    squares = vectors.detach().square().sum(-1)
    upper_median = -(-squares).median(-1, keepdim=True).values
    return (squares / upper_median).clamp_min(1)


@pytest.mark.parametrize(("family", "rounds"), [("llama", 1), ("llama", 3), ("mixtral", 1)])
def test_shares_are_half_equal_and_half_the_whole_models_gradient(
    family, rounds, tmp_path, monkeypatch
):
    model = make_family(tmp_path / "model", family, torch.float32)
    monkeypatch.setattr(probe, "_fisher_noise", fixed_noise)
    monkeypatch.setattr(portions, "PROBED_TOKENS", 32 * (9 // rounds))
    project = Direct.around(tmp_path, data=DATA)
    windows = project.finish("fisher").tokens().long()

    seen, block = {}, model.model.layers[0]

    def keep(module, args, output):
        output.retain_grad()
        seen[module] = args[0], output

    attention = [getattr(block.self_attn, f"{name}_proj") for name in "qkvo"]
    for module in (block, *attention, model.lm_head):
        module.register_forward_hook(keep)
    logits = model.requires_grad_()(windows).logits
    logits.backward(fixed_noise(logits.detach()))
    squares = {module: output.grad.square().sum(-1) for module, (_, output) in seen.items()}
    expected = {
        "block_output": sizes(seen[block][1]) * squares[block],
        "self_attn.q_proj": sizes(seen[attention[0]][0]) * sum(map(squares.get, attention[:3])),
        "self_attn.o_proj": sizes(seen[attention[3]][0]) * squares[attention[3]],
    }
    shares = stored_shares(project, 0)
    for name, information in expected.items():
        assert shares[name].std() > 0.05
        wanted = (1 + information / information.mean()) / 2
        torch.testing.assert_close(shares[name], wanted, rtol=0.02, atol=0)

    inputs = seen[model.lm_head][0].detach()[:6]  # without the held-out windows
    inputs = (inputs / sizes(inputs).sqrt().unsqueeze(-1)).flatten(0, 1)
    hessian = load_file(project.output / "fisher/statistics.safetensors")["hessian"]
    torch.testing.assert_close(hessian, inputs.T @ inputs / len(inputs), atol=1e-4, rtol=1e-4)


def test_a_killed_pass_goes_on_from_its_checkpoint_to_the_same_bytes(tmp_path, monkeypatch):
    make_family(tmp_path / "model", "llama")
    monkeypatch.setattr(portions, "PROBED_TOKENS", 3 * 32)
    project = Direct.around(tmp_path, data=DATA, checkpoint_minutes=1e-9)
    project.finish("fisher")
    expected = {
        path.name: path.read_bytes() for path in project.output.glob("fisher/*.safetensors")
    }
    project.output.rename(tmp_path / "first")
    rounds, add = [], Information.add

    def dying_once(information, *arguments):
        rounds.append(information.steps_done)
        if len(rounds) == 3:
            raise KeyboardInterrupt
        add(information, *arguments)

    monkeypatch.setattr(Information, "add", dying_once)
    with pytest.raises(KeyboardInterrupt):
        project.finish("fisher")
    project.finish("fisher")
    assert rounds == [0, 3, 6, 6] and len(expected) > 2
    assert {name: (project.output / "fisher" / name).read_bytes() for name in expected} == expected


def test_tokens_that_no_logit_depends_on_count_alike():
    assert as_shares(torch.zeros(2, 3)).eq(1).all()


@pytest.mark.parametrize("sequential", [False, True])
@torch.no_grad()
def test_a_hessian_gives_each_token_its_share(sequential, tmp_path):
    model = make_family(tmp_path / "model", "llama", torch.float32)
    hessian = {"sequences": 5, "sequential": sequential}
    project = Direct.around(tmp_path, data=DATA, hessian=hessian)
    with torch.enable_grad():
        run = project.finish("layers/000/hessian")
    inputs = model.model.layers[0].input_layernorm(model.model.embed_tokens(run.tokens().long()))
    weights = stored_shares(project, 0)["self_attn.q_proj"] / sizes(inputs)
    expected = torch.einsum("st,sti,stj->ij", weights[:5], inputs[:5], inputs[:5]) / (5 * 32)
    stored = run.tensors(0, "hessian")["self_attn.q_proj.hessian"]
    torch.testing.assert_close(stored, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stream", ["original", "quantized"])
@torch.no_grad()
def test_a_sink_in_one_stream_alone_swamps_no_correction(stream, tmp_path):
    make_family(tmp_path / "model", "llama", torch.float32)
    project = Direct.around(tmp_path, data=DATA, gumbel={"steps": 0}, keep_activations="all")
    project.finish("layers/000/propagate")
    (folder,), model = project.output.glob("activations/001-*"), BlockModel(tmp_path / "model", CPU)

    def lags():
        with model.block(1) as block:
            streams = ActivationSet(folder, 1, CPU, streams_differ=True)
            passes = LockStep(
                block,
                streams,
                {},
                ColumnScales(),
                Hessian(sequences=6),
                {},
                0,
                True,
                lambda *_: None,
            )
            with closing(passes):
                names = "self_attn.o_proj", "mlp.down_proj"
                return torch.stack([passes.statistics(n)[f"{n}.lag"].norm() for n in names])

    before, spoilt = lags(), StateStream(folder / f"{stream}.zarr", CPU)
    window = spoilt.read([0])
    window[0, -1, 3] = 1000 * window.norm(dim=-1).median()
    spoilt.write([0], window, "A sink")
    assert (before > 0).all() and (lags() < 1.2 * before).all()


def test_a_recipe_that_weighs_nothing_takes_no_backward_pass(tmp_path):
    make_family(tmp_path / "model", "llama")
    plain = {"hessian": {"weighted": False}, "gumbel": {"loss": "plain"}}
    project = Direct.around(tmp_path, **plain, gptq={"row_tiles": 1, "column_scales": False})
    project.finish("layers/000/pack")
    assert "layers/000/pack" in project.computed and "fisher" not in project.computed


@pytest.mark.parametrize(
    ("family", "changes", "factor"),
    [("llama", {}, 1), ("granite", {"residual_multiplier": 0.25}, 0.25), ("gemma3", {}, None)],
)
@torch.no_grad()
def test_the_factor_between_a_linear_and_the_residual_stream_is_found(
    family, changes, factor, tmp_path
):
    make_family(tmp_path, family, torch.float32, **changes)
    model = BlockModel(tmp_path, CPU)
    (states,) = model.embed_in_batches(torch.arange(16)[None])
    with model.block(0) as block:
        adding = Wiring.of(block, states).adding
    expected = dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], factor) if factor else {}
    assert adding == pytest.approx(expected, rel=1e-4)
