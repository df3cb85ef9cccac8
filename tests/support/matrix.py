"""The configs of matrix.yaml: their keys, and as a script their runs.

benchmarks/same_bytes.py runs this file on earlier commits too, so it imports only what they have.
"""

import gc
import sys
import tarfile
import tomllib
import traceback
from contextlib import chdir
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import torch
import yaml

import gsqflow
from gsqflow.config.schema import Config
from gsqflow.config.variants import load_sweep
from gsqflow.store.output import survey_all
from support.direct import Direct
from support.project import CHECKOUT

HERE = Path(__file__).parent
INPUTS, KEYS = HERE / "inputs.tar.gz", HERE / "keys.json"
# The defaults of an output that the release began. The release itself had no such key.
AS_RELEASED = {"edition": 2} if "edition" in Config.model_fields else {}
MATRIX = yaml.safe_load((HERE / "matrix.yaml").read_text())


def merged(values, changes):
    """Merge one level deep. None takes a key out of its section."""
    result = values | changes
    for key, section in changes.items():
        if isinstance(section, dict):
            both = values.get(key, {}) | section
            result[key] = {name: value for name, value in both.items() if value is not None}
    return result


CONFIGS = {name: merged(MATRIX["small"], own) for name, own in MATRIX["run"].items()}
CONFIGS |= MATRIX["planned"]


def unpack(archive, folder):
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    return folder


class Named(Direct):
    """One of the configs that share a folder: NAME.yaml, which writes into outputs/NAME."""

    def __init__(self, folder, name, variant=""):
        super().__init__(folder)
        self.name, self.variant = name, variant
        self.config, self.output = folder / f"{name}.yaml", folder / "outputs" / name
        if variant:
            self.output = self.output / "variants" / variant

    def write(self, values):
        own = {"output": f"outputs/{self.name}"}
        self.config.write_text(yaml.safe_dump(values | own, sort_keys=False))
        return self

    def survey_all(self):
        with chdir(self.folder):
            return survey_all(load_sweep([self.config]))

    def survey(self):
        return self.survey_all()[self.variant]


def planned_keys(folder, name):
    """Return each job's key by name, given a folder with the inputs."""
    works = Named(folder, name).write(AS_RELEASED | CONFIGS[name]).survey_all()
    return {
        f"variants/{variant}/{job.name}" if variant else job.name: job.key
        for variant, work in works.items()
        for job in work.plan.jobs.values()
    }


def run(folder, name):
    torch.manual_seed(0)
    torch.set_flush_denormal(False)  # which an earlier config's job may have changed
    project = Named(folder, name).write(AS_RELEASED | CONFIGS[name])
    if "variants" in CONFIGS[name]:
        (project.output / "variants").mkdir(parents=True)
        (project.output / "variants/.sweep").touch()  # as a run does, for them to share results
    for variant in CONFIGS[name].get("variants", [""]):
        Named(folder, name, variant).finish()
    write_cards(project)


def write_cards(project):
    """Call `gsqflow report` in this process, wherever this commit has its command."""
    scripts = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["scripts"]
    with chdir(project.folder), patch("sys.argv", ["gsqflow", "report", project.config.name]):
        try:
            resolve_name(scripts["gsqflow"])()
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"`gsqflow report` ended with {end.code}") from end


def main(folder, names):
    """Leave NAME.ok or NAME.failed for each config. One that kills the process has the latter."""
    assert Path(gsqflow.__file__).is_relative_to(CHECKOUT), f"{gsqflow} isn't from {CHECKOUT}"
    torch.set_num_threads(1)
    unpack(INPUTS, folder)
    for name in names:
        gc.freeze()  # or each collection in a job would walk all the imports
        failed = folder / f"{name}.failed"
        failed.write_text(f"The process died. See {folder / 'printed.txt'}\n")
        try:
            run(folder, name)
        except Exception:
            failed.write_text(traceback.format_exc())
        else:
            failed.rename(folder / f"{name}.ok").write_text("")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
