"""The formula for the cost of each stage's jobs. A stage without one counts as free."""

from collections.abc import Callable

from gsqflow.planning.cost import final_costs, first_costs, layer_costs, whole_model_costs
from gsqflow.planning.cost.workload import Cost, Workload

FORMULAS: dict[str, Callable[[Workload], Cost]] = {
    "train_data": whole_model_costs.train_data_cost,
    "train": whole_model_costs.train_cost,
    "convert": first_costs.convert_cost,
    "match": first_costs.match_cost,
    "preflight": first_costs.preflight_cost,
    "converse": first_costs.converse_cost,
    "tokenize": first_costs.tokenize_cost,
    "measure": first_costs.measure_cost,
    "head_hessian": first_costs.head_hessian_cost,
    "embedding": first_costs.table_cost,
    "head": first_costs.table_cost,
    "capture": layer_costs.capture_cost,
    "hessian": layer_costs.hessian_cost,
    "gptq": layer_costs.gptq_cost,
    "gumbel": layer_costs.gumbel_cost,
    "pack": layer_costs.pack_cost,
    "propagate": layer_costs.propagate_cost,
    "route": layer_costs.route_cost,
    "expert_gptq": layer_costs.expert_gptq_cost,
    "expert_gumbel": layer_costs.gumbel_cost,
    "factorize": layer_costs.factorize_cost,
    "factor_train": layer_costs.factor_train_cost,
    "teacher": whole_model_costs.teacher_cost,
    "distill": whole_model_costs.distill_cost,
    "score": final_costs.scoring_cost,
    "compare": final_costs.compare_cost,
    "export": final_costs.export_cost,
    "evaluate": final_costs.evaluate_cost,
    "task": final_costs.task_cost,
    "imatrix": final_costs.imatrix_cost,
    "baseline": final_costs.baseline_cost,
}
