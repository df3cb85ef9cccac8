"""The commits of the hub's data sets, on which an output stays as it does on its model's."""

import re
from collections.abc import Iterable, Mapping

from gsqflow.config.text import GENERATED, Source
from gsqflow.models.sources import hub
from gsqflow.text.sources import location

# By `asked_for`. None stands for one that an output began with before commits were kept.
Commits = Mapping[str, str | None]


def asked_for(part: Source) -> str:
    return f"{location(part.source)}@{part.revision or ''}"


def hub_parts(parts: Iterable[Source], text_files: Mapping[str, list[str]]) -> list[Source]:
    return [
        part for part in parts if part.source not in GENERATED and not text_files.get(part.source)
    ]


def find_commits(parts: Iterable[Source], known: Commits) -> dict[str, str | None]:
    """Return the commit of each data set. The hub is asked only about those that are new."""
    commits: dict[str, str | None] = {}
    for name, part in {asked_for(part): part for part in parts}.items():
        if name in known:
            commits[name] = known[name]
        elif re.fullmatch(r"[0-9a-f]{40}", part.revision or ""):
            commits[name] = part.revision
        else:
            commits[name] = hub.check_dataset(location(part.source), part.revision)
    return commits
