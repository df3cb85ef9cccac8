"""What CUDA refuses and a CPU allows, and which operations make the host wait for the device."""

import warnings
from functools import cache

import torch

from support.simulated_cuda.nested import flatten
from support.simulated_cuda.state import state

COPIES = {"copy_", "_to_copy"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Like the pointwise operations, these take a number that comes as a tensor on the host.
TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", "floor_divide", *INDEXING}
# The host needs the result, or the result's size.
WAITING_TAGS = {"data_dependent_output", "dynamic_output_shape"}
WAIT_FOR_A_STATUS = {"_linalg_check_errors", "_linalg_svd", "_linalg_eigh"}


def wait(reason):
    """Act as CUDA does when the host waits for the device."""
    refuse_while_capturing(reason)
    if state.warns_of_waits:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def refuse_while_capturing(reason):
    if state.capturing:
        raise RuntimeError(f"operation not permitted when stream is capturing: {reason}")


@cache
def tags_of(operation):
    return frozenset(tag.name for tag in operation.tags)


def check(operation, arguments, options):
    name = operation.overloadpacket.__name__
    if name in COPIES:
        _check_copy(name, arguments, options)
        return
    if name in INDEXING:
        _check_indices(*arguments[:2])
        arguments = (arguments[0], *arguments[2:])
    elif _waits(operation, name, arguments, options):
        wait(name)
    for value in flatten((arguments, options)):
        if _is_on_host(value) and not _passes_as_number(value, operation, name, arguments, options):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu, in {operation}"
            )
        if isinstance(value, torch.Generator) and value._cdata not in state.generators:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and value.is_cpu


def _passes_as_number(tensor, operation, name, arguments, options):
    written = tensor is options.get("out") or (name.endswith("_") and tensor is arguments[0])
    takes_scalars = "pointwise" in tags_of(operation) or name in TAKE_HOST_SCALARS
    return tensor.ndim == 0 and takes_scalars and not written


def _check_copy(name, arguments, options):
    if name == "copy_":
        crosses, non_blocking = any(map(_is_on_host, arguments[:2])), any(arguments[2:])
    else:
        crosses = (options.get("device") or arguments[0].device).type == "cpu"
        non_blocking = options.get("non_blocking")
    if crosses:
        state.counts["uploads"] += name == "copy_" and arguments[0].is_cuda
        # CUDA can record a copy from pinned memory, but here no memory is known to be pinned.
        (refuse_while_capturing if non_blocking else wait)("a copy between host and device")


def _check_indices(indexed, indices):
    indices = [index for index in indices if index is not None]
    if indexed.is_cpu and any(index.is_cuda for index in indices):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    if any(index.is_cpu or index.dtype == torch.bool for index in indices):
        wait("indexing by a mask or from the host")


def _waits(operation, name, arguments, options):
    if name == "_grouped_mm":  # other types loop over the groups on the host
        return arguments[0].dtype != torch.bfloat16
    if name == "repeat_interleave":
        return options.get("output_size") is None
    return name in WAIT_FOR_A_STATUS or not WAITING_TAGS.isdisjoint(tags_of(operation))
