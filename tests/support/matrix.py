"""The configs of matrix.yaml. As a script, it runs those that are named.

benchmarks/same_bytes.py runs this file on earlier commits too, so it imports only what they have.
"""

import gc
import sys
import tarfile
import traceback
from contextlib import chdir
from pathlib import Path

import torch
import yaml

import gsqflow
from gsqflow.config.variants import load_sweep
from gsqflow.store.output import survey_all
from support.direct import Direct
from support.project import CHECKOUT

HERE = Path(__file__).parent
INPUTS = HERE / "inputs.tar.gz"
MATRIX = yaml.safe_load((HERE / "matrix.yaml").read_text())


def merged(values, changes):
    """Merge one level deep. None takes a key out."""
    result = values | changes
    for key, section in changes.items():
        if isinstance(section, dict):
            both = values.get(key, {}) | section
            result[key] = {name: value for name, value in both.items() if value is not None}
    return {key: value for key, value in result.items() if value is not None}


CONFIGS = {name: merged(MATRIX["small"], entry) for name, entry in MATRIX["run"].items()}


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
        output = {"output": f"outputs/{self.name}"}
        self.config.write_text(yaml.safe_dump(values | output, sort_keys=False))
        return self

    def survey_all(self):
        with chdir(self.folder):
            return survey_all(load_sweep([self.config]))

    def survey(self):
        return self.survey_all()[self.variant]


def run(folder, name):
    torch.manual_seed(0)
    torch.set_flush_denormal(False)  # which an earlier config's job may have changed
    project = Named(folder, name).write(CONFIGS[name])
    if "variants" in CONFIGS[name]:
        (project.output / "variants").mkdir(parents=True)
        (project.output / "variants/.sweep").touch()  # as a run does, for them to share results
    for variant in CONFIGS[name].get("variants", [""]):
        Named(folder, name, variant).finish()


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
