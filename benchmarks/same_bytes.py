"""Run the configs of tests/support/matrix.yaml with an earlier commit and with this checkout, and
name every file of tensors and every exported file that differs. Bytes depend on the processor, so
both run on this machine."""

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

import yaml

CHECKOUT = Path(__file__).resolve().parents[1]
SUPPORT = CHECKOUT / "tests/support"
MATRIX = yaml.safe_load((SUPPORT / "matrix.yaml").read_text())
RELEASE = "f9d296d"
TENSOR_SUFFIXES = (".safetensors", ".gguf", ".zarr")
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


def digests(output: Path) -> dict[str, str]:
    """Return the digests of tensor files and exported files, by variant, job and file name."""
    by_file = {}
    for path in set(output.rglob("result.json")) - set(output.glob("**/logs/**/*")):
        record, folders = json.loads(path.read_text()), path.relative_to(output).parts
        variant = folders[:2] if folders[0] == "variants" else ()
        for name in record["files"]:
            holds_tensors = any(part.endswith(TENSOR_SUFFIXES) for part in Path(name).parts)
            is_exported = record["name"] == "export" and not name.endswith(".csv")  # of figures
            if holds_tensors or is_exported:
                # By the job's name, since a folder of activations is named after a key.
                by_file["/".join([*variant, record["name"], name])] = digest(path.parent / name)
    return by_file


def compare(old: Path, new: Path, name: str, reason_to_differ: str | None) -> bool:
    """Print how a config's two outputs compare, and return whether that is as it should be."""
    crashes = [path for folder in (old, new) if (path := folder / f"{name}.failed").exists()]
    for path in crashes:
        print(f"{name}: crashed with the {'old' if path.parent == old else 'new'} code")
        print(path.read_text())
    if crashes:
        return False
    before, after = (digests(folder / "outputs" / name) for folder in (old, new))
    if not before:
        print(f"{name}: no results in {old}")
        return False
    differing = sorted(file for file in before | after if before.get(file) != after.get(file))
    if not differing:
        print(f"{name}: all {len(before)} files are the same")
        return True
    if reason_to_differ:
        print(f"{name}: differs as expected: {reason_to_differ}")
        return True
    print(f"{name}: {len(differing)} of {len(before)} files differ")
    for file in differing:
        side = " (only old)" if file not in after else " (only new)" if file not in before else ""
        print(f"  {file}{side}")
    return False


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
    reasons = MATRIX["differs"] if commit.startswith(RELEASE) else {}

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
        failing = [name for name in names if not compare(old, new, name, reasons.get(name))]
    print(f"{len(names) - len(failing)} of {len(names)} configs give the expected bytes.")
    if failing:
        print(f"These don't: {' '.join(failing)}")
    return 1 if failing else 0


if __name__ == "__main__":
    sys.exit(main())
