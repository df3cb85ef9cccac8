"""Computing an operation on the CPU, also where only CUDA has a good kernel for it."""

import torch

aten = torch.ops.aten
HOME = torch.device("cpu")  # where the device's values really are


def compute(operation, arguments, options):
    # Both have had their turn, on the device's tensors.
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowAutograd():
        if stand_in := STAND_INS.get(operation):
            return stand_in(operation, *arguments, **options)
        return operation(*arguments, **options)


def _matmul(operation, *tensors, **options):
    """Sum in float32 and round once, as a GPU does. Most CPUs are very slow in bfloat16."""
    types = {tensor.dtype for tensor in tensors}
    if not tensors[0].is_floating_point():
        raise NotImplementedError(f"CUDA has no {operation} for {tensors[0].dtype}")
    if types not in ({torch.bfloat16}, {torch.float16}):
        return operation(*tensors, **options)
    return operation(*(tensor.float() for tensor in tensors), **options).to(*types)


def _softmax(operation, values, dimension, half_to_float):
    return operation(values.float() if half_to_float else values, dimension, False)


def _softmax_backward(operation, gradient, output, dimension, input_type):
    return operation(gradient, output, dimension, gradient.dtype).to(input_type)


def _histogram(operation, values, *arguments, **options):
    """Only CUDA counts integers."""
    if values.is_floating_point():
        return operation(values, *arguments, **options)
    return operation(values.double(), *arguments, **options).to(values.dtype)


STAND_INS = {
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _matmul,
    aten.baddbmm.default: _matmul,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _softmax_backward,
    aten.histc.default: _histogram,
}
