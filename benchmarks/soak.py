"""Kill real runs at random moments. Their bytes must not change, nor finished training be redone.

The models are tiny and random. Each kill is SIGKILL, to the run's process group or to the run
alone, and comes a random time after the run's first job has begun or, less often, before.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from gsqflow import display
from gsqflow.files import file_digest
from gsqflow.planning.graph.registry import STAGES

INPUTS = Path(__file__).parents[1] / "tests/support/inputs.tar.gz"
COMMON = {
    "device": "cpu",
    "threads": 1,
    "checkpoint_minutes": 0.001,
    "data": {"source": "calibration.jsonl", "sequences": 8, "held_out": 2, "length": 16},
    "eval": {"source": "evaluation.txt", "windows": 2, "length": 16},
    "gumbel": {"steps": 60},
}
TWO_BITS = {"quant": {"bits": 2, "group_size": 32}}
CONFIGS: dict[str, dict[str, Any]] = {
    "dense": {"model": "llama", "export": ["hf", "dense"], **TWO_BITS},
    "experts": {"model": "qwen3_moe", "experts": {"shards": 2}, **TWO_BITS},
    "distilling": {"model": "llama", "distill": {"steps": 60, "batch": 2}, **TWO_BITS},
    "gguf": {"model": "wide", "quant": {"format": "q2_k"}, "embedding": "q4_k"},
}
EARLY_SHARE = 0.1  # of the kills, which come while the run itself is starting


class Run:
    def __init__(self, folder: Path, config: dict[str, Any], name: str) -> None:
        self._folder, self._name, self.output = folder, name, folder / name
        (folder / f"{name}.yaml").write_text(json.dumps(COMMON | config | {"output": name}))

    def start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "gsqflow.cli", "run", f"{self._name}.yaml"]
        with self._log.open("w") as log:
            return subprocess.Popen(
                command,
                cwd=self._folder,
                env=os.environ | {"TMPDIR": str(self._folder / "tmp"), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        if process.wait():
            sys.exit(f"A run failed:\n{self._log.read_text()}")

    def wait_for_a_job(self, process: subprocess.Popen[bytes]) -> None:
        """The imports take longer than all of a tiny model's jobs, and nothing happens in them."""
        started = time.time()
        while process.poll() is None and not self._logs_since(started):
            time.sleep(0.02)

    def running_stage(self) -> str:
        for path in self.output.glob("logs/**/*.json"):
            with suppress(OSError):
                status = json.loads(path.read_text())
                if status["state"] == "running" and status["attempt"] == self._attempt:
                    return "tokenize" if "tokens" in path.parts else path.stem.partition("-")[0]
        return "between jobs"

    def records(self) -> dict[str, Any]:
        paths = (p for p in self.output.rglob("result.json") if ".work" not in p.parts)
        return {str(p.parent.relative_to(self.output)): json.loads(p.read_text()) for p in paths}

    def trained(self) -> dict[str, Any]:
        """A record says when, and in which attempt, its result was made."""
        return {name: r for name, r in self.records().items() if STAGES[r["stage"]].trains}

    def digests(self) -> dict[str, str]:
        """Of every result's files, and of the published ones."""
        own = (f"{name}/{file}" for name, r in self.records().items() for file in r["files"])
        published = (p for p in self.output.glob("model*/*") if p.name != "README.md")
        paths = [*(self.output / n for n in own), *published, *self.output.glob("*.gguf")]
        return {str(path.relative_to(self.output)): file_digest(path) for path in paths}

    @property
    def _log(self) -> Path:
        return self._folder / f"{self._name}.log"

    @property
    def _attempt(self) -> int:
        return json.loads((self.output / "manifest.json").read_text())["attempts"][-1]["number"]

    def _logs_since(self, moment: float) -> bool:
        return any(path.stat().st_mtime > moment for path in self.output.glob("logs/**/*.log"))


def kill(process: subprocess.Popen[bytes], whole_group: bool) -> bool:
    """Return whether it was still running. What survives the run alone is given time to end."""
    with suppress(psutil.Error, ProcessLookupError):
        others = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if whole_group else os.kill)(process.pid, signal.SIGKILL)
        process.wait()
        deadline = time.monotonic() + 60
        while any(map(_is_alive, others)) and time.monotonic() < deadline:
            time.sleep(0.05)
    return process.wait() == -signal.SIGKILL


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def soak(
    folder: Path, name: str, kills: int, source: random.Random, moments: Counter[str]
) -> list[int]:
    """Count the kills, the finished runs, those that differ, and the training that is redone."""
    whole, killed = (Run(folder, CONFIGS[name], f"{name}-{n}") for n in ("whole", "killed"))
    whole.wait_for_a_job(process := whole.start())
    started = time.monotonic()
    whole.finish(process)
    span, expected = time.monotonic() - started, whole.digests()
    done = runs = differing = redone = 0
    trained: dict[str, Any] = {}
    while done < kills or killed.output.exists():
        process, was_killed = killed.start(), False
        if done < kills:
            if is_early := source.random() < EARLY_SHARE:
                time.sleep(source.uniform(0, 3))
            else:
                killed.wait_for_a_job(process)
                time.sleep(source.uniform(0, span / 3))
            stage = "starting" if is_early else killed.running_stage()
            if was_killed := kill(process, whole_group=source.random() < 0.7):
                done += 1
                moments[stage] += 1
        if not was_killed:
            killed.finish(process)
        now = killed.trained()
        redone += sum(now.get(job) != record for job, record in trained.items())
        trained = now
        if not was_killed:
            runs, differing = runs + 1, differing + (killed.digests() != expected)
            shutil.rmtree(killed.output)
            trained = {}
    return [done, runs, differing, redone]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="shared evenly among the configs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    source, moments, failures = random.Random(options.seed), Counter[str](), 0
    table = display.table("config", "kills", "runs", "with other bytes", "training redone")
    with TemporaryDirectory() as name, tarfile.open(INPUTS) as archive:
        archive.extractall(folder := Path(name), filter="data")
        (folder / "tmp").mkdir()
        for config in CONFIGS:
            counts = soak(folder, config, options.kills // len(CONFIGS), source, moments)
            table.add_row(config, *map(str, counts))
            failures += sum(counts[2:])
            print(config, *counts, file=sys.stderr)
        left = [
            path.name for path in (folder / "tmp").iterdir() if "torchinductor" not in path.name
        ]
    display.console().print(table)
    print("Kills by stage:", ", ".join(f"{stage} {n}" for stage, n in moments.most_common()))
    print(f"Left in TMPDIR: {', '.join(left) or 'nothing'}")
    return 1 if failures or left else 0


if __name__ == "__main__":
    sys.exit(main())
