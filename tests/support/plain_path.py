from unittest.mock import patch

from gsqflow.formats import compiled


def without_cpu_kernels():
    """Have the CPU take the plain path, as a GPU without Triton does."""
    return patch.object(compiled, "import_module", lambda _: None)
