"""What the projects in format-3.tar.gz are: one finished, and the others killed in training."""

from typing import NamedTuple

STEPS, SAVED = 6, 3  # of each training job, and of those the steps in the checkpoint


class Stop(NamedTuple):
    job: str  # that has the checkpoint
    stage: str
    layer: int | None = None
    shard: int | None = None


STOPS = {
    "gumbel": Stop("layers/001/gumbel", "gumbel", 1),
    "gumbel-paper": Stop("layers/000/gumbel", "gumbel", 0),
    "expert_gumbel": Stop("layers/000/expert_gumbel-001", "expert_gumbel", 0, 1),
    "factor_train": Stop("layers/001/factor_train", "factor_train", 1),
    "distill-scales": Stop("distill", "distill"),
    "distill-codes": Stop("distill", "distill"),
}


def training_losses(run, stop):
    frame = run.distillation() if stop.stage == "distill" else run.losses(stop.layer, stop.shard)
    return frame["loss"].dropna().tolist()
