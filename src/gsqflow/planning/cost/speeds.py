"""The measured speed of this machine's device, which the user's cache keeps for later plans."""

import os
import platform
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, PositiveFloat

from gsqflow import machine
from gsqflow.files import digest_of, write_json

FORMAT = 1
SWITCH = "GSQFLOW_MEASURE"  # with 0, nothing is measured, and no earlier measurement is used


class Speed(BaseModel):
    """The operations a second of a block's matmuls."""

    format: int = FORMAT
    flops: PositiveFloat  # in the type that the layers take
    float32_flops: PositiveFloat


def is_measuring_on() -> bool:
    return os.environ.get(SWITCH) != "0"


def remembered_speed(device: str) -> Speed | None:
    with suppress(OSError, ValueError):
        speed = Speed.model_validate_json(_path(device).read_bytes())
        return speed if speed.format == FORMAT and is_measuring_on() else None
    return None


def remember_speed(device: str, speed: Speed) -> None:
    with suppress(OSError):  # the plan then says that it guesses
        write_json(_path(device), speed.model_dump(), durable=False)


def _path(device: str) -> Path:
    # A cluster's machines share a home folder.
    return machine.cache_folder() / "speeds" / f"{digest_of(platform.node(), device)}.json"
