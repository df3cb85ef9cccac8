"""float32 linears as 1x1 convolutions.

torch sends matmuls to MKL and convolutions to oneDNN, which is clearly faster on AMD processors.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

FEW_ROWS = 256
# With AVX-512, oneDNN wants other layouts for other numbers of rows. Converting a packed weight
# then takes up to 200 times as long as the product.
ONE_LAYOUT = torch.backends.cpu.get_cpu_capability() != "AVX512"
# With AVX2, one layout serves all multiples of this. Padding the rows to one changes no result.
ROW_MULTIPLE = 4
GEOMETRY = [0, 0], [1, 1], [1, 1], 1  # padding, stride, dilation, groups
_PACKED = WeakIdKeyDictionary()


def _as_image(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _as_rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])


def _times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`."""
    # On one thread, `conv2d` would hand so small a kernel back to MKL.
    kernel = right[:, :, None, None]
    return _as_rows(torch.mkldnn_convolution(_as_image(left), kernel, None, *GEOMETRY))


def _times_packed(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.T`, repacking a weight only once for as long as it lives."""
    if weight not in _PACKED:
        # The layout is chosen for a fixed shape, so that no earlier call decides the rounding.
        kernel, shape = weight[:, :, None, None], [1, weight.shape[1], FEW_ROWS, 1]
        _PACKED[weight] = torch.ops.mkldnn._reorder_convolution_weight(kernel, *GEOMETRY, shape)
    convolve = torch.ops.mkldnn._convolution_pointwise
    count = len(rows)
    if missing := -count % ROW_MULTIPLE:
        rows = nn.functional.pad(rows, (0, 0, 0, missing))
    image = convolve(_as_image(rows), _PACKED[weight], None, *GEOMETRY, "none", [], "")
    return _as_rows(image)[:count]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        # Detached, because autograd forbids changing a custom function's view in place.
        return _times_transposed(rows, weight).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        needs_grad_rows, needs_grad_weight = context.needs_input_grad
        # A convolution would need the weight transposed, and that copy can take the longer.
        return (
            gradient @ weight if needs_grad_rows else None,
            gradient.T @ rows if needs_grad_weight else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    # Generation and scoring meet the same frozen weights again and again, a few rows at a time.
    if len(rows) <= FEW_ROWS and not torch.is_grad_enabled():
        outputs = _times_packed(rows, weight) if ONE_LAYOUT else rows @ weight.T
    else:
        outputs = _Linear.apply(rows, weight)
    return (outputs if bias is None else outputs + bias).view(*inputs.shape[:-1], -1)


def _forward(module: nn.Linear, inputs: Tensor) -> Tensor:
    in_float32 = not torch.is_autocast_enabled("cpu")
    return (linear if in_float32 else nn.functional.linear)(inputs, module.weight, module.bias)


def speed_up_linears(model: nn.Module) -> None:
    # Elsewhere, as on Apple silicon, the matmul is the tuned one.
    if torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.forward = partial(_forward, module)  # type: ignore[method-assign]
