"""mlx-lm's own quantizers at their best, and scores from mlx-lm's own models."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
from mlx import optimizers
from mlx_lm.quant import awq, dwq, dynamic_quant
from mlx_lm.utils import dequantize_model, quantize_model, save

BITS, GROUP, BATCH = 3, 64, 2
DWQ_EPOCHS = 4


def load(model: Path) -> tuple[Any, Any, dict[str, Any]]:
    """In float32, the only type for which MLX has a quick matmul on a CPU."""
    loaded, tokenizer, config = mlx_lm.load(str(model), return_config=True)
    loaded.set_dtype(mx.float32)
    return loaded, tokenizer, config


def log_probabilities(model: Path, windows: np.ndarray) -> list[torch.Tensor]:
    """Return the predictions in each window's second half, as llama-perplexity takes them."""
    dense = dequantize_model(load(model)[0])
    halves = (dense(mx.array(window[None]))[0, len(window) // 2 :] for window in windows)
    return [torch.from_numpy(np.array(half)).log_softmax(-1) for half in halves]


def converted(model: Path, target: Path, bits: int) -> None:
    mlx_lm.convert(str(model), str(target), quantize=True, q_bits=bits)


def _calibrated(
    quantize: Callable[..., dict[str, Any]], model: Path, target: Path, *arguments: Any
) -> None:
    mx.random.seed(0)
    loaded, tokenizer, config = load(model)
    config = quantize(loaded, config, *arguments)
    loaded.set_dtype(mx.bfloat16)
    save(target, model, loaded, tokenizer, config)


def by_awq(model: Path, target: Path, tokens: np.ndarray) -> None:
    """Its default gives the embedding 4 bits in groups of 32, so its folder is the largest."""

    def quantize(loaded: Any, config: dict[str, Any]) -> dict[str, Any]:
        settings = awq.AWQ_MODEL_CONFIGS[config["model_type"]]
        awq.awq_quantize(loaded, mx.array(tokens), settings, GROUP, BITS)
        return awq.update_config(loaded, config)

    _calibrated(quantize, model, target)


def by_sensitivity(model: Path, target: Path, tokens: np.ndarray, bits_per_weight: float) -> None:
    """`dynamic_quant`, which gives the most sensitive matrices a further bit."""

    def quantize(loaded: Any, config: dict[str, Any]) -> dict[str, Any]:
        choices = BITS, GROUP, BITS + 1, GROUP
        found = dict(dynamic_quant.estimate_sensitivities(loaded, mx.array(tokens), *choices))
        loaded.set_dtype(mx.bfloat16)
        least = dynamic_quant.estimate_threshold(loaded, found, bits_per_weight, *choices)

        def chosen(path: str, _: object) -> bool | dict[str, int]:
            return {"bits": BITS + 1, "group_size": GROUP} if found[path] > least else True

        return quantize_model(loaded, config, GROUP, BITS, quant_predicate=chosen)[1]

    _calibrated(quantize, model, target)


def by_dwq(model: Path, target: Path, tokens: np.ndarray, start: Path, rate: float) -> None:
    """Distill the scales and biases of the quantized model in `start`."""
    teacher, known = load(model)[0], dict[bytes, Any]()

    def targets(batch: Any, *_: object, **__: object) -> Any:
        if (key := np.array(batch).tobytes()) not in known:
            known[key] = teacher(batch)
        return known[key]

    def quantize(loaded: Any, config: dict[str, Any]) -> dict[str, Any]:
        windows = [(window.tolist(), 0) for window in tokens]
        optimizer = optimizers.Adam(learning_rate=rate, bias_correction=True)
        data = DWQ_EPOCHS * windows, windows[:BATCH]
        with patch.object(mx, "quantized_matmul", _dequantizing_matmul):
            dwq.dwq_quantize(
                loaded, targets, optimizer, *data, BATCH, len(tokens[0]), 0, mx.float32
            )
        return config

    _calibrated(quantize, start, target)


def _dequantizing_matmul(
    inputs: Any, words: Any, scales: Any, biases: Any, group_size: int, bits: int, **_: object
) -> Any:
    """The same product through BLAS, without which DWQ would take hours on a CPU."""
    ones = mx.ones(scales.shape)
    codes = mx.dequantize(words, ones, 0 * ones, group_size, bits).reshape(*scales.shape, -1)
    return inputs @ (codes * scales[..., None] + biases[..., None]).flatten(1).T
