"""release/: all that is uploaded, from the exports of a run or of all its variants."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from gsqflow.config import allocation_file
from gsqflow.export.declarations import GGUF
from gsqflow.models.sources.model_files import LEGAL_FILES, carried_files
from gsqflow.report import weights
from gsqflow.report.card import release_card
from gsqflow.report.modelfile import MODELFILE, modelfile
from gsqflow.report.release_files import Offer, files_of, offers_of, projector_files
from gsqflow.store.layout import Layout
from gsqflow.store.release import ReleaseFile, put_release, release_signature, takes_weights_away
from gsqflow.store.worklist import Worklist

# llama-quantize notes the paths of its importance matrix and of that one's text.
PATH_KEYS = ("quantize.imatrix.file", "quantize.imatrix.dataset")


def write_release(root: Path, works: Mapping[str, Worklist]) -> list[str]:
    """Bring the folder up to date, and return what its user should know before uploading it."""
    offers, notices = offers_of(works), []
    if len({offer.work.plan.model_digest for offer in offers}) > 1:
        offers, notices = [], ["There is no release, since the variants are of different models."]
    if offers and any(work.pending for work in works.values()):
        notices.append("Jobs are left, so the release has only what is scored so far.")
    notices += [notice for offer in offers for notice in _paths_in_header(offer)]
    notices += [notice for offer in offers for notice in _failed_check(offer)]
    files, layout = _files(offers) if offers else {}, Layout(root)
    is_finished = all(work.is_in_place(work.plan.jobs["evaluate"]) for work in works.values())
    if not is_finished and takes_weights_away(layout, files):
        return [f"{layout.release} stays as it was, until all that replaces it is finished."]
    return notices + put_release(layout, files, release_signature(works))


def _files(offers: list[Offer]) -> dict[str, ReleaseFile]:
    files, projectors = _legal_files(offers[0].work), projector_files(offers)
    runnable = {}
    for offer in offers:
        files |= files_of(offer) | _allocation(offer)
        if offer.export is GGUF and offer.runs_in_engine:
            runnable[offer.entry_point] = weights.exported_header(offer.work)
    if runnable:
        model = offers[0].work.plan.spec.model.folder
        files[MODELFILE] = ReleaseFile.of(modelfile(runnable, list(projectors), model))
    card = release_card(offers, list(projectors))
    return files | projectors | {name: ReleaseFile.of(data) for name, data in card.items()}


def _legal_files(work: Worklist) -> dict[str, ReleaseFile]:
    return {
        path.name: ReleaseFile.of(path.read_bytes())
        for path in carried_files(work.plan.spec.model.folder, with_code=False)
        if any(fnmatchcase(path.name, pattern) for pattern in LEGAL_FILES)
    }


def _allocation(offer: Offer) -> dict[str, ReleaseFile]:
    if not (job := offer.work.plan.jobs.get("allocate")):
        return {}
    path = offer.work.results.require(job)[0] / allocation_file.NAME
    return {f"allocations/{offer.stem}.yaml": ReleaseFile.of(path.read_bytes())}


def _failed_check(offer: Offer) -> list[str]:
    metrics = offer.work.finished[offer.work.plan.jobs["evaluate"]].metrics
    problem = offer.export is GGUF and metrics.get("llama_cpp", {}).get("problem")
    return [f"{offer.path} failed its check in llama.cpp: {problem}."] if problem else []


def _paths_in_header(offer: Offer) -> list[str]:
    """Warn of local paths in the metadata that a refined file has kept."""
    values = weights.exported_header(offer.work).values if offer.export is GGUF else {}
    return [
        f"{offer.path} names {values[key]} in its metadata, as {key}. If that is private, upload "
        f"a copy made with `gguf-new-metadata --remove-metadata {key}`."
        for key in PATH_KEYS
        if re.search(r"[/\\]", str(values.get(key)))
    ]
