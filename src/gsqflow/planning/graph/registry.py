"""The declaration of every stage."""

from gsqflow.planning.graph import (
    allocation,
    base_file,
    baseline,
    distill,
    experts,
    factors,
    finish,
    gsq,
    layers,
    preflight,
    tables,
    tasks,
    texts,
    train,
)
from gsqflow.planning.graph.stage import Stage

_IN_ORDER = (  # in which tables list them
    *(train.TRAIN_DATA, train.TRAIN, train.TRAINED, base_file.CONVERT, base_file.MATCH),
    *(preflight.PREFLIGHT, texts.CONVERSE, texts.TOKENIZE, allocation.MEASURE, allocation.ALLOCATE),
    *(tables.HEAD_HESSIAN, tables.EMBEDDING, tables.HEAD, layers.CAPTURE),
    *(gsq.HESSIAN, gsq.GPTQ, gsq.GUMBEL, layers.PACK, layers.PROPAGATE),
    *(experts.ROUTE, experts.EXPERT_GPTQ, experts.EXPERT_GUMBEL),
    *(factors.FACTORIZE, factors.FACTOR_TRAIN, distill.TEACHER, distill.DISTILL),
    *(finish.SCORE, finish.COMPARE, finish.EXPORT, finish.EVALUATE, tasks.TASK),
    *(baseline.IMATRIX, baseline.BASELINE),
)
STAGES: dict[str, Stage] = {stage.name: stage for stage in _IN_ORDER}
