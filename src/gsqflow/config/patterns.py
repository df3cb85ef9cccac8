"""The patterns of `include` and `exclude`, matched against names such as `layers.3.mlp.up_proj`."""

import re
from fnmatch import fnmatchcase

REGEX = "re:"
# Other quantizers need these excluded, so their lists may be pasted here.
NEVER_QUANTIZED = re.compile(
    r"lm_head|embed|norm|router|gate(?!_)|vis(ion|ual)|audio|projector|mtp"
)


def normalized(pattern: str) -> str:
    """Drop what a name copied from a checkpoint has around that of a block's module."""
    if pattern.startswith(REGEX):
        try:
            re.compile(pattern.removeprefix(REGEX))
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern
    return re.sub(r"^(model\.|language_model\.)+|(\.weight|\.\*)+$", "", pattern.strip())


def full_name(layer: int, module: str) -> str:
    return f"layers.{layer}.{module}"


def matches(pattern: str, layer: int, module: str) -> bool:
    """A glob matches any run of whole parts of the name, so `mlp` takes in all that is below it."""
    name = full_name(layer, module)
    if pattern.startswith(REGEX):
        regex = pattern.removeprefix(REGEX)
        return any(re.search(regex, spelling) for spelling in (name, f"model.{name}"))
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def concerns(pattern: str, layer: int) -> bool:
    """Whether the pattern could match anything in the layer."""
    number = re.match(r"layers\.([^.*]+)(\.|$)", pattern)
    return number is None or fnmatchcase(str(layer), number[1])
