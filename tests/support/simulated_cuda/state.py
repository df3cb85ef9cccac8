"""What the one device is like, and what it is doing."""

from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

# As `torch.cuda.get_device_properties` has them. transformers picks its experts' code by these.
HOPPER = SimpleNamespace(
    name="Simulated GPU",
    major=9,
    minor=0,
    total_memory=80 << 30,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    multi_processor_count=132,
)


@dataclass
class State:
    free_bytes: int = HOPPER.total_memory  # as reported; allocations neither lower it nor fail
    allocated: int = 0  # counted only by a hollow device
    peak: int = 0
    capturing: Any = None  # the graph that is being recorded
    warns_of_waits: bool = False
    generators: dict = field(default_factory=dict)  # those made for the device, by address
    counts: Counter = field(default_factory=Counter)  # evidence of which paths were taken


state = State()
