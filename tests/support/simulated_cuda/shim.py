"""Compiling shim.cpp against the installed torch, without importing torch."""

import hashlib
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCE = Path(__file__).with_name("shim.cpp")
CACHE = SOURCE.with_name("__pycache__")


class Unavailable(Exception):
    """This machine can't simulate the device."""


def build_shim():
    """Return the library, which is compiled once for each torch and each state of the source."""
    torch_folder = Path(find_spec("torch").origin).parent
    libraries = torch_folder / "lib"
    if sys.platform != "linux" or not find_spec("triton"):
        raise Unavailable("the simulated GPU needs Linux and Triton")
    # Even with no GPU present, such a build has taken the place that the shim registers for.
    if any((libraries / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        raise Unavailable("the simulated GPU needs a CPU build of torch, and this one is for GPUs")

    options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder / 'include'}"]
    options += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    digest = hashlib.sha256(SOURCE.read_bytes() + repr(options).encode()).hexdigest()
    library = CACHE / f"shim-{version('torch')}-{digest[:16]}.so"
    if not library.exists():
        _compile(options, library)
    return library


def _compile(options, library):
    if not shutil.which("g++"):
        raise Unavailable("the simulated GPU needs g++")
    CACHE.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=CACHE) as folder:  # so that nobody loads half a file
        partial = Path(folder) / library.name
        command = ["g++", SOURCE, *options, "-o", partial]
        compiler = subprocess.run(command, capture_output=True, text=True)
        if compiler.returncode:
            raise Unavailable(
                f"the simulated GPU doesn't compile for torch {version('torch')}:\n"
                f"{compiler.stderr[-2000:]}"
            )
        partial.replace(library)
