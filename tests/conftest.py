import gc
import os
import sys
import tempfile
from dataclasses import replace

# Before anything imports the libraries that read them.
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "COLUMNS": "200"}
os.environ |= {"TRITON_INTERPRET": "1", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
# As the fork server has them, for the processes that run the tests.
os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
os.environ["GSQFLOW_MEASURE"] = "0"  # so that no plan depends on how busy the machine is
os.environ["HF_HOME"] = (_CACHES := tempfile.TemporaryDirectory(prefix="gsqflow-tests-")).name

import pytest
import torch
from support.project import Project

from gsqflow.device import set_cpu_precision
from gsqflow.files import locked
from gsqflow.gguf import pinned_converter

# No test downloads the converter by accident.
pinned_converter.PIN = replace(pinned_converter.PIN, url="file:///no/network/in/tests")
gc.set_threshold(50_000)  # the many small tensors of tiny models would set off a collection often
collect_ignore = [] if sys.platform == "linux" else ["kernels"]  # as is Triton


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that the others run beside it."""
    items.sort(key=lambda item: item.path.name != "test_slurm.py")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    set_cpu_precision("float32")  # which an earlier test's job may have changed
    torch.set_flush_denormal(False)
    gc.freeze()  # or each collection in a job would walk all that earlier tests imported


@pytest.fixture(scope="session")
def baseline(tmp_path_factory, worker_id):
    """One uninterrupted run, shared by all test processes. Don't change it."""
    shared = tmp_path_factory.getbasetemp()
    folder = (shared if worker_id == "master" else shared.parent) / "baseline"
    project, printed = Project(folder), folder / "printed.txt"
    with locked(folder.with_suffix(".lock")):
        if not printed.exists():
            printed.write_text(Project.create(folder).snakemake("--cores", "1", forked=False))
    project.printed = printed.read_text()
    return project


@pytest.fixture
def finished(baseline, tmp_path):
    """A copy of the baseline to change."""
    return baseline.copy(tmp_path / "copy")
