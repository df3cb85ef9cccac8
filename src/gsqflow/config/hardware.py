"""The config keys that say where a run is to fit. No job's key holds any of them."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from gsqflow.config.values import Positive, Section, Size

_TIME = re.compile(r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):[0-5]\d|(\d{1,6}) ?(m|min|h|d)")
_MINUTES = {"m": 1, "min": 1, "h": 60, "d": 24 * 60}
LEAST_TIME_LIMIT = 5  # minutes, of which a job that is out of time needs some to save


class Hardware(Section):
    gpu_memory: Size | None = Field(
        None, description="Of one GPU, as in 24GB. Jobs stay within it."
    )
    host_memory: Size | None = Field(None, description="By default this machine's.")
    disk: Size | None = Field(None, description="Free for the run; by default what is free now.")
    tflops: Positive | None = Field(None, description="Sustained in the matmuls of one job.")
    disk_speed: Size | None = Field(None, description="Bytes a second, as in 2GB.")


def _as_minutes(value: Any) -> Any:
    if not isinstance(value, str) or value.isdigit():
        return value
    if not (found := _TIME.fullmatch(value)):
        raise ValueError("expected minutes, or a time such as 4h, 2d or 1-12:00:00")
    days, hours, minutes, number, unit = found.groups()
    return (
        int(number) * _MINUTES[unit]
        if unit
        else (int(days or 0) * 24 + int(hours)) * 60 + int(minutes)
    )


TimeLimit = Annotated[int, Field(ge=LEAST_TIME_LIMIT), BeforeValidator(_as_minutes)]


class Slurm(Section):
    partition: str | None = Field(None, description="For jobs without a GPU.")
    gpu_partition: str | None = Field(None, description="For jobs with one; else `partition`.")
    gpu_model: str | None = Field(None, description="The type of GPU to ask for, such as h100.")
    gres: str | None = Field(
        None,
        pattern=r"^\w+(:[\w.-]*[A-Za-z_.-][\w.-]*)?$",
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
