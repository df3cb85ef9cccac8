"""Run a config on the simulated GPU, job by job in this one process.

PYTHONPATH=tests python -m support.simulated_cuda config/config.yaml --config 'max_layers: 2'
"""

import argparse
import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from support.simulated_cuda import install
from support.simulated_cuda.shim import Unavailable
from support.simulated_cuda.state import state


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m support.simulated_cuda")
    parser.add_argument("file", type=Path, help="a config without variants, for one GPU")
    parser.add_argument("--config", type=yaml.safe_load, default={}, help="YAML to merge into it")
    # The device is in no key, so a real run would take these results for its own.
    parser.add_argument("--output", default="results/simulated", help="replaces the config's")
    parser.add_argument("--kernels", choices=["plain", "triton"], default="plain")
    parser.add_argument("--until", help="the last job to run, such as layers/001/pack")
    return parser.parse_args()


@contextmanager
def print_job(name, _stage):
    started = time.monotonic()
    state.counts.clear()
    print(f"{name:32}", end="", flush=True)
    yield
    counts = ", ".join(f"{count:,} {kind}" for kind, count in state.counts.items())
    print(f"{time.monotonic() - started:7.1f} s  {counts or 'not on the device'}", flush=True)


def main():
    options = parse_arguments()
    try:
        install()
    except Unavailable as error:
        sys.exit(str(error))
    from support.direct import Direct
    from support.simulated_cuda import product

    cuda = {"kernels": options.kernels, "compile": False}
    forced = {"device": "cuda", "cuda": cuda, "output": options.output}
    values = product.read_config(options.file, options.config, forced)
    with TemporaryDirectory() as folder, product.around_each_job(print_job):
        project = Direct(Path.cwd())
        project.config, project.output = Path(folder) / "config.yaml", Path(options.output)
        project.config.write_text(yaml.safe_dump(values, sort_keys=False))
        product.download_model(project)
        run = project.finish(options.until)
    if not options.until:
        print(json.dumps(run.metrics, indent=2))


if __name__ == "__main__":
    main()
