import pytest
import torch
from support.families import make_family
from support.tiny import VOCABULARY, make_model, rewrite
from transformers import AutoModelForCausalLM

from gsqflow.device import set_cpu_precision
from gsqflow.errors import GsqflowError
from gsqflow.models import generation
from gsqflow.models.block_model import BlockModel
from gsqflow.models.preflight import check_replay
from gsqflow.models.sources.tokenizer import load_tokenizer
from gsqflow.models.states import States
from gsqflow.portions import Portions

CPU = torch.device("cpu")
MIXED_ATTENTION = {
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
FAMILIES = {
    "llama": {"family": "llama", "tie_word_embeddings": True},
    "llama, sharded, with biases": {
        "shard": "50KB",
        "attention_bias": True,
        "dtype": torch.float16,
    },
    "qwen3": {"family": "qwen3", "use_sliding_window": True, **MIXED_ATTENTION},
    "gemma3": {"family": "gemma3_text", "final_logit_softcapping": 2.0, **MIXED_ATTENTION},
}


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def sampled_without_a_cache(model, draws):
    tokens = torch.zeros(len(draws), 1, dtype=torch.long)
    for draw in draws.T:
        cumulative = model(input_ids=tokens).logits[:, -1].softmax(-1).cumsum(-1)
        tokens = torch.cat([tokens, (cumulative < draw[:, None]).sum(-1, keepdim=True)], 1)
    return tokens[:, 1:]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_chained_blocks_match_the_full_forward_pass(family, tmp_path):
    folder, tokens = make_model(tmp_path, **FAMILIES[family]), torch.randint(VOCABULARY, (3, 24))
    model = BlockModel(folder, CPU)
    hidden = model.final_hidden(tokens)
    with model.ends():
        torch.testing.assert_close(
            model.logits(hidden), stock(folder)(tokens).logits, atol=1e-4, rtol=1e-4
        )
    assert check_replay(model) < 1e-5


def test_stopping_early_gives_the_same_inputs(tmp_path):
    hidden = States(torch.randn(2, 8, 64))
    with BlockModel(make_model(tmp_path), CPU).block(1) as block:
        torch.testing.assert_close(block.inputs(hidden), block.trace(hidden)[1], rtol=0, atol=0)


def test_only_the_block_in_use_is_in_memory(tmp_path):
    model = BlockModel(make_model(tmp_path), CPU)

    def loaded():
        return {name for name, value in model.model.named_parameters() if not value.is_meta}

    with model.block(1) as block:
        _, inputs = block.trace(States(torch.randn(1, 8, 64)))
        assert loaded() == {f"model.layers.1.{name}" for name, _ in block.module.named_parameters()}
    assert not loaded()
    assert [[name.split(".")[1][0] for name in names] for names in inputs] == [
        ["q", "k", "v"],
        ["o"],
        ["g", "u"],
        ["d"],
    ]


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("resident", [99, 1, 0])
@torch.no_grad()
def test_generation_matches_sampling_without_a_cache(family, resident, tmp_path):
    folder, draws = make_model(tmp_path, **FAMILIES[family]), torch.rand(3, 12)
    with BlockModel(folder, CPU).runnable(resident) as model:
        actual = torch.cat(list(generation.sample_tokens(model, 0, draws)), 1)
    assert torch.equal(actual, sampled_without_a_cache(stock(folder), draws))


@pytest.mark.parametrize("vocabulary", [5, 256, 1000])
def test_sampling_by_ranges_inverts_the_whole_distribution(vocabulary):
    logits = 3 * torch.randn(200, vocabulary)
    logits[:, 1::3] = -torch.inf
    draws = torch.rand(200, dtype=torch.float64)
    draws[:2] = torch.tensor([0, 1])
    tokens = generation._sample(logits, draws)
    probabilities = logits.double().softmax(-1)
    own, end = (
        probabilities.gather(1, tokens)[:, 0],
        probabilities.cumsum(-1).gather(1, tokens)[:, 0],
    )
    assert (own > 0).all() and (end - own - 1e-6 <= draws).all() and (draws <= end + 1e-6).all()


@torch.no_grad()
def test_packed_linears_compute_what_autocast_does_wherever_the_blocks_are(tmp_path, monkeypatch):
    set_cpu_precision("bfloat16")
    model, tokens = BlockModel(make_model(tmp_path, attention_bias=True), CPU), torch.arange(9)
    with model.runnable(99, torch.bfloat16) as whole:
        expected = whole(tokens.view(3, 3)).logits
    logits = []
    for free in (10**8, 10**5):
        monkeypatch.setattr(generation, "free_bytes", lambda _, free=free: free)
        with generation.ready_to_write(model, 3, 3) as whole:
            logits.append(whole(tokens.view(3, 3)).logits)
    assert torch.equal(*logits)
    torch.testing.assert_close(logits[0], expected, rtol=0, atol=0.02 * expected.abs().max())


def test_a_generated_window_depends_on_its_number_and_not_on_its_batch(tmp_path, monkeypatch):
    model = BlockModel(make_model(tmp_path), CPU)

    def windows(samples):
        made = generation.generate_windows(model, 0, samples, 20, 5, lambda *_: None)
        return [window.tolist() for window in made]

    together = windows(range(4))
    monkeypatch.setattr(generation, "portions", lambda _: Portions(0, 0, 0, 0, cache=1))
    assert windows(range(2, 4)) == together[2:]
    assert {len(window) for window in together} == {20} and together[0] != together[1]


def test_generation_holds_the_model_where_it_and_its_real_cache_fit(tmp_path, monkeypatch, caplog):
    model, made = BlockModel(make_model(tmp_path), CPU), []
    for free in (10**7, 10**5):
        monkeypatch.setattr(generation, "free_bytes", lambda _, free=free: free)
        made.append(next(generation.generate_windows(model, 0, range(2), 8, 5, lambda *_: None)))
        assert ("read anew" in caplog.text) == (free == 10**5)
    assert made[0].tolist() == made[1].tolist()


def test_a_model_that_does_more_than_chain_its_blocks_is_refused(tmp_path):
    class LastBlockFirst(torch.nn.ModuleList):
        def __getitem__(self, index):
            found = list(self)[index]
            return found[::-1] if isinstance(index, slice) else found

    model = BlockModel(make_model(tmp_path), CPU)
    model.blocks.__class__ = LastBlockFirst
    with pytest.raises(GsqflowError, match="can't be run one block at a time"):
        check_replay(model)


@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_5_moe", "gemma4", "deepseek_v3", "granitemoe"),
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in ("gpt_oss", "llama4", "nemotron_h", "gpt2")
        ),
    ],
)
@pytest.mark.parametrize("resident", [99, 1, 0])
@torch.no_grad()
def test_generation_works_with_experts_and_other_caches(family, resident, tmp_path):
    reference, draws = make_family(tmp_path, family, torch.float32), torch.rand(2, 6)
    with BlockModel(tmp_path, CPU).runnable(resident) as model:
        actual = torch.cat(list(generation.sample_tokens(model, 0, draws)), 1)
    assert torch.equal(actual, sampled_without_a_cache(reference, draws))


def test_a_generated_window_may_be_as_long_as_the_table_of_positions(tmp_path):
    make_family(tmp_path, "gpt2", max_position_embeddings=8)
    windows = generation.generate_windows(
        BlockModel(tmp_path, CPU), 0, range(1), 8, 5, lambda *_: None
    )
    assert [len(window) for window in windows] == [8]


def test_a_block_that_leaves_hidden_state_for_the_next_is_refused(tmp_path):
    model, notes = BlockModel(make_model(tmp_path), CPU), []

    def counting(_module, _args, output):
        notes.append(None)
        return output * (1 + len(notes))

    model.blocks[1].mlp.register_forward_hook(counting)
    with pytest.raises(GsqflowError, match="layer 1's outputs differ by"):
        check_replay(model)


NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: tensors[NAME][0].fill_(torch.nan),
            r"Layer 1's mlp\.up_proj\.weight holds NaN",
        ),
        (lambda tensors: tensors.pop(NAME), f"lack {NAME}"),
        (lambda tensors: tensors.update({NAME: torch.zeros(3, 3)}), f"{NAME} has the shape"),
    ],
)
def test_bad_weights_are_named(change, message, tmp_path):
    rewrite(make_model(tmp_path), change)
    with pytest.raises(GsqflowError, match=message):
        check_replay(BlockModel(tmp_path, CPU))


def test_bad_files_are_named(tmp_path):
    make_model(tmp_path, shard="50KB")
    first, second = sorted(tmp_path.glob("*.safetensors"))[:2]
    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(GsqflowError, match=f"{first.name} is not a readable"):
        BlockModel(tmp_path, CPU)
    second.unlink()
    with pytest.raises(GsqflowError, match=f"{second.name} is missing"):
        BlockModel(tmp_path, CPU)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(GsqflowError, match="no usable tokenizer"):
        load_tokenizer(tmp_path)
