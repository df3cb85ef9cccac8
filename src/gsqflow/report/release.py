"""release/: all that is uploaded, from the exports of a run or of all its variants."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from gsqflow.config import allocation_file
from gsqflow.export.declarations import GGUF
from gsqflow.gguf.type_file import type_file_text
from gsqflow.models.sources.model_files import LEGAL_FILES, carried_files
from gsqflow.report.card import release_card
from gsqflow.report.release_files import Offer, files_of, offers_of, projector_files
from gsqflow.report.weights import exported_header
from gsqflow.store.contest import released_works
from gsqflow.store.layout import Layout
from gsqflow.store.release import ReleaseFile, put_release, release_signature, takes_weights_away
from gsqflow.store.worklist import Worklist


def write_release(root: Path, works: Mapping[str, Worklist]) -> list[str]:
    """Bring the folder up to date, and return what its user should know before uploading it."""
    released = released_works(works)
    offers, notices = offers_of(released), []
    if len({offer.work.plan.model_digest for offer in offers}) > 1:
        offers, notices = [], ["There is no release, since the variants are of different models."]
    if offers and any(work.pending for work in works.values()):
        notices.append("Jobs are left, so the release has only what is scored so far.")
    files, layout = _files(offers) if offers else {}, Layout(root)
    if not all(map(_is_published, released.values())) and takes_weights_away(layout, files):
        return [f"{layout.release} stays as it was, until all that replaces it is finished."]
    return notices + put_release(layout, files, release_signature(works))


def _is_published(work: Worklist) -> bool:
    scores = work.finished.get(work.plan.jobs["evaluate"])
    return scores is not None and work.publisher.is_whole(scores)


def _files(offers: list[Offer]) -> dict[str, ReleaseFile]:
    model, projectors = offers[0].work.plan.spec.model.folder, projector_files(offers)
    legal = {
        path.name: ReleaseFile.of(path.read_bytes())
        for path in carried_files(model, with_code=False)
        if any(fnmatchcase(path.name, pattern) for pattern in LEGAL_FILES)
    }
    files: dict[str, ReleaseFile] = {}
    for offer in offers:
        files |= files_of(offer)
        if offer.export is GGUF:
            types = type_file_text(exported_header(offer.work))
            files[f"tensor-types/{offer.stem}.txt"] = ReleaseFile.of(types)
        if job := offer.work.plan.jobs.get("allocate"):
            path = offer.work.results.require(job)[0] / allocation_file.NAME
            files[f"allocations/{offer.stem}.yaml"] = ReleaseFile.of(path.read_bytes())
    card = release_card(offers, list(projectors))
    return files | legal | projectors | {name: ReleaseFile.of(data) for name, data in card.items()}
