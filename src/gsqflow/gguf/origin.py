"""A model's licence and base model, as a GGUF file's metadata states them. Free of torch."""

from dataclasses import dataclass, field, replace
from typing import Any

from gsqflow.gguf.assembly import GgufFile
from gsqflow.log import logger

HUB = "https://huggingface.co/"
# By their keys in a model card.
LICENCE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}
BASE_MODEL = "general.base_model"


@dataclass(frozen=True)
class Origin:
    licence: dict[str, Any] = field(default_factory=dict)  # as the model's card has it
    model: str | None = None  # its id on the hub
    commit: str | None = None
    parents: tuple[str, ...] = ()  # the ids that its card names, for a model that has none itself

    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = {
            LICENCE_KEYS[key]: ",".join(value) if isinstance(value, list) else value
            for key, value in self.licence.items()
        }
        if self.model and not self.licence:  # its page on the hub has the terms
            values[LICENCE_KEYS["license_link"]] = HUB + self.model
        for number, model in enumerate([self.model] if self.model else self.parents):
            owner, _, name = model.rpartition("/")
            fields = {"name": name, "organization": owner, "version": self.commit}
            values[f"{BASE_MODEL}.count"] = number + 1
            for key, value in (fields | {"repo_url": HUB + model}).items():
                values |= {f"{BASE_MODEL}.{number}.{key}": value} if value else {}
        return values

    @property
    def most_bytes(self) -> int:
        """Bound what these values add to a file."""
        return GgufFile({}, {}).with_values(values).size if (values := self.values()) else 0


def with_origin(file: GgufFile, origin: Origin, most_bytes: int | None = None) -> GgufFile:
    """Return the file with what is known of its origin, as far as that fits in `most_bytes`.

    Types are chosen with room for it, but not chosen again if it grows, which would retrain layers.
    """
    for stated in (origin, Origin(origin.licence), Origin()):
        whole = _with_values(file, stated.values())
        if not most_bytes or whole.size <= most_bytes:
            break
    if stated != origin and whole.size <= (most_bytes or 0):
        logger.warning(
            "target_size leaves no room to name the model's %s in the GGUF file. The card does.",
            "base model" if stated.licence or not origin.licence else "licence and base model",
        )
    return whole


def _with_values(file: GgufFile, values: dict[str, Any]) -> GgufFile:
    if f"{BASE_MODEL}.count" in values:  # a converter lists the parents of the model itself
        others = {k: v for k, v in file.entries.items() if not k.startswith(f"{BASE_MODEL}.")}
        file = replace(file, entries=others)
    return file.with_values(values)
