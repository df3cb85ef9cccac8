import gc
import os
import sys
import tempfile

# Before anything imports the libraries that read them.
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "COLUMNS": "200"}
os.environ |= {"TRITON_INTERPRET": "1", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
os.environ["HF_HOME"] = (_CACHES := tempfile.TemporaryDirectory(prefix="gsqflow-tests-")).name

import pytest
import torch
from support.project import Project

from gsqflow.device import set_cpu_precision
from gsqflow.files import locked

collect_ignore = [] if sys.platform == "linux" else ["kernels"]  # as is Triton


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that the others run beside it."""
    items.sort(key=lambda item: item.path.name != "test_slurm.py")


def pytest_collection_finish():
    gc.freeze()  # as the fork server does, or each collection would walk all the imports


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    set_cpu_precision("float32")  # which an earlier test's job may have changed
    torch.set_flush_denormal(False)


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
