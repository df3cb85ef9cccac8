"""The methods that `quant.method` can name."""

from gsqflow.config.schema import Config
from gsqflow.pipeline.methods import gsq, littlebit
from gsqflow.pipeline.methods.base import Method

METHODS = {method.name: method for method in (gsq.METHOD, littlebit.METHOD)}


def method_of(config: Config) -> Method:
    return METHODS[config.quant.method]
