"""Running one job, in one process or in several."""

import os

# torch reads this as it is imported, which in every process of a job is later than now. From 2.13
# on it would send some matmuls to Triton, and die on a node that has no C compiler.
PLAIN_TORCH = {"TORCH_DISABLE_NATIVE_JIT": "1"}
os.environ.update(PLAIN_TORCH)
# Asking whether there is a GPU must not initialize CUDA, which no fork survives.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
