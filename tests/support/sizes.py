"""Holding a plan's least and greatest size against real exports."""

import re
from unittest.mock import patch

import pytest
import yaml

from gsqflow.errors import GsqflowError
from gsqflow.planning.resolve import spec

# The cheapest way to an export. The sizes don't depend on it.
UNTRAINED = {"init": "rtn", "gumbel": {"steps": 0}, "data": {"sequences": 2}}


def resize(project, **changes):
    values = yaml.safe_load(project.config.read_text())
    values = {key: value for key, value in values.items() if key not in ("target_size", "fit")}
    project.config.write_text(yaml.safe_dump(values | changes))


def exported_bytes(project):
    project.finish("export")
    folder = project.output / "export"
    patterns = "model.gguf", "model/*.safetensors", "model-mlx/*.safetensors"
    return sum(path.stat().st_size for pattern in patterns for path in folder.glob(pattern))


def least_of_allocate(project):
    """Take a size past the plan, to the job that knows the model's real tensors."""
    resize(project, target_size=1000)
    with patch.object(spec, "check_reachable"), pytest.raises(GsqflowError) as refusal:
        project.finish("allocate")
    (least,) = re.findall(r"may take 1,000 bytes.* at least ([\d,]+)", str(refusal.value))
    return int(least.replace(",", ""))


def assert_the_range_is_true(project, slack):
    """Both ends err only upward, and by at most `slack` bytes."""
    resize(project, target_size="1GB")
    greatest = project.survey().plan.spec.size_range.greatest_bytes
    assert 0 <= (excess := greatest - exported_bytes(project)) <= slack, excess

    resize(project, target_size=1000)
    with pytest.raises(GsqflowError, match="the export takes at least") as refusal:
        project.survey()
    least = int(re.findall(r"([\d,]+) bytes", str(refusal.value))[0].replace(",", ""))
    assert 0 <= least - least_of_allocate(project) <= slack
