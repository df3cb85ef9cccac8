"""The patterns of `include` and `exclude`, matched against names such as `layers.3.mlp.up_proj`."""

import math
import re
from fnmatch import fnmatchcase
from functools import cache

import regex

from gsqflow import limits
from gsqflow.errors import GsqflowError

REGEX = "re:"
LONG_NAME = "model.layers.100" + 4 * ".block_sparse_moe.shared_experts.down_proj"
TOO_SLOW = "takes too long to match: avoid a repeat within a repeat, as in (.*)*"
# Other quantizers need these excluded, so their lists may be pasted here.
NEVER_QUANTIZED = re.compile(
    r"lm_head|embed|norm|router|gate(?!_)|vis(ion|ual)|audio|projector|mtp"
)
_compiled = cache(regex.compile)  # the package's own cache is smaller than a list of all tensors


def normalized(pattern: str) -> str:
    """Drop what a name copied from a checkpoint has around that of a block's module."""
    if len(pattern) > limits.PATTERN_CHARACTERS:
        raise ValueError(f"may have {limits.PATTERN_CHARACTERS:,} characters at most")
    if pattern.startswith(REGEX):
        _check_expression(pattern.removeprefix(REGEX))
        return pattern
    return re.sub(r"^(model\.|language_model\.)+|(\.weight|\.\*)+$", "", pattern.strip())


def _check_expression(expression: str) -> None:
    """Unlike `re`, the `regex` package can give up on a match. It spells out counted repeats."""
    counts = re.findall(r"\{(\d+)", expression)
    if math.prod(max(1, int(count)) for count in counts) > limits.PATTERN_REPEATS:
        raise ValueError(f"repeats something more than {limits.PATTERN_REPEATS:,} times")
    try:
        regex.search(expression, LONG_NAME, timeout=limits.PATTERN_SECONDS)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    except TimeoutError:
        raise ValueError(TOO_SLOW) from None


def full_name(layer: int, module: str) -> str:
    return f"layers.{layer}.{module}"


def matches(pattern: str, layer: int, module: str) -> bool:
    """A glob matches any run of whole parts of the name, so `mlp` takes in all that is below it."""
    name = full_name(layer, module)
    if pattern.startswith(REGEX):
        expression = pattern.removeprefix(REGEX)
        return searches(expression, name) or searches(expression, f"model.{name}")
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def searches(expression: str, name: str) -> bool:
    """Whether a regular expression matches anywhere in the name."""
    try:
        return bool(_compiled(expression).search(name, timeout=limits.PATTERN_SECONDS))
    except TimeoutError:
        raise GsqflowError(f"The pattern `{expression}` {TOO_SLOW}.") from None


def concerns(pattern: str, layer: int) -> bool:
    """Whether the pattern could match anything in the layer."""
    number = re.match(r"layers\.([^.*]+)(\.|$)", pattern)
    return number is None or fnmatchcase(str(layer), number[1])
