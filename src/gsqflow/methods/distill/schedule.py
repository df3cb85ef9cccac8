"""How distillation's rates move from step to step."""

from gsqflow.config.distill import Distill
from gsqflow.training.schedule import DECAYS


def rate_share(settings: Distill, step: int) -> float:
    """Return the share of the full rates. It would reach zero one step after the last."""
    warmup = settings.warmup or 0
    if step < warmup:
        return (step + 1) / (warmup + 1)
    taken, steps = step - warmup, settings.steps - warmup
    if settings.decay == "cosine_restarts":
        return DECAYS["cosine"](taken * settings.cycles % steps / steps)
    if settings.decay == "wsd":
        return min(1.0, (1 - taken / steps) / (1 - settings.stable_share))
    return DECAYS[settings.decay](taken / steps)
