"""llama.cpp's mixes of types, as llama-quantize 9222 makes them of a dense model. Free of torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Layers = Callable[[int, int], bool]  # given a layer's number and the number of layers


def _all(_layer: int, _count: int) -> bool:
    return True


def _first(number: int) -> Layers:
    return lambda layer, _: layer < number


def _first_of(parts: int) -> Layers:
    return lambda layer, count: layer < count // parts


def _middle(layer: int, count: int) -> bool:
    return count // 8 <= layer < 7 * count // 8


def _ends_and_every_third(layer: int, count: int) -> bool:
    return not _middle(layer, count) or (layer - count // 8) % 3 == 2


@dataclass(frozen=True)
class Mix:
    base: str
    # By the ending of a linear's name: other types, of which the first that holds is taken.
    linears: Mapping[str, list[tuple[Layers, str]]] = field(default_factory=dict)
    narrow_values: str | None = None  # v_proj's, where four or more heads share their values

    def type_of(self, linear: str, layer: int, count: int, narrow_values: bool) -> str:
        ending = linear.rpartition(".")[2]
        if ending == "v_proj" and narrow_values and self.narrow_values:
            return self.narrow_values
        fitting = (name for holds, name in self.linears.get(ending, ()) if holds(layer, count))
        return next(fitting, self.base)


def _other(name: str, layers: Layers, *endings: str) -> dict[str, list[tuple[Layers, str]]]:
    return {f"{ending}_proj": [(layers, name)] for ending in endings}


MIXES = {
    "iq2_m": Mix(
        "iq2_s",
        _other("iq3_s", _all, "v", "o") | _other("iq3_s", _first_of(8), "down"),
        narrow_values="q4_k",
    ),
    "q2_k_s": Mix("q2_k", _other("q4_k", _first_of(8), "down"), narrow_values="q4_k"),
    "iq3_xs": Mix(
        "iq3_s",
        _other("iq3_xxs", _all, "q", "k") | _other("iq3_xxs", _middle, "gate", "up"),
        narrow_values="q4_k",
    ),
    "iq3_m": Mix("iq3_s", _other("q4_k", _all, "v", "o") | _other("q4_k", _first_of(8), "down")),
    "q3_k_s": Mix("q3_k"),
    "q3_k_m": Mix(
        "q3_k",
        {
            "v_proj": [(_first(2), "q5_k"), (_all, "q4_k")],
            "o_proj": [(_all, "q4_k")],
            "down_proj": [(_first_of(16), "q5_k"), (_all, "q4_k")],
        },
    ),
    "q3_k_l": Mix("q3_k", _other("q5_k", _all, "v", "o", "down")),
    "q4_k_s": Mix("q4_k", _other("q5_k", _first(4), "v") | _other("q5_k", _first_of(8), "down")),
    "q4_k_m": Mix("q4_k", _other("q6_k", _ends_and_every_third, "v", "down")),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", _other("q6_k", _ends_and_every_third, "v", "down")),
}

# llama-quantize's types for the embedding and the head in a file that is named after one type,
# where those aren't that type and Q6_K.
_TABLES = {
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs"), ("q2_k", "q5_k")),
    **dict.fromkeys(("iq2_s", "iq3_xxs"), ("iq3_s", "q5_k")),
    "q8_0": ("q8_0", "q8_0"),
}


def table_types(name: str) -> tuple[str, str]:
    """Return the types of the embedding and of the head that go with a type or a mix."""
    base = MIXES[name].base if name in MIXES else name
    return _TABLES.get(base, (base, "q6_k"))
