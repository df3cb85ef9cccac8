"""The weights of a release, each under the name that it is uploaded with."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from gsqflow.export.declarations import GGUF, Export, exports_of
from gsqflow.gguf.assembly import Data, GgufFile, split_parts
from gsqflow.gguf.header import read_header
from gsqflow.gguf.local_paths import without_paths
from gsqflow.report import facts, weights
from gsqflow.report.public_files import without_local_paths
from gsqflow.store.publishing import is_weights
from gsqflow.store.release import ReleaseFile, projector_of
from gsqflow.store.worklist import Worklist

ANY_REPO = "USER/REPO"


@dataclass(frozen=True)
class Offer:
    """One export, as a card lists it."""

    work: Worklist
    variant: str
    export: Export
    stem: str  # its name in a release, without a suffix
    path: str  # from the card. A folder that holds the card has none, and a split file a pattern

    @classmethod
    def in_output(cls, work: Worklist, export: Export) -> Self:
        return cls(work, "", export, "", "" if export.is_folder else export.path)

    @property
    def name(self) -> str:
        return self.path or self.export.hub_library or "safetensors"

    @property
    def is_released(self) -> bool:
        return bool(self.stem)

    @property
    def repo(self) -> str:
        return self.work.plan.config.card.repo or ANY_REPO

    @property
    def runs_in_engine(self) -> bool:
        """No engine gives a model its latent thoughts."""
        return bool(self.export.engine) and not self.work.plan.spec.model.shape.latents

    @cached_property
    def parts(self) -> dict[str, Data]:
        """The parts of a GGUF file that is split, by name."""
        if "*" not in self.path:
            return {}
        whole = weights.export_folder(self.work) / self.export.path
        return split_parts(whole, self.stem, self.work.plan.config.gguf.split_size)

    @property
    def entry_point(self) -> str:
        """What an engine is given."""
        return next(iter(self.parts), self.path or ".")


def offers_of(works: Mapping[str, Worklist]) -> list[Offer]:
    """Return the quantized exports that are scored, from the smallest to the largest."""
    planned = [
        (work, variant, export)
        for variant, work in works.items()
        for export in exports_of(work.plan.config.export)
        # Only `gsqflow.load`, which opens folders, runs latent thoughts as they were scored.
        if export.is_quantized and (export.is_folder or not work.plan.spec.model.shape.latents)
    ]
    folders = Counter(variant for _, variant, export in planned if export.is_folder)
    scored = [(w, v, export) for w, v, export in planned if w.plan.jobs["evaluate"] in w.finished]
    labels = {
        variant: weights.export_label(work) for work, variant, export in scored if export is GGUF
    }
    offers = []
    for work, variant, export in sorted(scored, key=lambda entry: _size(entry[0], entry[2])):
        if export.is_folder:
            kind = export.name if folders[variant] > 1 else ""
            stem = "-".join(filter(None, [model_stem(work), variant, kind]))
            # Loaders look for a repository's one model at its top.
            path = "" if folders.total() == 1 else f"{stem}/"
        else:
            # The type stays last, where the hub looks for it.
            has_twin = list(labels.values()).count(labels[variant]) > 1
            stem = "-".join([model_stem(work), *([variant] if has_twin else []), labels[variant]])
            is_split = _size(work, export) > work.plan.config.gguf.split_size
            path = f"{stem}-*.gguf" if is_split else f"{stem}.gguf"
        offers.append(Offer(work, variant, export, stem, path))
    return offers


def _size(work: Worklist, export: Export) -> int:
    return facts.export_sizes(work, export)["model_bytes"]


def model_stem(work: Worklist) -> str:
    name = work.plan.spec.model_name.rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9._]+", "-", name).strip("-.")[:100] or "model"


def files_of(offer: Offer) -> dict[str, ReleaseFile]:
    """Return an export's files, once every byte of it is known to be as it was scored."""
    folder, record = offer.work.results.require(offer.work.plan.jobs["export"])
    made, exported = record.files, offer.export.path
    if offer.parts:
        return {name: ReleaseFile.of_data(data) for name, data in offer.parts.items()}
    if not offer.export.is_folder:
        return {offer.path: ReleaseFile(folder / exported, made[exported].sha256)}
    files, prefix = {}, f"{exported}/"
    for name in (name for name in made if name.startswith(prefix)):
        path = offer.path + name.removeprefix(prefix)
        if is_weights(name):
            files[path] = ReleaseFile(folder / name, made[name].sha256)
        else:
            files[path] = ReleaseFile.of(without_local_paths(folder / name), is_of_model=True)
    return files


def projector_files(offers: list[Offer]) -> dict[str, ReleaseFile]:
    """Return the vision projectors, of which variants may have different types."""
    files = {}
    for path, work in {projector_of(offer.work): offer.work for offer in offers}.items():
        if path:
            name = f"mmproj-{model_stem(work)}-{weights.type_label(read_header(path))}.gguf"
            files[name] = ReleaseFile.of_data(without_paths(GgufFile.open(path)).data)
    return files
