"""The declaration of every stage. Each module goes with the rules of its name."""

from gsqflow.planning.graph import (
    allocation,
    base_file,
    baseline,
    distill,
    experts,
    factors,
    finish,
    layers,
    prepare,
    tables,
    train,
)
from gsqflow.planning.graph.stage import Stage

_MODULES = (
    *(train, base_file, prepare, allocation, tables, layers, experts, factors, distill),
    *(finish, baseline),
)
# In the order in which tables list them.
STAGES: dict[str, Stage] = {
    each.name: each
    for module in _MODULES
    for each in vars(module).values()
    if isinstance(each, Stage)
}
