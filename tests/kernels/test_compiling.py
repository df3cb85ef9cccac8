import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.project import CHECKOUT

from gsqflow.errors import GsqflowError
from gsqflow.training import triton_support as choice


@pytest.mark.parametrize("architecture", [80, 90, pytest.param("gfx942", marks=pytest.mark.long)])
def test_every_kernel_compiles_for_a_gpu_and_adds_nothing_atomically(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "support.compile_kernels", str(architecture)]
    done = subprocess.run(
        command, cwd=CHECKOUT / "tests", env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    names = ["sample_kernel", "update_kernel"] * 2 + ["update_kernel"]
    names += ["scale_kernel", "column_kernel"] * 2
    names += ["sample_kernel", "update_kernel"] * 3 + ["update_kernel"] + ["minima_kernel"] * 2
    names += ["search_kernel"] * 3 + ["trials_kernel"] * 2 + ["column_kernel"]
    assert [each["name"] for each in kernels] == names
    for each in kernels:
        assert each["target"].removeprefix("sm_").startswith(str(architecture))
        assert each["bytes"] and not each["atomic"]


def test_torch_is_told_to_compile_nothing_itself_before_a_job_imports_it(monkeypatch):
    """Every process of a job is a module of `gsqflow.jobs`, which Python imports first."""
    name = "TORCH_DISABLE_NATIVE_JIT"
    monkeypatch.delenv(name, raising=False)
    script = f"import gsqflow.jobs, os, sys; print(os.getenv('{name}'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"1", b"False"]
    if (native := Path(torch.__file__).with_name("_native")).exists():
        assert name in (native / "common_utils.py").read_text()


def test_without_triton_a_gpu_takes_the_plain_path_with_a_notice(monkeypatch, caplog):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setenv("CC", "cc")
    assert choice.uses_triton("auto", gpu) and not choice.uses_triton("plain", gpu)
    assert not choice.uses_triton("auto", torch.device("cpu")) and not caplog.text
    monkeypatch.setattr(choice, "find_spec", lambda _: None)
    assert not choice.uses_triton("auto", gpu)
    assert "plain PyTorch path is used, because Triton isn't installed" in caplog.text
    with pytest.raises(GsqflowError, match="Triton isn't installed"):
        choice.uses_triton("triton", gpu)
