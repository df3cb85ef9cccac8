"""A user's folder, driven through the real commands."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from support.forked import ForkedCommand
from support.tiny import make_jsonl, make_model, make_text

CHECKOUT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
OUTPUT = "out é (x); 'q'"  # a name that a shell would trip over
CONFIG = {
    "model": "model",
    "output": OUTPUT,
    "device": "cpu",
    "threads": 1,
    "keep_intermediates": True,  # which most tests look into
    "cpu_precision": "float32",  # whatever the processor, so that the oracles' tolerances hold
    "data": {"source": "calibration.jsonl", "sequences": 16, "length": 32},
    "quant": {"bits": 2, "group_size": 32},
    "gumbel": {"steps": 12, "batch": 4},
    "eval": {"source": "evaluation.txt", "windows": 4, "length": 48, "samples": False},
}
LEFT_OUT = object()  # takes a key out of one of its sections
NO_QUANT = {"quant": dict.fromkeys(CONFIG["quant"], LEFT_OUT)}
LAYER_STAGES = ("hessian", "gptq", "gumbel", "pack")
FINISH = {"export", "evaluate"}


def layer_jobs(layers, stages=LAYER_STAGES):
    return {f"layers/{layer:03d}/{stage}" for layer in layers for stage in stages}


def replay(layer):
    """The jobs that rebuild a layer's inputs."""
    return {"capture"} | layer_jobs(range(layer), ["propagate"])


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    assert files
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _stated(section):
    return {name: value for name, value in section.items() if value is not LEFT_OUT}


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config.yaml"
        self.output = folder / OUTPUT

    @classmethod
    def create(cls, folder, layers=3, **changes):
        make_model(folder / "model", layers=layers)
        make_jsonl(folder / "calibration.jsonl")
        (folder / "evaluation.txt").write_text(make_text("evaluation", 100))
        project = cls(folder)
        project.configure(**changes)
        return project

    def copy(self, folder):
        """Copy with fresh file times, as `cp -r` does."""
        shutil.copytree(self.folder, folder, copy_function=shutil.copy)
        return Project(folder)

    def configure(self, **changes):
        """Write CONFIG with `changes` merged into its sections."""
        values = CONFIG | {
            key: _stated(CONFIG.get(key, {}) | value) if isinstance(value, dict) else value
            for key, value in changes.items()
        }
        self.config.write_text(yaml.safe_dump(values, sort_keys=False))

    def start(self, *command, fault=None, forked=True, **environment):
        """Our own commands are forked, unless their imports must see another environment."""
        command = command or [BIN / "gsqflow", "run", self.config]
        faults = {
            "PYTHONPATH": f"{Path(__file__).parent / 'faults'}:{CHECKOUT / 'src'}",
            "TEST_FAULT": json.dumps(fault),
        }
        variables = os.environ | (faults if fault else {}) | environment
        if forked and not environment and command[0] in (BIN / "gsqflow", BIN / "snakemake"):
            return ForkedCommand(command, self.folder, variables)
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def call(self, *command, ok=True, **options):
        process = self.start(*command, **options)
        printed = process.communicate(timeout=900)[0]
        assert (process.returncode == 0) == ok, printed
        assert "Traceback" not in printed, printed
        return printed

    def gsqflow(self, command, *arguments, **options):
        return self.call(BIN / "gsqflow", command, self.config, *arguments, **options)

    def snakemake(self, *arguments, **options):
        workflow = ["--snakefile", CHECKOUT / "Snakefile", "--configfile", self.config]
        return self.call(BIN / "snakemake", *arguments, *workflow, **options)

    def run(self, *arguments, command="run", **options):
        """Run to the end, and return the names of the jobs that computed something."""
        before = len(self.attempts())
        self.printed = self.gsqflow(command, *arguments, **options)
        return {
            name
            for name, status in self.statuses().items()
            if status["attempt"] > before and status["state"] == "finished"
        }

    def statuses(self):
        logs = self.output / "logs"
        return {
            path.relative_to(logs).as_posix().removesuffix(".json"): json.loads(path.read_text())
            for path in logs.rglob("*.json")
        }

    def attempts(self):
        return (
            self.read("manifest.json")["attempts"]
            if (self.output / "manifest.json").exists()
            else []
        )

    def read(self, name):
        return json.loads((self.output / name).read_text())

    def trained_losses(self):
        """Where a layer keeps its GPTQ result, only these show what its training came to."""
        records = sorted(self.output.glob("layers/*/gumbel/result.json"))
        assert records
        return [json.loads(path.read_text())["figures"]["trained_loss"] for path in records]

    def export(self):
        """The card is left out: it follows from the scores too."""
        return {n: data for n, data in contents(self.output / "model").items() if n != "README.md"}
