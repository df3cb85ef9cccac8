"""The declaration of every stage."""

from gsqflow.planning.graph import (
    allocation,
    base_file,
    baseline,
    capture,
    distill,
    experts,
    factors,
    finish,
    fisher,
    gsq,
    layers,
    preflight,
    rewrite,
    tables,
    tasks,
    texts,
    train,
)
from gsqflow.planning.graph.stage import Stage

_MODULES = (
    *(train, base_file, preflight, texts, rewrite, fisher, allocation, tables, capture),
    *(gsq, layers, experts, factors, distill, finish, tasks, baseline),
)
# In the order in which tables list them.
STAGES: dict[str, Stage] = {
    value.name: value
    for module in _MODULES
    for value in vars(module).values()
    if isinstance(value, Stage)
}
CONSUMERS = {stage.consumer for stage in STAGES.values() if stage.consumer}
