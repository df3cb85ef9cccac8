"""Changes with which a run fits its machine. Each is planned before it is offered."""

from collections.abc import Callable, Sequence
from functools import reduce

from gsqflow.config.defaults import EFFORTS, Values
from gsqflow.config.loading import with_changes
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.store.verdict import Problem

LEAST_GAIN = 0.01  # of the excess, for a change to count as helping


def savings(config: Config) -> list[Values]:
    """Return the changes that keep the amount of text and training, the most harmless first."""
    shards, distills = config.experts.shards, bool(config.distill.steps)
    changes: list[tuple[object, Values]] = [
        (config.keep_intermediates, {"keep_intermediates": False}),
        (config.keep_activations, {"keep_activations": False}),
        (shards, {"experts": {"shards": 2 * (shards or 0)}}),
        (distills and config.distill.teacher == "live", {"distill": {"teacher": "cached"}}),
        (config.gumbel.state != "bfloat16", {"gumbel": {"state": "bfloat16"}}),
        (config.activation_type != "int8", {"activation_type": "int8"}),
        (distills, {"distill": False}),
        (config.rewrite, {"rewrite": False}),
    ]
    return [change for applies, change in changes if applies]


def cuts(config: Config) -> list[Values]:
    """Return the changes that give up text or training, the mildest first."""
    lower = list(EFFORTS)[: list(EFFORTS).index(config.effort)] if config.effort else []
    efforts = ({"effort": effort} for effort in reversed(lower))
    sequences = ({"sequences": max(1, config.data.sequences // share)} for share in (2, 4, 16))
    texts = [*sequences, {"length": max(32, config.data.length // 2)}]
    return [*efforts, *({"data": text} for text in texts), {"gumbel": {"steps": 0}}]


def fitting_changes(
    problems: list[Problem], options: Sequence[Values], plan: Callable[[Values], list[Problem]]
) -> Values | None:
    """Return those of the options with which `plan` finds no problems, and without which it does.

    They are tried in their order, and None says that all together don't suffice.
    """

    def excess_with(changes: list[Values]) -> float:
        try:
            return sum(problem.excess for problem in plan(reduce(with_changes, changes, {})))
        except GsqflowError:  # the config can't take this change
            return float("inf")

    taken: list[Values] = []
    excess = sum(problem.excess for problem in problems)
    for option in options:
        if excess and (less := excess_with([*taken, option])) < (1 - LEAST_GAIN) * excess:
            taken, excess = [*taken, option], less
    if excess:
        return None
    for option in taken[-2::-1]:  # the last one may have made earlier ones needless
        if not excess_with(others := [each for each in taken if each is not option]):
            taken = others
    return reduce(with_changes, taken)
