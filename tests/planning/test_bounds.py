"""What we patch, or use beyond its public interface, can't be upgraded past what was tested."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support.project import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
LINES = sum(PROJECT["optional-dependencies"].values(), PROJECT["dependencies"])
BOUNDS = {each.name: each.specifier for each in map(Requirement, LINES)}
TESTED = dict(re.findall(r"(?m)^([\w-]+)==([\w.]+)", (CHECKOUT / "requirements.txt").read_text()))
PATCHED = {"transformers", "snakemake", "snakemake-executor-plugin-slurm", "ray", "wandb"}


@pytest.mark.parametrize("name", sorted(PATCHED))
def test_the_next_minor_release_is_out_of_bounds(name):
    tested = Version(TESTED[name])
    assert tested in BOUNDS[name] and f"{tested.major}.{tested.minor + 1}" not in BOUNDS[name]


def test_no_other_package_is_patched_by_name_or_imported_from_a_private_module():
    source = "".join(path.read_text() for path in (CHECKOUT / "src").rglob("*.py"))
    patched = re.findall(r'patch\("(\w+)\.', source)
    private = re.findall(r"(?m)^\s*(?:from|import) (\w+)[\w.]*\._", source)
    # torch's private interfaces each have a public fallback.
    assert {"transformers", "ray"} <= {*patched, *private} <= PATCHED | {"torch", "gsqflow"}


def test_the_oldest_versions_that_ran_on_a_gpu_are_allowed():
    assert "2.11.0" in BOUNDS["torch"] and "5.17.0" in BOUNDS["transformers"]
