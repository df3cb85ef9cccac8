"""The jobs of a manifest of format 4 or earlier, which lists none.

Their graph is drawn from its config, and their keys are taken from what lies in the folder.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gsqflow.planning.graph.build import make_plan
from gsqflow.planning.graph.fisher import FISHER
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.resolve.fingerprints import digest_in
from gsqflow.planning.resolve.model_source import LocalModel
from gsqflow.planning.resolve.spec import Spec
from gsqflow.store.layout import Layout, flat_name, keyed_entries
from gsqflow.store.manifest import Manifest, StoredJob
from gsqflow.store.migrations.manifests import Earlier
from gsqflow.store.records import Record, read_record, read_versioned
from gsqflow.store.results import Results

# Their faults were mended by the release that first gave records a checksum.
_MENDED_STAGES = ("export", "evaluate", "task")
_RELAXED_RATE = 3e-4  # that of logits in a distillation, at which offsets would never flip a code
_SEARCHED_TYPES = {"q2_k", "q3_k", "q4_0", "q5_0", "q8_0"}  # whose scales were once searched first


def with_jobs(manifest: Manifest, layout: Layout) -> Manifest:
    assert manifest.earlier
    plan, keys = make_plan(manifest), _stored_keys(manifest, layout)
    # A checkpoint's name has its key, but only with a single config is that surely this one's.
    checkpoints = dict(path.stem.rsplit("-", 1) for path in _checkpoints(layout))
    if len({attempt.signature for attempt in manifest.attempts}) == 1:
        keys = {
            n: checkpoints[flat_name(n)] for n in plan.jobs if flat_name(n) in checkpoints
        } | keys
    records = {(record.name, record.key): record for record in _records(layout)}
    finished = {name: records[name, key] for name, key in keys.items() if (name, key) in records}
    notices = []
    for what, jobs in _under_deleted_algorithms(plan, manifest.earlier):
        if jobs[-1].name in finished:
            continue
        if any(job.name in finished or flat_name(job.name) in checkpoints for job in jobs):
            notices.append(f"{what} was begun with an algorithm that is gone, so it starts again.")
        for job in jobs:
            keys.pop(job.name, None)
            finished.pop(job.name, None)
    if any(
        record.stage == "pack" and keys.get(name) != key for (name, key), record in records.items()
    ):
        notices.append(
            "This output also holds layers of a config before its last. Going back to that config "
            "brings them back only under the gsqflow that made them, and before this one has run."
        )
    stored = [_stored(j, keys.get(j.name, j.key), finished.get(j.name)) for j in plan.jobs.values()]
    changes: dict[str, Any] = {"jobs": stored, "notices": notices}
    if (
        "distill" not in finished
        and manifest.config.distill.code_rate == _RELAXED_RATE
        and manifest.earlier.edition < 5
    ):
        distill = manifest.config.distill.model_copy(update={"code_rate": None})
        changes["config"] = manifest.config.model_copy(update={"distill": distill})
    return manifest.model_copy(update=changes)


def _stored(job: Job, key: str, record: Record | None) -> StoredJob:
    is_mended = job.stage in _MENDED_STAGES and (record is None or record.checksum)
    unread = [
        up.name
        for up in job.depends
        if up.declaration is FISHER or (record and up.name not in record.inputs)
    ]
    changes = {"key": key, "version": 2 if is_mended else 1, "unread": unread}
    return StoredJob.of(job).model_copy(update=changes)


def _under_deleted_algorithms(plan: Plan, earlier: Earlier) -> Iterator[tuple[str, list[Job]]]:
    """Yield the layers and the distillation that can't go on, each with its jobs."""
    config = plan.config
    for layer, choice in plan.choices.items():
        types = {scheme.format for scheme in (*choice.linears.values(), choice.experts) if scheme}
        is_fitted = earlier.fitted.get(str(layer), earlier.fitted[""])
        if not is_fitted and (config.init_gguf or types & _SEARCHED_TYPES):
            jobs = [job for job in plan.jobs.values() if job.layer == layer]
            yield f"Layer {layer}", [job for job in jobs if job.declaration.holds_layer_tensors]
    relaxed_codes = config.distill.train == "codes" and not config.quant.is_factored
    if config.distill.steps and earlier.edition < 5 and (relaxed_codes or config.uses_gguf_types):
        yield "The distillation", [plan.jobs["distill"]]


def _stored_keys(manifest: Manifest, layout: Layout) -> dict[str, str]:
    """Return the keys of the manifest's own config, by the names of their jobs."""
    keys = _ticket_keys(layout)
    # An attempt that was killed before it wrote its manifest has left tickets of another config.
    if keys.setdefault("evaluate", manifest.signature) != manifest.signature:
        keys = {"evaluate": manifest.signature}
    last, logs = manifest.attempts[-1], layout.root / "logs"
    same = {attempt.number for attempt in manifest.attempts if attempt.signature == last.signature}
    has_begun = bool(last.ended) or len(same) == len(manifest.attempts)
    for path in logs.rglob("*.json"):
        status = read_versioned(path, 1) or {}
        has_begun |= status.get("attempt") == last.number
        if status.get("attempt") in same and path.parts[len(logs.parts)] != "tasks":
            keys.setdefault(path.relative_to(logs).with_suffix("").as_posix(), status["key"])
    if has_begun:  # and so has put its own results in place
        in_place = [*Results(layout).in_place(), *keyed_entries(layout.activations)]
        return keys | {r.name: r.key for r in map(read_record, in_place) if r}
    return _with_inputs(keys, _records(layout))


def _ticket_keys(layout: Layout) -> dict[str, str]:
    tickets = (read_versioned(path, 2) or {} for path in layout.tickets.glob("*.json"))
    return {
        job["name"]: job["key"]
        for ticket in tickets
        if ticket.get("format") == 1
        for job in (ticket["job"], *ticket["upstream"].values())
    }


def _with_inputs(keys: dict[str, str], records: list[Record]) -> dict[str, str]:
    """Add the keys of these results' inputs, as the results in place may be another config's."""
    by_key = {(record.name, record.key): record for record in records}
    by_digest = {(record.name, record.digest): record for record in reversed(records)}
    waiting = list(keys)
    while waiting:
        name = waiting.pop()
        record = by_key.get((name, keys[name]))
        for upstream in record.inputs.items() if record else ():
            if upstream[0] not in keys and upstream in by_digest:
                keys[upstream[0]] = by_digest[upstream].key
                waiting.append(upstream[0])
    return keys


def _checkpoints(layout: Layout) -> list[Path]:
    return [path for path in keyed_entries(layout.work / "checkpoints") if path.is_file()]


def _records(layout: Layout) -> list[Record]:
    set_aside = (path for path in keyed_entries(layout.superseded) if "-replaced" not in path.name)
    folders = [*Results(layout).in_place(), *keyed_entries(layout.activations), *set_aside]
    return list(filter(None, map(read_record, folders)))


def with_all_shards(manifest: Manifest, now: Spec) -> Manifest:
    """Give an unchanged model today's digest, where the stored one left out its subfolders."""
    if now.model.revision or not manifest.earlier:
        return manifest
    model, last_read = LocalModel.of(now.config, now.model.folder), manifest.earlier.last_read
    if model.digest(model.core, now.files) != manifest.model.digest:
        return manifest

    def is_unchanged(shard: Path) -> bool:
        stored = manifest.model.folder / shard.relative_to(model.folder)
        if str(stored) in manifest.files:
            return digest_in(manifest.files, stored) == digest_in(now.files, shard)
        # Only file times can tell, and not even those once the folder was copied.
        config = manifest.files.get(str(model.core[0]))
        was_copied = not (config and config.looks_unwritten(model.core[0]))
        return was_copied or int(shard.stat().st_mtime) <= last_read

    if not all(map(is_unchanged, model.further)):
        return manifest
    source = manifest.model.model_copy(update={"digest": now.model.digest})
    return manifest.model_copy(update={"model": source})
