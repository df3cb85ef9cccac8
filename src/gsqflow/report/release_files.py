"""The weights of a release, each under the name that it is uploaded with."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gsqflow.export.paths import EXPORT_FOLDERS, GGUF_FILE
from gsqflow.files import file_digest
from gsqflow.formats.mixes import MIXES
from gsqflow.gguf.assembly import split_parts
from gsqflow.gguf.header import read_header
from gsqflow.report import facts, weights
from gsqflow.store.publishing import is_weights
from gsqflow.store.release import ReleaseFile, projector_of
from gsqflow.store.worklist import Worklist

RELEASED_FORMATS = ("gguf", "hf")  # a dense export is as large as the original
# transformers has noted under these keys where a model or its tokenizer was loaded from.
PLACE_KEYS = re.compile(r"_?name_or_path|(tokenizer|special_tokens_map|vocab|merges)_file")


@dataclass(frozen=True)
class Offer:
    """One export, which is a row of the card's table."""

    work: Worklist
    variant: str
    export: str
    stem: str  # its name, without a suffix
    in_root: bool = False  # whether it is an hf folder that is the release itself

    @property
    def path(self) -> str:
        if self.export == "gguf":
            return f"{self.stem}-*.gguf" if self.is_split else f"{self.stem}.gguf"
        return "" if self.in_root else f"{self.stem}/"

    @property
    def is_split(self) -> bool:
        return self.size > self.work.plan.config.gguf.split_size

    @property
    def size(self) -> int:
        return facts.export_sizes(self.work, self.export)["model_bytes"]


def offers_of(works: Mapping[str, Worklist]) -> list[Offer]:
    """Return the exports that are scored, from the smallest to the largest."""
    found = [
        Offer(work, variant, export, _stem(work, variant, export))
        for variant, work in works.items()
        for export in RELEASED_FORMATS
        if export in work.plan.config.export and work.plan.jobs["evaluate"] in work.finished
    ]
    # Loaders look for a repository's one model at its top.
    folders = sum("hf" in work.plan.config.export for work in works.values())
    stems = Counter(offer.stem for offer in found if offer.export == "gguf")
    for number, offer in enumerate(found):
        if offer.export == "hf":
            found[number] = replace(offer, in_root=folders == 1)
        elif stems[offer.stem] > 1:  # the type stays last, where the hub looks for it
            name, _, label = offer.stem.rpartition("-")
            found[number] = replace(offer, stem=f"{name}-{offer.variant}-{label}")
    return sorted(found, key=lambda offer: offer.size)


def model_stem(work: Worklist) -> str:
    name = work.plan.spec.model_name.rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9._]+", "-", name).strip("-.")[:100] or "model"


def _stem(work: Worklist, variant: str, export: str) -> str:
    if export != "gguf":
        return "-".join(filter(None, [model_stem(work), variant]))
    config, header = work.plan.config, weights.exported_header(work)
    if config.init_gguf:
        label = weights.stated_label(header)
    else:
        label = str(config.quant.format).upper() if config.quant.format in MIXES else None
    return f"{model_stem(work)}-{label or weights.type_label(header)}"


def files_of(offer: Offer) -> dict[str, ReleaseFile]:
    folder = weights.export_folder(offer.work)
    made = offer.work.finished[offer.work.plan.jobs["export"]].files
    if offer.export == "gguf":
        return _gguf_files(offer, folder / GGUF_FILE, made[GGUF_FILE].sha256)
    files, prefix = {}, f"{EXPORT_FOLDERS['hf']}/"
    for name in (name for name in made if name.startswith(prefix)):
        path = offer.path + name.removeprefix(prefix)
        if is_weights(name):
            files[path] = ReleaseFile(folder / name, made[name].sha256)
        else:
            files[path] = ReleaseFile.of(_without_places(folder / name))
    return files


def _gguf_files(offer: Offer, path: Path, sha256: str) -> dict[str, ReleaseFile]:
    """Return what stands in the release for one GGUF file. An engine is given the first."""
    if not offer.is_split:
        return {offer.path: ReleaseFile(path, sha256)}
    parts = split_parts(path, offer.stem, offer.work.plan.config.gguf.split_size)
    return {name: ReleaseFile.of_part(data) for name, data in parts.items()}


def projector_files(offers: list[Offer]) -> dict[str, ReleaseFile]:
    """Variants may have projectors of different types."""
    files = {}
    for path, work in {projector_of(offer.work): offer.work for offer in offers}.items():
        if path:
            name = f"mmproj-{model_stem(work)}-{weights.type_label(read_header(path))}.gguf"
            files[name] = ReleaseFile(path, file_digest(path))
    return files


def _without_places(path: Path) -> bytes:
    data = path.read_bytes()
    if not path.name.endswith("config.json"):
        return data

    def cleaned(values: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in values.items()
            if not (PLACE_KEYS.fullmatch(key) and value and isinstance(value, str))
        }

    try:
        public = json.loads(data, object_hook=cleaned)
    except ValueError:
        return data
    return data if public == json.loads(data) else f"{json.dumps(public, indent=2)}\n".encode()
