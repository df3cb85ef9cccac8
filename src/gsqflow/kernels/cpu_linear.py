"""float32 linears as 1x1 convolutions.

torch sends matmuls to MKL and convolutions to oneDNN, which is clearly faster on AMD processors.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

FEW_ROWS = 128


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`."""
    # A convolution repacks its kernel on every call, so with few rows those are the kernel.
    if len(left) < min(FEW_ROWS, len(right)):
        return _times_transposed(right, left).T.contiguous()
    image = left.contiguous().view(1, len(left), 1, -1).permute(0, 3, 1, 2)
    product = nn.functional.conv2d(image, right[:, :, None, None])
    return product.permute(0, 2, 3, 1).reshape(len(left), -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        # Detached, because autograd forbids changing a custom function's view in place.
        return _times_transposed(rows, weight).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        by_rows, by_weight = context.needs_input_grad
        return (
            _times_transposed(gradient, weight.T) if by_rows else None,
            gradient.T @ rows if by_weight else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight)
    return (outputs if bias is None else outputs + bias).view(*inputs.shape[:-1], -1)


def _forward(module: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)


def speed_up_linears(model: nn.Module) -> None:
    # Elsewhere, as on Apple silicon, the matmul is the tuned one.
    if torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.forward = partial(_forward, module)  # type: ignore[method-assign]
