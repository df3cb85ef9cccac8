"""A simulated `cuda:0` for a CPU build of torch, on which the real CUDA branches run.

Its tensors say that they are on the GPU, so autograd and autocast treat them so, and compute on
the CPU. It refuses what CUDA refuses (rules.py) and replays graphs from a tape (graphs.py).

It can't show races between streams, pinned or exhausted memory, NCCL, compiled code, a GPU's
choice of kernels and their rounding, or speed. It can't be undone, so it needs its own process.
"""

import ctypes
import os
import sys

from support.simulated_cuda.shim import build_shim


def install():
    """Give this process the device, or raise `shim.Unavailable`."""
    if "torch" in sys.modules:
        raise RuntimeError("Install the simulated device first: torch looks for CUDA only once.")
    os.environ["TRITON_INTERPRET"] = "1"
    ctypes.CDLL(str(build_shim()), ctypes.RTLD_GLOBAL)

    # If it saw a GPU while being imported, it would look for packages that need a real one.
    import transformers.modeling_utils  # noqa: F401

    from support.simulated_cuda import runtime

    runtime.patch_torch()
    runtime.patch_triton()
