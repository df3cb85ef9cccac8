"""Real sizes without arithmetic: a large tensor on the device has a shape and no values.

Small tensors stay real, so that code can branch on them and route tokens. Where one comes from a
hollow tensor, it gets made-up values. Memory and the operations of matmuls are counted.
"""

import math
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction

from support.simulated_cuda import arithmetic, tensor
from support.simulated_cuda.nested import flatten, map_nested
from support.simulated_cuda.state import HOPPER, state

aten = torch.ops.aten
MOST_REAL = 1 << 17  # values in a tensor
EMPTY = aten.empty.memory_format, aten.empty_strided.default
MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "_grouped_mm"}
WITHOUT_A_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
_layouts = {}  # of results, by an operation and the layouts of its arguments
_sizes = {}  # of the storages that are alive


def hollow_out(memory):
    """Make the device a hollow one of `memory` bytes."""
    HOPPER.total_memory = memory
    tensor.run_kernel = _compute
    tensor.DeviceTensor.untyped_storage = _storage
    InterpretedFunction.run = lambda *_, **__: state.counts.update(["launches"])
    torch.nn.functional.scaled_dot_product_attention = lambda *tensors, **_: _Attention.apply(
        *(each.bfloat16() if torch.is_autocast_enabled("cuda") else each for each in tensors[:3])
    )
    torch.cuda.mem_get_info = lambda *_: (memory - state.allocated, memory)


def _storage(own):
    storage = own.contents.untyped_storage()
    return SimpleNamespace(data_ptr=lambda: storage._cdata, nbytes=storage.nbytes)


class _Attention(torch.autograd.Function):
    """Keeps what flash attention keeps, and never the scores."""

    @staticmethod
    def forward(context, queries, keys, values):
        outputs = queries.new_empty(*queries.shape[:-1], values.shape[-1])
        context.save_for_backward(queries, keys, values, outputs)
        state.counts[f"operations in {queries.dtype}"] += 2 * queries.numel() * keys.shape[-2]
        return outputs

    @staticmethod
    def backward(context, _gradient):
        queries, keys, values, _ = context.saved_tensors
        state.counts[f"operations in {queries.dtype}"] += 5 * queries.numel() * keys.shape[-2]
        return tuple(map(torch.empty_like, (queries, keys, values)))


def _compute(operation, arguments, options, leaves_device):
    name = operation.overloadpacket.__name__
    given = [each for each in flatten((arguments, options)) if isinstance(each, torch.Tensor)]
    state.counts["launches"] += not operation.is_view and name not in WITHOUT_A_KERNEL
    if name in MATMULS:
        _count_matmul(name, given)
    if operation in EMPTY and math.prod(arguments[0]) > MOST_REAL:
        result = arithmetic.compute(operation, arguments, options | {"device": "meta"})
    elif operation in EMPTY:
        result = _made_up(name, arithmetic.compute(operation, arguments, options))
    elif not any(each.is_meta for each in given) and not _grows_large(operation, arguments, given):
        result = arithmetic.compute(operation, arguments, options)
        if not operation._schema.is_mutable and not leaves_device:
            result = map_nested(_hollow_if_large, result)
    elif operation._schema.is_mutable:
        outs = tuple(options[each.name] for each in operation._schema.arguments if each.is_out)
        return outs if len(outs) > 1 else (*outs, arguments[0])[0]
    else:
        result = _without_values(operation, name, arguments, options, leaves_device)
    if not leaves_device:
        map_nested(_count_memory, result)
    return result


def _grows_large(operation, arguments, given):
    if operation._schema.is_mutable:
        return False
    if operation is aten.new_zeros.default:
        return math.prod(arguments[1]) > MOST_REAL
    if torch.Tag.pointwise in operation.tags:
        return math.prod(np.broadcast_shapes(*(each.shape for each in given))) > MOST_REAL
    return any(each.numel() > MOST_REAL for each in given)


def _without_values(operation, name, arguments, options, leaves_device):
    first = arguments[0]
    if name == "_local_scalar_dense":
        return _made_up(name, torch.empty((), dtype=first.dtype)).item()
    if name == "topk":
        scores = torch.rand(first.shape, dtype=first.dtype)
        return arithmetic.compute(operation, (scores, *arguments[1:]), options)
    if name == "_grouped_mm":
        left, right, ends = arguments[0], arguments[1], [*arguments, options.get("offs")][2]
        shape = (len(left), right.shape[-1])
        return _filled(name, (len(ends), *shape) if right.ndim == 2 else shape, None, left.dtype)
    key = operation, repr(map_nested(_layout, (arguments, options)))
    if key not in _layouts:
        hollow = map_nested(_hollow, (arguments, options))
        on_meta = {"device": "meta"} if options.get("device") else {}
        found = arithmetic.compute(operation, hollow[0], hollow[1] | on_meta)
        _layouts[key] = map_nested(_layout, found)
    if leaves_device:  # untouched pages of the host's cost nothing
        layout = _layouts[key]
        # Zeros, since memory that was used before may read as NaN.
        zeros = np.zeros(max(1, math.prod(layout.shape)) * layout.dtype.itemsize, np.uint8)
        result = torch.from_numpy(zeros).view(layout.dtype)
        result = result[: math.prod(layout.shape)].view(layout.shape)
        return result if result.numel() > MOST_REAL else _made_up(name, result)
    return map_nested(
        lambda each: _filled(name, **vars(each)) if isinstance(each, SimpleNamespace) else each,
        _layouts[key],
    )


def _layout(value):
    if not isinstance(value, torch.Tensor):
        return value
    return SimpleNamespace(shape=tuple(value.shape), strides=value.stride(), dtype=value.dtype)


def _filled(name, shape, strides, dtype):
    device = "meta" if math.prod(shape) > MOST_REAL else "cpu"
    if strides is None or device == "cpu":
        result = torch.empty(shape, dtype=dtype, device=device)
    else:
        result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return result if result.is_meta else _made_up(name, result)


def _made_up(name, values):
    """Return values under which all is finite, and nothing has failed."""
    return values.fill_(1 if values.is_floating_point() or name == "all" else 0)


def _hollow(value):
    if not isinstance(value, torch.Tensor) or value.is_meta:
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _hollow_if_large(value):
    return (
        _hollow(value) if isinstance(value, torch.Tensor) and value.numel() > MOST_REAL else value
    )


def _count_matmul(name, given):
    left, right = given[:2] if name == "_grouped_mm" else given[-2:]
    state.counts[f"operations in {left.dtype}"] += 2 * left.numel() * right.shape[-1]


def _count_memory(value):
    if isinstance(value, torch.Tensor) and (key := value.untyped_storage()._cdata) not in _sizes:
        _sizes[key] = value.untyped_storage().nbytes()
        state.allocated += _sizes[key]
        state.peak = max(state.peak, state.allocated)
        weakref.finalize(value.untyped_storage(), _release, key)


def _release(key):
    state.allocated -= _sizes.pop(key)
