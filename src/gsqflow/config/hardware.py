"""The config keys that say where a run is to fit. No job's key holds any of them."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gsqflow.config.values import Positive, Section, Size

_WITH_UNIT = re.compile(r"(\d{1,6}) ?(m|min|h|d)")
# As Slurm has them: days and hours with or without more, or else hours, minutes and seconds.
_WITH_DAYS = re.compile(r"(\d{1,3})-(\d\d?)(?::(\d\d)(?::\d\d)?)?")
_WITHOUT_DAYS = re.compile(r"()(\d{1,4}):(\d\d):\d\d")
_MINUTES = {"m": 1, "min": 1, "h": 60, "d": 24 * 60}
LEAST_SIZE = 10**6
LEAST_TIME_LIMIT = 5  # minutes, of which a job that is out of time needs some to save


def _has_a_unit(size: int) -> int:
    if size < LEAST_SIZE:
        raise ValueError("expected a size with its unit, such as 24GB")
    return size


Capacity = Annotated[Size, AfterValidator(_has_a_unit)]


def _without_a_count(gres: str) -> str:
    if not re.fullmatch(r"\w+(:[\w.-]+)?", gres) or gres.rpartition(":")[2].isdigit():
        raise ValueError("expected gpu or gpu:TYPE. Leave out the count, which each job adds")
    return gres


class Hardware(Section):
    gpu_memory: Capacity | None = Field(
        None, description="Of one GPU, as in 24GB. Jobs stay within it."
    )
    host_memory: Capacity | None = Field(None, description="By default this machine's.")
    disk: Capacity | None = Field(
        None, description="Free for the run; by default what is free now."
    )
    tflops: Positive | None = Field(None, description="Sustained in the matmuls of one job.")
    disk_speed: Capacity | None = Field(None, description="Bytes a second, as in 2GB.")


def _as_minutes(value: Any) -> Any:
    if not isinstance(value, str) or value.isdigit():
        return value
    if found := _WITH_UNIT.fullmatch(value):
        return int(found[1]) * _MINUTES[found[2]]
    if not (found := _WITH_DAYS.fullmatch(value) or _WITHOUT_DAYS.fullmatch(value)):
        raise ValueError("expected minutes, or a time such as 4h, 2d or 1-12:00:00")
    days, hours, minutes = (int(part or 0) for part in found.groups())
    return (days * 24 + hours) * 60 + minutes


TimeLimit = Annotated[int, Field(ge=LEAST_TIME_LIMIT), BeforeValidator(_as_minutes)]


class Slurm(Section):
    partition: str | None = Field(None, description="For jobs without a GPU.")
    gpu_partition: str | None = Field(None, description="For jobs with one; else `partition`.")
    gpu_model: str | None = Field(None, description="The type of GPU to ask for, such as h100.")
    gres: Annotated[str, AfterValidator(_without_a_count)] | None = Field(
        None,
        description="Ask for GPUs by --gres, as in gpu or gpu:a100. Each job adds its count.",
    )
    constraint: str | None = Field(None, description="Node features, for jobs with a GPU.")
    account: str | None = Field(None, description="The account to charge.")
    max_time: TimeLimit | None = Field(None, description="The longest request, as in 4h.")
    memory_factor: Positive = Field(1.0, description="Multiplies each job's memory request.")
    time_factor: Positive = Field(1.0, description="Multiplies each job's time request.")

    @model_validator(mode="after")
    def _one_way_to_ask(self) -> Self:
        if self.gres and self.gpu_model:
            raise ValueError("give `gres` or `gpu_model`, not both")
        return self
