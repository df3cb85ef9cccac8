import json
import random
from itertools import product

import pytest
from support.tiny import SIZES

from gsqflow.config.allocation_file import read_allocation, write_allocation
from gsqflow.config.schema import Chosen, Config
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TRAINABLE
from gsqflow.methods.allocation.choice import cheapest_choice
from gsqflow.planning.notices import stock_loader_problem
from gsqflow.store.survey import FOR_A_PLAN, survey

SPARSE = {"model_type": "qwen3_moe", "num_experts": 32, "moe_intermediate_size": 64}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(model=None, **changes):
        values = SIZES | {"model_type": "llama", "num_hidden_layers": 3, "intermediate_size": 128}
        (tmp_path / "config.json").write_text(json.dumps(values | (model or {})))
        text = {"length": 64}
        config = {"model": ".", "output": "out", "data": text, "eval": text} | changes
        return survey(Config.model_validate(config), FOR_A_PLAN).plan

    return plan


def test_the_knapsack_matches_brute_force():
    source = random.Random(0)
    for _ in range(300):
        # Whole costs make ties, and a wider option isn't always cheaper.
        cost = source.choice([source.random, lambda: source.randint(0, 3)])
        items = [
            [(weights * bits, cost()) for bits in source.sample([2, 3, 4], source.randint(1, 3))]
            for weights in source.choices([1, 3, 7, 10**11], k=source.randint(1, 6))
        ]
        totals = [tuple(map(sum, zip(*picked, strict=True))) for picked in product(*items)]
        budget = source.choice(totals)[0] - source.randint(0, 1)
        fitting = [total for size, total in totals if size <= budget]
        if fitting:
            choices = cheapest_choice(items, budget)
            picked = [options[n] for options, n in zip(items, choices, strict=True)]
            size, total = map(sum, zip(*picked, strict=True))
            assert size <= budget and total == pytest.approx(min(fitting))


def test_an_allocation_reads_back_as_it_was_written(tmp_path):
    source, path = random.Random(0), tmp_path / "a.yaml"
    for _ in range(20):
        table = {
            layer: {name: source.choice([1, "ternary", 2, 3, 4]) for name in ("a.b", "experts")}
            for layer in source.sample(range(130), 4)
        }
        notes = {(n, name): "1: 2" for n in table for name in table[n]}
        write_allocation(path, Chosen(bits=table), notes, for_size=False)
        assert read_allocation(path).bits == table and "format: 1" in path.read_text()
        types = {n: {name: source.choice(TRAINABLE) for name in own} for n, own in table.items()}
        chosen = Chosen(types=types, head=source.choice(["q6_k", 8]))
        write_allocation(path, chosen, notes | {(None, "head"): "3"}, for_size=True)
        assert read_allocation(path).model_dump(exclude={"format"}) == chosen.model_dump()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_bits": 1.9}, "the least that this config allows is 2\\."),
        ({"target_bits": 2.2, "include": {"*": 2, "mlp": 3}}, "allows is 2.667"),
        ({"allocation": {0: {"self_attn.q_proj": 2}}}, "no group self_attn.q_proj.*qkv_proj"),
        ({"allocation": {3: {"mlp.down_proj": 2}}}, "the layers are 0 to 2"),
        ({"allocation": "missing.yaml"}, "Can't read missing.yaml"),
        ({"allocation": "config.json"}, "not a valid allocation: format"),
        ({"gumbel": {"warmup": 40}}, "takes all 40 steps"),
        ({"gumbel": {"batch": 8, "noise_batch": 1}, "gpus": 2}, "parts of 1"),
    ],
)
def test_what_cannot_work_is_refused_at_planning(plan, changes, message):
    with pytest.raises(GsqflowError, match=message):
        plan(**changes)


@pytest.mark.parametrize(("target", "bits"), [(2.5, 2), (3, 3), (4, 4)])
def test_the_experts_of_all_layers_get_one_width(plan, target, bits):
    planned = plan(SPARSE, target_bits=target)
    assert [choice.experts.bits for choice in planned.choices.values()] == [bits] * 3
    assert not stock_loader_problem(planned)


def test_another_target_reuses_the_measurement_and_an_edit_spares_earlier_layers(plan):
    def changed(first, second):
        jobs = [job for job in second.jobs.values() if not job.makes_activations]
        return {job.name for job in jobs if job.key != first.jobs[job.name].key}

    names = changed(plan(target_bits=2.5), plan(target_bits=3))
    assert {"allocate", "layers/000/gptq", "export"} <= names
    assert "measure" in plan(target_bits=3).jobs.keys() - names
    before, after = (
        plan(allocation={0: {"mlp.down_proj": 2}, 2: {"mlp.down_proj": n}}) for n in (2, 4)
    )
    assert {name for name in changed(before, after) if "layers" in name} == {
        f"layers/002/{stage}" for stage in ("hessian", "gptq", "gumbel", "pack")
    }
