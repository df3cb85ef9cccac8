"""Metrics that explain activations and Hessians."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gsqflow.activations.hessian import OUTLIER_NORM

LOUDEST_CHANNELS = 3


def describe_activations(batches: Iterable[Tensor]) -> dict[str, Any]:
    lows, highs, norms, powers = [], [], [], []
    for batch in batches:
        lows.append(batch.min())
        highs.append(batch.max())
        norms.append(batch.norm(dim=-1).flatten())
        powers.append(batch.square().mean(1))
    norm, channels = torch.cat(norms), torch.cat(powers).mean(0).sqrt()
    loudest = channels.topk(min(LOUDEST_CHANNELS, len(channels)))
    return {
        "min": float(min(lows)),
        "max": float(max(highs)),
        "median_norm": float(norm.median()),
        "max_norm": float(norm.max()),
        "outlier_token_share": float((norm > OUTLIER_NORM * norm.median()).float().mean()),
        "median_channel_rms": float(channels.median()),
        "loudest_channels": loudest.indices.tolist(),
        "loudest_channel_rms": loudest.values.tolist(),
    }


def describe_hessian(hessian: Tensor, damping: float) -> dict[str, Any]:
    """A condition number is None where the matrix is singular."""
    eigenvalues = torch.linalg.eigvalsh(hessian.double()).clamp_min(0)
    low, high, total = float(eigenvalues[0]), float(eigenvalues[-1]), float(eigenvalues.sum())
    shift = damping * total / len(hessian)
    return {
        "width": len(hessian),
        "condition": high / low if low else None,
        "damped_condition": (high + shift) / (low + shift) if shift else None,
        # How many equally strong directions would spread the energy as widely.
        "effective_rank": total**2 / float(eigenvalues.square().sum()) if total else 0.0,
        "dead_inputs": int((hessian.diagonal() == 0).sum()),
    }
