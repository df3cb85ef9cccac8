"""The declaration of every stage. Each module goes with the rules of its name."""

from gsqflow.pipeline.stage import Stage
from gsqflow.pipeline.stages import (
    baseline,
    budget,
    distill,
    experts,
    factors,
    finish,
    gguf_base,
    layers,
    prepare,
    token_tables,
    train,
)

_MODULES = (
    *(train, gguf_base, prepare, budget, token_tables, layers, experts, factors, distill),
    *(finish, baseline),
)
# In the order in which tables list them.
STAGES: dict[str, Stage] = {
    each.name: each
    for module in _MODULES
    for each in vars(module).values()
    if isinstance(each, Stage)
}
