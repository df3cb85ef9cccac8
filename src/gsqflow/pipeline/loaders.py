"""What loaders are known to misread or to lack, so that users hear of it before a run."""

from gsqflow import display
from gsqflow.formats.widths import stored_bits
from gsqflow.pipeline.gguf_plan import gguf_notices
from gsqflow.pipeline.plan import Plan
from gsqflow.pipeline.sizes import Sizes

# Their experts are stored as one tensor, for which transformers has no packed form.
FUSED_EXPERTS = ("granitemoe", "gemma4", "qwen3_vl_moe")
USUAL_MEMORY = 8e9
ROUTES = "Load it with `gsqflow.load`, or add `dense` to `export` for a dequantized copy."


def stock_loader_problem(plan: Plan) -> str | None:
    shape = plan.spec.model.shape
    if "hf" not in plan.config.export or not shape.experts:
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
    found = gguf_notices(plan.config, plan.spec.model.shape)
    if plan.config.quant.is_factored and "hf" in plan.config.export:
        found.append("Stock transformers can't load binary factors. `gsqflow.load` does.")
    elif problem := stock_loader_problem(plan):
        found.append(
            f"Stock transformers can misread this export without an error: {problem}. {ROUTES}"
        )
    quant = plan.config.quant
    if quant.is_factored and (bits := Sizes(plan).bits_per_weight) > 1.05 * float(quant.bits):
        found.append(
            f"With the least rank and kv_factor, these factors take {bits:.3f} bits a weight."
        )
    local = any(job.stage == "task" and job.uses_gpu for job in plan.jobs.values())
    if local and (needed := 4 * Sizes(plan).model_weights) > USUAL_MEMORY:
        found.append(
            f"Tasks will hold the whole model: {display.size(needed)} on a GPU, and twice that on "
            "a CPU. If you lack that, name servers in eval.server and eval.base_server."
        )
    return found
