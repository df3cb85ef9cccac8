"""A tensor that says it is on `cuda:0`, and the way of every operation on it."""

from functools import partial

import torch
from torch.utils._mode_utils import no_dispatch

from support.simulated_cuda import rules
from support.simulated_cuda.arithmetic import HOME, compute
from support.simulated_cuda.graphs import launch
from support.simulated_cuda.nested import flatten, map_nested
from support.simulated_cuda.state import state

DEVICE = torch.device("cuda", 0)
ANY_SIZE = 1 << 50  # of a storage that is never allocated, so that any later shape fits it


class DeviceTensor(torch.Tensor):
    """It has only a shape. The values are in `contents`, an ordinary tensor of the same layout."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, contents):
        layout = contents.shape, contents.stride(), contents.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=contents.dtype, device=DEVICE, storage_size=ANY_SIZE
        )
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, _types, arguments=(), options=None):
        return dispatch(operation, *arguments, **(options or {}))

    # The rest are the methods that don't go through the dispatcher.

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.contents = other.contents.detach()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def untyped_storage(self):
        return self.contents.untyped_storage()

    def data_ptr(self):
        return self.contents.data_ptr()

    def record_stream(self, _stream):
        state.counts["tensors passed between streams"] += 1

    def pin_memory(self):
        raise RuntimeError("only dense CPU tensors can be pinned")

    def __repr__(self):
        return f"DeviceTensor({self.contents})"

    def __format__(self, specification):
        return repr(self) if self.ndim else format(self.item(), specification)


def dispatch(operation, /, *arguments, **options):
    rules.check(operation, arguments, options)
    state.counts["operations"] += 1
    if operation.overloadpacket.__name__ in ("mm", "addmm"):
        state.counts[f"matmuls in {arguments[-1].dtype}"] += 1

    leaves_device = (options.get("device") or DEVICE).type != "cuda"
    options.pop("pin_memory", None)
    bare = map_nested(unwrap, arguments), map_nested(unwrap, options)
    if operation.is_view or "inplace_view" in rules.tags_of(operation):
        result = compute(operation, *bare)  # no kernel, so nothing for a graph to record
    else:
        result = run_kernel(operation, *bare, leaves_device)

    if leaves_device:
        return result
    given = flatten((arguments, options)) if operation._schema.is_mutable else ()
    return map_nested(partial(_wrap, given), result)


def run_kernel(operation, arguments, options, _leaves_device):
    return launch(partial(compute, operation), arguments, options)


def unwrap(value):
    if isinstance(value, DeviceTensor):
        return value.contents
    if isinstance(value, torch.device) and value.type == "cuda":
        return HOME
    if state.capturing and isinstance(value, torch.Tensor):
        return value.clone()  # a number from the host, which a graph keeps for ever
    return value


def _wrap(given, value):
    """Put a result on the device. An operation in place returns the tensor that it was given."""
    if not isinstance(value, torch.Tensor):
        return value
    for tensor in given:
        if tensor is value:
            return tensor
        if isinstance(tensor, DeviceTensor) and tensor.contents is value:
            _follow_layout(tensor)
            return tensor
    return DeviceTensor(value)


def _follow_layout(tensor):
    layout = tensor.contents.shape, tensor.contents.stride(), tensor.contents.storage_offset()
    if layout != (tensor.shape, tensor.stride(), tensor.storage_offset()):
        # Meta's kernel changes the layout and touches no memory.
        with no_dispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
            torch.ops.aten.as_strided_(tensor, *layout)
