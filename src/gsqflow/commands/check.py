"""`gsqflow check`: whether this machine computes rightly, and how quickly."""

import getpass
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from gsqflow import display, machine
from gsqflow.commands.check_runs import RUNS, prepare
from gsqflow.commands.measuring import measure_here
from gsqflow.config.defaults import Values
from gsqflow.config.loading import validated, with_changes
from gsqflow.config.schema import Config
from gsqflow.config.writing import write_values
from gsqflow.device import choose_device
from gsqflow.errors import GsqflowError
from gsqflow.files import replacing
from gsqflow.jobs.gpu_check import check_device
from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.graph.registry import STAGES
from gsqflow.store.output import look_at_all

# Those that say how to compute. The tiny runs take no others.
KEYS = ("device", "threads", "cpu_precision", "cuda", "gpus", "hardware")
PACKAGES = ("gsqflow", "torch", "triton", "transformers", "numba", "snakemake")
QUOTED_LINES = 15  # of a failed run


@dataclass(frozen=True)
class Finding:
    title: str
    passed: bool
    text: str


def check(changes: Values, report: Path) -> bool:
    """Print each finding, write them all into the report, and tell whether all have passed."""
    if others := changes.keys() - set(KEYS):
        raise GsqflowError(f"`check` takes only {', '.join(KEYS)}, and not {others.pop()}.")
    config, console = validated({"model": "none"} | changes, "--config"), display.console()
    if report.is_dir() or not report.parent.is_dir():
        raise GsqflowError(f"--report must name a file in a folder that exists; got {report}.")
    findings = []
    with TemporaryDirectory(prefix="gsqflow-check-") as name:
        for title, step in _steps(config, changes, Path(name)):
            findings.append(finding := _attempt(title, step, Path(name)))
            verdict, style = ("ok", "") if finding.passed else ("FAILED", "red")
            console.print(f"{title}: {verdict}. {finding.text}", style=style)
    with replacing(report) as partial_report:
        partial_report.write_text(report_text(findings), "utf-8")
    console.print(f"The report is in {report}. It holds no paths, so you can attach it to a bug.")
    return all(finding.passed for finding in findings)


def _steps(
    config: Config, changes: Values, folder: Path
) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "Machine", _machine
    yield "Speed", partial(_speed, config)
    yield "Kernels", partial(_kernels, config)
    done: set[str] = set()
    for name, values in RUNS.items():
        values = with_changes(values, changes)
        yield f"A tiny run ({name})", partial(_run, name, values, folder, done)
    yield "Stages", partial(_stages, done)


def _attempt(title: str, step: Callable[[], str], folder: Path) -> Finding:
    try:
        passed, text = True, step()
    except Exception as error:  # whatever goes wrong is what the report is for
        passed, text = False, str(error) if isinstance(error, GsqflowError) else repr(error)
    return Finding(title, passed, without_paths(text, folder))


def _machine() -> str:
    gpu, count = machine.first_gpu(), len(machine.visible_gpus())
    installed = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    versions = ", ".join(f"{name} {installed.get(name, 'missing')}" for name in PACKAGES)
    gpus = f"{count} x {gpu.name} with {display.size(gpu.memory)}" if gpu else "no GPU"
    toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    return (
        f"{platform.system()} on {platform.machine()}, {machine.cores()} cores "
        f"({torch.backends.cpu.get_cpu_capability()}), {display.size(machine.host_memory())} of "
        f"memory, {gpus}. Python {platform.python_version()}, {versions}; torch has {toolkit}."
    )


def _speed(config: Config) -> str:
    speed, here = measure_here(config), Machine.here(config)
    device = "the GPU" if here.on_gpu else f"{here.threads} of the CPU's threads"
    return (
        f"Matmuls on {device} run at {speed.flops / 1e12:.3g} TFLOP/s in the layers' type, and "
        f"{speed.float32_flops / 1e12:.3g} in float32. `gsqflow plan` now goes by that."
    )


def _kernels(config: Config) -> str:
    errors = check_device(choose_device(config.device), config.cuda.kernels)
    listed = ", ".join(f"{name} {error:.2%}" for name, error in errors.items())
    return f"They differ from plain PyTorch by: {listed}."


def _run(name: str, values: Values, folder: Path, done: set[str]) -> str:
    """Run as a user would, and add the stages that have finished to `done`."""
    prepare(values, folder)
    write_values(file := folder / f"{name}.yaml", values | {"output": name}, "gsqflow check")
    command = [sys.executable, "-P", "-m", "gsqflow.cli", "run", file.name]
    started = time.monotonic()
    run = subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if run.returncode:
        raise GsqflowError("\n".join(["It ended with:", *run.stdout.splitlines()[-QUOTED_LINES:]]))
    works = look_at_all(folder / name, False, None).values()
    usages = {job: usage for work in works for job, usage in work.usages().items()}
    done.update(job.stage for job in usages)
    devices = sorted({usage.device for usage in usages.values()})
    seconds = time.monotonic() - started
    return f"{len(usages)} jobs took {seconds:.0f} s, on {' and '.join(devices)}."


def _stages(done: set[str]) -> str:
    others = ", ".join(stage for stage in STAGES if stage not in done)
    return f"{len(done)} have run. These weren't tried: {others}."


def without_paths(text: str, folder: Path) -> str:
    """Leave of each path its last name, and nothing of the user's or the machine's name."""
    roots = {str(path) for path in (folder, Path.home(), Path.cwd(), Path(sys.prefix))} - {"/"}
    for root in sorted(roots, key=len, reverse=True):  # which may hold spaces
        text = text.replace(root, "/...")
    text = re.sub(r"(?<![\w.])/(?:[^\s/'\"]+/)+", ".../", text)
    for name in filter(None, (getpass.getuser(), platform.node())):
        text = re.sub(rf"\b{re.escape(name)}\b", "...", text)
    return text


def report_text(findings: list[Finding]) -> str:
    lines = ["# gsqflow check", ""]
    for finding in findings:
        first, *quoted = finding.text.splitlines() or [""]
        lines.append(f"- **{finding.title}:** {'ok' if finding.passed else 'FAILED'}. {first}")
        lines += ["", *(f"      {line}" for line in quoted), ""] if quoted else []
    return "\n".join(lines) + "\n"
