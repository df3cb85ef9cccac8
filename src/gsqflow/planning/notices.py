"""What loaders are known to lack, so that users hear of it before a run."""

from gsqflow import display
from gsqflow.config.text import TRAIN_EXAMPLES
from gsqflow.export.declarations import HF
from gsqflow.formats.widths import stored_bits
from gsqflow.planning.cost.sizes import Sizes
from gsqflow.planning.engines import vllm_refusals
from gsqflow.planning.graph.methods import method_of
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.resolve.gguf_plan import export_notices
from gsqflow.planning.resolve.padding import described
from gsqflow.planning.resolve.size_target import size_notices
from gsqflow.planning.resolve.table_choices import table_notices

# Their experts are stored as one tensor, for which transformers has no packed form.
FUSED_EXPERTS = ("granitemoe", "gemma4", "qwen3_vl_moe", "gpt_oss")
USUAL_MEMORY = 8e9
ROUTES = "Load it with `gsqflow.load`, or add `dense` to `export` for a dequantized copy."


def stock_loader_problem(plan: Plan) -> str | None:
    shape = plan.spec.model.shape
    meant_for_it = HF.name in plan.config.export and method_of(plan.config).stock_loaders_read_it
    if meant_for_it and shape.text_family == "gpt2":
        return "it can't unpack gpt2's linears, which are transposed"
    if not meant_for_it or not shape.experts:
        return None
    schemes = [plan.choices[n].experts if n in plan.choices else None for n in shape.experts.layers]
    if shape.text_family.startswith(FUSED_EXPERTS):
        return f"it can't unpack {shape.text_family}'s experts" if any(schemes) else None
    if not all(schemes):
        return "once anything is packed, it expects all routed experts to be"
    if len({(stored_bits(each.bits), each.group_size) for each in schemes if each}) > 1:
        return "it takes one layer's bits and group size for the experts of all"
    return None


def notices(plan: Plan) -> list[str]:
    config, shape = plan.config, plan.spec.model.shape
    found = [*plan.spec.fallbacks, *table_notices(config, shape), *export_notices(config, shape)]
    found += _factor_notices(plan) + vllm_refusals(plan)
    if rewriting := plan.spec.rewriting:
        found.append(
            "So that smaller types fit its rows, the model is rewritten into an equivalent one, "
            f"which pads {described(rewriting.widths)}. `rewrite: false` turns that off."
        )
    if sizes := plan.spec.size_range:
        found += size_notices(config, shape, sizes)
    if shape.latents:
        found.append(
            "This model answers after latent thoughts, which only `gsqflow.load` gives it. Stock "
            "transformers won't load it, and vLLM and llama.cpp would answer wrongly, so a "
            "GGUF file of it isn't released."
        )
    if shape.latents and not config.data.share_of(TRAIN_EXAMPLES):
        found.append(
            f"Calibration sees latent thoughts only in `train`'s `{TRAIN_EXAMPLES}`, and "
            "data.source has none."
        )
    if shape.latents and (config.eval.tasks or config.eval.replies):
        found.append("eval.tasks and eval.replies ask this model without its latent thoughts.")
    if problem := stock_loader_problem(plan):
        found.append(f"Stock transformers won't load this export: {problem}. {ROUTES}")
    has_tasks = any(job.stage == "task" for job in plan.jobs.values())
    local = has_tasks and not (config.eval.server and config.eval.base_server)
    if local and (needed := 4 * shape.weights) > USUAL_MEMORY:
        found.append(
            f"Tasks will hold the whole model: {display.size(needed)} on a GPU, and twice that on "
            "a CPU. If you lack that, name servers in eval.server and eval.base_server."
        )
    return found


def _factor_notices(plan: Plan) -> list[str]:
    if not plan.config.quant.is_factored:
        return []
    notices, bits = [], Sizes(plan).bits_per_weight
    if HF.name in plan.config.export:
        notices.append("Stock transformers can't load binary factors. `gsqflow.load` does.")
    if bits > 1.05 * float(plan.config.quant.bits):
        notices.append(
            f"With the least rank and kv_factor, these factors take {bits:.3f} bits a weight."
        )
    return notices
