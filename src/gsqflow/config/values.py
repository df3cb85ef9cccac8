"""The types of the config's values, which take them as people write them."""

import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)

from gsqflow import limits
from gsqflow.config.patterns import normalized
from gsqflow.formats.mixes import MIXES
from gsqflow.formats.table import MXFP4, TRAINABLE, UNQUANTIZED

GROUP_SIZES = (32, 64, 128)
LEAST_FACTOR_BITS = 0.1
ROW = "row"  # the group size for one scale a row
BPW = "bpw"  # the unit of a size in bits of the whole file for each weight of the model
BY_LAYER = ("layers", "formats", "allocation", "bits", "types")
_SIZE = r"(?P<number>(\d[\d_]*\.?\d*|\.\d+)(e\+?\d{1,2})?)\s*(?P<unit>[kmgt]i?b?|b)?"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _digits(value: Any) -> Any:
    """Values from `--config` arrive as text, which pydantic won't match to an integer choice."""
    _not_boolean(value)  # true would pass for 1
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _number(value: Any) -> Any:
    try:
        number = float(_not_boolean(value))
    except (TypeError, ValueError, OverflowError):
        return _digits(value)
    return int(number) if number.is_integer() else number


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _bytes(value: Any) -> int:
    """pydantic would read `3,5GB` as 3 bytes, and `4.1GB` as a byte too few."""
    if found := re.fullmatch(_SIZE, str(value).strip().lower()):
        number, unit = Fraction(found["number"].replace("_", "")), found["unit"]
        if unit or number.denominator == 1:
            return int(number * _UNITS[(unit or "").removesuffix("b")])
    raise ValueError("expected a size such as 80MB, 3.5GB or 4GiB")


def _bits_per_weight(value: str) -> str:
    """Spell it in one way, since it names a folder."""
    found = re.fullmatch(rf"(\d{{1,2}}(\.\d{{0,6}})?|\.\d{{1,6}})\s*{BPW}", value.strip().lower())
    if not found or not Decimal(found[1]):
        raise ValueError("expected bits for each weight, such as 3.2bpw")
    return f"{Decimal(found[1]).normalize():f}{BPW}"


def _expanded(path: str) -> str:
    if re.search(r"[\0-\x1f]", path):
        raise ValueError("holds a line break or another control character")
    expanded = os.path.expandvars(os.path.expanduser(path))  # noqa: PTH111 (keeps "./")
    if "$" in expanded:
        raise ValueError("names an environment variable that isn't set")
    return expanded


def as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def by_name(value: Any) -> Any:
    """Read a list whose entries each have a `name` as the mapping that it stands for."""
    if not isinstance(value, list):
        return value or {}
    named = [each for each in value if isinstance(each, Mapping) and "name" in each]
    if any(isinstance(each["name"], bool) for each in named):  # from a caller's own YAML
        raise ValueError("put quotes around a name such as `on` or `off`")
    entries = {str(each["name"]): {k: v for k, v in each.items() if k != "name"} for each in named}
    if len(entries) < len(value):
        raise ValueError("each entry of the list needs a `name` of its own")
    return entries


def merged(
    base: Mapping[Any, Any], changes: Mapping[Any, Any], by_layer: bool = False
) -> dict[str, Any]:
    """Merge deeply. Keys become text, and layer 7 and layer "007" are one layer."""
    result = dict(base)
    for key, value in changes.items():
        name = re.sub(r"^0+(?=\d+$)", "", str(key)) if by_layer else str(key)
        if isinstance(value, Mapping):
            below = result.get(name)
            value = merged(below if isinstance(below, Mapping) else {}, value, name in BY_LAYER)
        result[name] = value
    return result


def as_entries(name: str, amount: str) -> Callable[[Any], Any]:
    """Return a reader of entries, which may be shortened to `NAME` or to `NAME: AMOUNT`."""

    def spelled_out(entry: Any) -> list[Any]:
        if isinstance(entry, str):
            return [{name: entry}]
        if isinstance(entry, Mapping) and name not in entry and amount not in entry:
            return [{name: key, amount: value} for key, value in entry.items()]
        return [entry]

    def read(value: Any) -> Any:
        entries = [value] if isinstance(value, Mapping) else as_list(value)
        if not isinstance(entries, list):
            return value
        return [each for entry in entries for each in spelled_out(entry)]

    return read


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, value: Any) -> Any:
        """A section whose keys are all commented out reads as null."""
        return {} if value is None else value


Count = Annotated[int, Field(ge=1, le=limits.COUNT), BeforeValidator(_not_boolean)]
Index = Annotated[int, Field(ge=0, le=limits.COUNT), BeforeValidator(_not_boolean)]
Length = Annotated[int, Field(ge=16, le=limits.COUNT)]  # of a window
Seed = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Steps = Annotated[int, Field(ge=0, le=limits.STEPS), BeforeValidator(_not_boolean)]
Batch = Annotated[int, Field(ge=1, le=limits.BATCH), BeforeValidator(_not_boolean)]
Processes = Annotated[int, Field(ge=1, le=limits.PROCESSES), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0, le=limits.COUNT), BeforeValidator(_not_boolean)]
NotNegative = Annotated[float, Field(ge=0, le=limits.COUNT), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Location = Annotated[str, Field(min_length=1), AfterValidator(_expanded)]
Bits = Annotated[Literal[1, "ternary", 2, 3, 4, 5, 6, 8], BeforeValidator(_digits)]
BitsOrFraction = Annotated[
    Bits | Annotated[float, Field(ge=LEAST_FACTOR_BITS, lt=1)], BeforeValidator(_number)
]
OneOrTwo = Annotated[Literal[1, 2], BeforeValidator(_digits)]
WholeBits = Annotated[Literal[2, 3, 4, 5, 6, 8], BeforeValidator(_digits)]
WholeGroupSize = Annotated[Literal[32, 64, 128], BeforeValidator(_digits)]
# Bits with a group size of their own, such as 3g64.
GroupedBits = Annotated[str, Field(pattern=r"^[234568]g(32|64|128)$")]
GroupSize = Annotated[Literal[32, 64, 128, "row"], BeforeValidator(_digits)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(normalized)]
Size = Annotated[ByteSize, Field(gt=0, le=limits.BYTES), BeforeValidator(_bytes)]
SizeOrBpw = Size | Annotated[str, AfterValidator(_bits_per_weight)]
if TYPE_CHECKING:
    QuantizedType = str
    TypeName = str
    LayerType = str
    FormatName = str
else:
    QuantizedType = Annotated[Literal[*TRAINABLE], BeforeValidator(_lower)]
    TypeName = Annotated[Literal[*TRAINABLE, *UNQUANTIZED], BeforeValidator(_lower)]
    LayerType = Annotated[Literal[*TRAINABLE, *UNQUANTIZED, MXFP4], BeforeValidator(_lower)]
    FormatName = Annotated[Literal[*TRAINABLE, *UNQUANTIZED, *MIXES], BeforeValidator(_lower)]
TypeOrBits = TypeName | WholeBits | GroupedBits


def grouped_bits(bits: float | str, group_size: int | str) -> str:
    return f"{bits}g{group_size}"


def bits_and_groups(choice: float | str) -> dict[str, Any]:
    """Return the keys of `quant` that bits stand for, with or without a group size."""
    if found := re.fullmatch(r"(\d)g(\d+)", str(choice)):
        return {"bits": int(found[1]), "group_size": int(found[2])}
    return {"bits": choice}
