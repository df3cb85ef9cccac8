"""What some tests need besides the Python packages. CI has it all, and must skip nothing."""

import os

import pytest


def lacking(reason):
    (pytest.fail if os.environ.get("GSQFLOW_REQUIRE_ALL") else pytest.skip)(reason)
