"""Run the configs of tests/support/matrix.yaml with an earlier commit and with this checkout, and
name every result that differs. Bytes depend on the processor, so both run on this machine."""

import argparse
import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

CHECKOUT = Path(__file__).resolve().parents[1]
SUPPORT = CHECKOUT / "tests/support"
MATRIX = yaml.safe_load((SUPPORT / "matrix.yaml").read_text())
RELEASE = "2e2020c"
FIELDS = ("key", "settings", "inputs", "figures", "warnings")
LIBRARIES = ("torch", "transformers", "tokenizers", "compressed-tensors", "numpy", "gguf", "zarr")


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True)
    if done.returncode:
        sys.exit(f"git {' '.join(arguments)}: {done.stderr.decode().strip()}")
    return done.stdout


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "no file"


def circumstances() -> str:
    """Name all that decides the bytes, besides the commit and a config's own entry."""
    versions = [metadata.version(name) for name in LIBRARIES]
    files = [digest(SUPPORT / name) for name in ("inputs.tar.gz", "matrix.py")]
    facts = [platform.node(), sys.version, versions, files, MATRIX["small"]]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]


def is_cached(folder: Path, name: str) -> bool:
    entry = folder / f"{name}.entry"
    same = entry.exists() and entry.read_text() == json.dumps(MATRIX["run"][name])
    return same and (folder / f"{name}.ok").exists()


def run(source: Path, folder: Path, names: list[str]) -> None:
    """Run the configs that `folder` lacks. They share a process, as imports take the longest."""
    waiting = [name for name in names if not is_cached(folder, name)]
    print(f"{source}: {len(waiting)} to run, {len(names) - len(waiting)} cached", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    for name in waiting:
        shutil.rmtree(folder / "outputs" / name, ignore_errors=True)
        for ending in ("ok", "failed"):
            (folder / f"{name}.{ending}").unlink(missing_ok=True)
        (folder / f"{name}.entry").write_text(json.dumps(MATRIX["run"][name]))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(source / "src"), str(source / "tests")]),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "hub"),
    }
    printed = folder / "printed.txt"
    printed.write_text("")
    while waiting:  # again only if a config has killed the process
        # -P keeps the script's folder off the path, so that `support` is that of `source`.
        command = [sys.executable, "-P", str(SUPPORT / "matrix.py"), str(folder), *waiting]
        with printed.open("a") as log:
            subprocess.run(command, env=environment, stdout=log, stderr=log)
        begun = {path.stem for path in folder.iterdir() if path.suffix in (".ok", ".failed")}
        if waiting[0] not in begun:
            sys.exit(f"{printed.read_text()}\nThe code in {source} can't start.")
        waiting = [name for name in waiting if name not in begun]


def results(output: Path) -> dict[str, Any]:
    """Return the digests of files and the records' fields, by path."""
    found: dict[str, Any] = {}
    for path in output.rglob("result.json"):
        record, place = json.loads(path.read_text()), path.parent.relative_to(output)
        # As text, in which NaN equals itself and 1 is not 1.0.
        found |= {
            f"{place / path.name}: {field}": json.dumps(record.get(field), sort_keys=True)
            for field in FIELDS
        }
        found |= {str(place / name): digest(path.parent / name) for name in record["files"]}
    for card in output.rglob("README.md"):
        # It names an edition that is no longer the newest, and its last line is its own digest.
        lines = card.read_text().splitlines()[:-1]
        found[str(card.relative_to(output))] = [line for line in lines if line != "edition: 2"]
    return found


def compare(old: Path, new: Path, name: str) -> bool:
    crashes = [path for each in (old, new) if (path := each / f"{name}.failed").exists()]
    for path in crashes:
        print(f"{name}: crashed with the {'old' if path.parent == old else 'new'} code")
        print(path.read_text())
    if crashes:
        return False
    before, after = (results(folder / "outputs" / name) for folder in (old, new))
    if not before:
        print(f"{name}: no results in {old}")
        return False
    differing = sorted(n for n in before.keys() | after.keys() if before.get(n) != after.get(n))
    print(f"{name}: {f'{len(differing)} differ' if differing else 'the same'}, of {len(before)}")
    for place in differing:
        if place not in before or place not in after:
            print(f"  {place} (only {'old' if place in before else 'new'})")
        elif place.endswith(("settings", "figures", "warnings")):
            print(f"  {place}\n    old {before[place][:400]}\n    new {after[place][:400]}")
        else:
            print(f"  {place}")
    return not differing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASE)
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="DIR",
        help="reuse the commit's outputs from here, and leave this checkout's in DIR/checkout",
    )
    parser.add_argument("--only", nargs="+", choices=list(MATRIX["run"]), metavar="NAME")
    options = parser.parse_args()
    names = list(dict.fromkeys(options.only or MATRIX["run"]))
    commit = git("rev-parse", "--verify", f"{options.commit}^{{commit}}").decode().strip()

    with TemporaryDirectory() as scratch:
        source = Path(scratch).resolve() / commit[:7]
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
            archive.extractall(source, filter="data")
        root = (options.cache or Path(scratch)).resolve()
        old, new = root / f"{commit[:7]}-{circumstances()}", root / "checkout"
        if (new / "printed.txt").exists():
            shutil.rmtree(new)
        run(source, old, names)
        run(CHECKOUT, new, names)
        failing = [name for name in names if not compare(old, new, name)]
    print(f"{len(names) - len(failing)} of {len(names)} configs give the same bytes.")
    if failing:
        print(f"These don't: {' '.join(failing)}")
    return 1 if failing else 0


if __name__ == "__main__":
    sys.exit(main())
