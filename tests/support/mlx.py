"""Stock mlx-lm, as the judge of an MLX export."""

import numpy as np
import torch

from support.needs import lacking


def mlx_modules():
    try:
        import mlx.core
        import mlx_lm
    except ImportError:
        lacking("mlx-lm isn't installed")
    return mlx.core, mlx_lm


def load_in_mlx(folder):
    mx, mlx_lm = mlx_modules()
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return model


def mlx_logits(folder, tokens):
    mx, _ = mlx_modules()
    return torch.from_numpy(np.array(load_in_mlx(folder)(mx.array(tokens.tolist()))))
