"""Hold llama-server's own report of its memory against the budget of a run with `fit`.

    python benchmarks/fit_memory.py OUTPUT

It exits 1 if the report is over the budget, or more than 10% under it.
"""

import argparse
import re
import socket
import subprocess
import sys
from pathlib import Path

import gsqflow

BUFFER = re.compile(r"(\S+) +(model|KV|RS|output|compute) buffer size = +([\d.]+) MiB")
LEAST_SHARE = 0.9


def reported_memory(model: Path, context: int) -> dict[str, int]:
    """Start llama-server on loopback, and return the bytes of the buffers that it logs, by kind."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # These flags change no buffer. Without `--fit off`, a dry run would log each of them too.
    flags = f"--host 127.0.0.1 --port {port} --threads 1 --no-warmup --fit off --verbosity 4"
    command = ["llama-server", "--model", str(model), "--ctx-size", str(context), *flags.split()]
    sizes = dict.fromkeys(("model", "KV", "RS", "output", "compute"), 0)
    lines = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, errors="replace") as server:
        assert server.stderr
        try:
            for line in server.stderr:
                lines.append(line)
                if found := BUFFER.search(line):
                    sizes[found[2]] += round(float(found[3]) * 2**20)
                if "initializing slots" in line:  # which follows the last buffer
                    return sizes
        finally:
            server.kill()
    raise RuntimeError("".join(["llama-server didn't load the file:\n", *lines[-10:]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="The folder of a finished run with `fit`.")
    output = parser.parse_args().output
    if not (fit := gsqflow.open_run(output).config.fit):
        parser.error(f"{output} wasn't sized by `fit`.")
    sizes = reported_memory(output / "model.gguf", fit.context)
    for kind, size in sizes.items():
        print(f"{kind:8} {size:15,}")
    share = sum(sizes.values()) / fit.memory
    print(f"{'in all':8} {sum(sizes.values()):15,}, which is {share:.1%} of {int(fit.memory):,}")
    sys.exit(0 if LEAST_SHARE <= share <= 1 else 1)


if __name__ == "__main__":
    main()
