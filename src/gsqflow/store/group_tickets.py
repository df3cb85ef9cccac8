"""The ticket of a group of jobs that share an allocation. It goes by the key of the last one."""

from pathlib import Path

from pydantic import BaseModel

from gsqflow.files import write_json
from gsqflow.store.layout import Layout
from gsqflow.store.records import InnerPath, read_as

FORMAT = 1


class Member(BaseModel):
    key: str
    threads: int
    seconds: float  # as projected
    # The activations that it reads and Snakemake doesn't know of, with the keys of all readers.
    frees: dict[InnerPath, list[str]]


class GroupTicket(BaseModel):
    format: int = FORMAT
    attempt: int
    members: list[Member]
    widest: str  # the key of the job whose GPUs and threads the allocation has

    def save(self, layout: Layout) -> None:
        write_json(_path(layout, self.members[-1].key), self.model_dump(), durable=False)


def read_group_ticket(layout: Layout, key: str) -> GroupTicket | None:
    return read_as(GroupTicket, _path(layout, key), FORMAT)


def _path(layout: Layout, key: str) -> Path:
    return layout.ticket(f"{key}-group")
