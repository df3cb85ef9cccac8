"""`target_bits`: a budget of code bits on the measured costs."""

from itertools import product

import pytest
import yaml
from support.direct import Direct
from support.families import FAMILIES, make_family

GROUPS = {
    "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj": ["self_attn.o_proj"],
    "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down_proj": ["mlp.down_proj"],
}


def allocate(project):
    """Run as far as the choice, and return allocation.yaml and the job's metrics."""
    project.finish("allocate")
    allocation = yaml.safe_load((project.output / "allocate/allocation.yaml").read_text())
    return allocation, project.read("allocate/result.json")["figures"]


def weights_in(model, layer, group):
    linears = map(model.model.layers[layer].get_submodule, GROUPS[group])
    return sum(linear.weight.numel() for linear in linears)


@pytest.mark.parametrize("target", [2, 2.5, 3.3, 9])
def test_the_choice_is_the_best_of_all_within_the_target(target, tmp_path):
    model = make_family(tmp_path / "model", "llama")
    project = Direct.around(tmp_path, target_bits=target)
    allocation, metrics = allocate(project)
    costs = project.read("measure/costs.json")["layers"]
    places = list(product(range(2), GROUPS))
    weights = [weights_in(model, *place) for place in places]

    def mean_bits(widths):
        return sum(bits * count for bits, count in zip(widths, weights, strict=True)) / sum(weights)

    def summed_kl(widths):
        return sum(
            costs[str(layer)][linear][str(bits)]
            for (layer, group), bits in zip(places, widths, strict=True)
            for linear in GROUPS[group]
        )

    fitting = [widths for widths in product((2, 3, 4), repeat=8) if mean_bits(widths) <= target]
    best = min(fitting, key=summed_kl)
    assert tuple(allocation["bits"][layer][group] for layer, group in places) == best
    assert metrics == pytest.approx({"mean_bits": mean_bits(best), "summed_kl": summed_kl(best)})


def test_bits_that_the_config_sets_are_kept_and_count_but_the_head_does_not(tmp_path):
    model = make_family(tmp_path / "model", "llama", num_hidden_layers=3, tie_word_embeddings=False)
    project = Direct.around(
        tmp_path,
        target_bits=3.2,
        head=8,
        include=["*", {"layers.0.self_attn.k_proj": 8}],
        exclude="layers.0.mlp.down_proj",
        allocation={1: {"mlp.down_proj": "ternary"}},
        layers={2: {"quant": {"bits": 3}}},
    )
    allocation, metrics = allocate(project)
    bits = allocation.pop("bits")
    assert allocation == {"format": 1}
    assert bits[0]["self_attn.qkv_proj"] == 8 and "mlp.down_proj" not in bits[0]
    assert bits[1]["mlp.down_proj"] == "ternary" and bits[2] == dict.fromkeys(GROUPS, 3)

    bits[1]["mlp.down_proj"] = 2  # as it is stored
    weights = {(n, group): weights_in(model, n, group) for n in bits for group in bits[n]}
    mean = sum(bits[n][group] * count for (n, group), count in weights.items())
    assert 3.1 < metrics["mean_bits"] == mean / sum(weights.values()) <= 3.2


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_measured_and_meets_its_target(family, tmp_path):
    make_family(tmp_path / "model", family)
    project = Direct.around(tmp_path, target_bits=3.2)
    allocation, metrics = allocate(project)
    assert 3.1 < metrics["mean_bits"] <= 3.2
    for layer, modules in project.read("measure/costs.json")["layers"].items():
        for module, costs in modules.items():
            assert costs["2"] > costs["3"] > costs["4"] > 0, (layer, module)
    entries = [entry for groups in allocation["bits"].values() for entry in groups.items()]
    routed = {bits for group, bits in entries if group.split(".")[-1] == "experts"}
    choices = project.survey().plan.choices.values()
    assert routed == {choice.experts.bits for choice in choices if choice.experts}
    assert len(routed) <= 1


def test_a_model_with_few_positions_and_a_projected_embedding_is_measured(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "opt", ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 32}, None))
    make_family(tmp_path / "model", "opt")
    _, metrics = allocate(Direct.around(tmp_path, target_bits=3.2))
    assert 3.1 < metrics["mean_bits"] <= 3.2
