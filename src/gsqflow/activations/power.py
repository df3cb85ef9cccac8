"""How loud tokens and channels are."""

from torch import Tensor

EPSILON = 1e-12


def token_power(states: Tensor) -> Tensor:
    return states.square().mean(-1, keepdim=True).clamp_min(EPSILON)


def channel_power(states: Tensor) -> Tensor:
    """Return each sequence's mean square by channel, with all its tokens equally loud."""
    return (states.square() / token_power(states)).mean(1)
