"""Choosing the learning rate by short trials, since no rule by bits suits models of all sizes."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise


def choose_rate(rates: Sequence[float], trial: Callable[[float], float], start: float) -> float:
    """Return the first of the falling `rates` that beats both the start and the next one.

    `trial` gives the held-out loss after a few steps, and `start` is that before them.
    """
    loss_at = cache(trial)
    for rate, lower in pairwise(rates):
        if loss_at(rate) < start and loss_at(rate) <= loss_at(lower):
            return rate
    return rates[-1]
