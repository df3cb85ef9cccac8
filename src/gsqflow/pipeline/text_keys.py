"""What decides a text, for the keys of its windows: files by contents, hub data sets by name."""

from pathlib import Path
from typing import Any

from gsqflow.config.text import SELF, Text
from gsqflow.pipeline.spec import Spec
from gsqflow.text.files import format_of
from gsqflow.text.sources import PRESETS, location

COUNTS = {"length", "sequences", "held_out", "windows"}


def text_settings(spec: Spec, text: Text) -> dict[str, Any]:
    counts, source = text.model_dump(include=COUNTS), text.source
    if source == SELF:
        return counts | {"source": SELF, "kind": SELF}
    # One plain .txt or .jsonl file keeps the short form that released keys were made from.
    if isinstance(source, str) and spec.text_files[source] == [source]:
        kind, (digest,) = Path(source).suffix.lower(), spec.text_digests(source)
        if kind == ".txt":
            return counts | {"source": digest, "kind": kind}
        if kind == ".jsonl" and source not in spec.chats:
            return counts | {
                "source": digest,
                "kind": kind,
                "text_field": text.text_field or "text",
            }
    parts = [part.model_dump() | _contents(spec, part.source) for part in text.parts]
    return counts | {"parts": parts, "template": spec.model.template_digest}


def _contents(spec: Spec, source: str) -> dict[str, Any]:
    folder = Path(location(source))
    # Within a data set's folder, names decide the splits. Elsewhere only the format counts.
    labels = [
        str(path.relative_to(folder)) if folder in path.parents else format_of(path)
        for path in map(Path, spec.text_files[source])
    ]
    files = [list(pair) for pair in zip(labels, spec.text_digests(source), strict=True)]
    return {"source": source if source in PRESETS or not files else None, "files": files}
