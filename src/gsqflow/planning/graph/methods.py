"""The methods that `quant.method` can name."""

from gsqflow.config.schema import Config
from gsqflow.planning.graph import gsq, littlebit
from gsqflow.planning.graph.method import Method

METHODS = {method.name: method for method in (gsq.METHOD, littlebit.METHOD)}


def method_of(config: Config) -> Method:
    return METHODS[config.quant.method]
