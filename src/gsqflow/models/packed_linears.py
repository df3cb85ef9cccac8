"""bfloat16 linears for writing text on a CPU, where every weight meets only a few rows at a time.

torch would rearrange a weight for oneDNN in every call, which can take longer than the product.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gsqflow.models.patching import forwarding

USUAL_ROWS = 48  # the layout is chosen for these, so that no call decides the rounding


@contextmanager
def packed_linears(linears: Iterable[nn.Module]) -> Iterator[None]:
    """Have these linears rearrange each weight once, for as long as that lives."""
    packed = WeakIdKeyDictionary()

    def forward(linear: nn.Linear, usual: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if not (inputs.is_cpu and torch.is_autocast_enabled("cpu")):
            return usual(inputs)
        if (weight := linear.weight) not in packed:
            packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), USUAL_ROWS)
        bias = None if linear.bias is None else linear.bias.bfloat16()
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return multiply(inputs.bfloat16().contiguous(), packed[weight], bias, "none", [], "")

    with ExitStack() as stack:
        if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            for module in linears:
                if type(module) is nn.Linear:
                    replaced = partial(forward, module, module.forward)
                    stack.enter_context(forwarding(module, replaced))
        yield
