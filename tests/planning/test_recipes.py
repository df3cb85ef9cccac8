"""The recipes in config/, planned for their models' published sizes."""

import pytest
from recipes import RECIPES, stand_in

from gsqflow.commands.plan import gather
from gsqflow.config.variants import load_sweep
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.cost.workload import CUDA_BYTES
from gsqflow.store.output import look_at
from gsqflow.store.survey import FOR_A_PLAN, survey

# The published counts of weights. Kimi's leaves out the vision tower.
WEIGHTS = {
    "llama-3.1-8b": 8.03e9,
    "llama-3.1-70b": 70.6e9,
    "qwen3-30b-a3b": 30.5e9,
    "kimi-k2.5": 1.026e12,
}


def test_every_recipe_is_covered():
    assert {path.stem for path in RECIPES.glob("*.yaml")} == {"config", "latent-thoughts", *WEIGHTS}


def test_the_recipe_for_latent_thoughts_plans_four_stages_in_each_mode(tmp_path, monkeypatch):
    monkeypatch.chdir(RECIPES.parent)
    sweep = load_sweep([RECIPES / "latent-thoughts.yaml"], {"output": str(tmp_path / "out")})
    plans = [survey(config, FOR_A_PLAN).plan for config in sweep.configs.values()]
    assert [sum(job.stage == "train" for job in plan.jobs.values()) for plan in plans] == [4] * 4
    assert [plan.spec.model.shape.latents for plan in plans] == [3, 0, 0, 0]


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_recipe_plans_its_model_and_loads_in_stock_transformers(name, tmp_path):
    plan = gather(look_at(stand_in(name, tmp_path)))
    assert plan["base_model_bytes"] / 2 == pytest.approx(WEIGHTS[name], rel=0.003)
    assert (plan["bits_per_weight"], plan["notice"]) == (2.125, None)
    assert plan["memory_bytes"] < 141e9


def test_a_shards_memory_falls_with_the_number_of_shards(tmp_path):
    few, many = (
        gather(look_at(stand_in("kimi-k2.5", tmp_path, experts={"shards": n}))) for n in (16, 32)
    )
    jobs = {row["stage"]: row["jobs"] for row in few["stages"]}
    assert (jobs["expert_gumbel"], jobs["route"], "gumbel" in jobs) == (60 * 16, 60, False)
    assert many["memory_bytes"] < min(0.55 * few["memory_bytes"], 80e9)


def test_each_process_of_a_team_adds_to_the_requests(tmp_path):
    def needs(gpus):
        plan = look_at(
            stand_in("llama-3.1-8b", tmp_path, gpus=gpus, include="mlp", device="cuda")
        ).plan
        estimates, job = Estimates(plan), plan.at(0, "gumbel")
        return estimates.host_memory_bytes(job), estimates.cache_bytes(job)

    (memory, cache), (team_memory, team_cache) = needs(1), needs(8)
    assert team_memory > memory + 7 * CUDA_BYTES
    assert team_cache == 8 * cache == 8 * (4096 + 32) * 4096 * (4096 + 256)
