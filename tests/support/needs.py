"""What some tests need besides the Python packages. CI has it all, and must skip nothing."""

import os

import pytest

# Ray looks for its address and for cloud services, so it gets a network with only loopback.
ON_LOOPBACK = [
    *("unshare", "--net", "--map-root-user"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]


def lacking(reason):
    (pytest.fail if os.environ.get("GSQFLOW_REQUIRE_ALL") else pytest.skip)(reason)
