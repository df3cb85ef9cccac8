"""Measuring this machine's speed, once, for the plans that are made for it."""

from collections.abc import Iterable

from gsqflow import display
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.jobs.speed import measure_speed
from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.cost.speeds import Speed, is_measuring_on, remember_speed


def measure_here(config: Config) -> Speed:
    """Measure the device that the config takes on this machine, and remember that."""
    here = Machine.here(config)
    speed = measure_speed("cuda" if here.on_gpu else "cpu", config.cpu_precision, here.threads)
    if here.device:
        remember_speed(here.device, speed)
    return speed


def measure_if_unknown(configs: Iterable[Config]) -> None:
    """Leave those alone that state a speed, or are for another machine."""
    for config in configs:
        here = Machine.here(config)
        if here.device and not here.flops and is_measuring_on():
            try:
                measure_here(config)
            except GsqflowError as error:  # as for a GPU that another run fills
                display.warn(str(error))
                return
