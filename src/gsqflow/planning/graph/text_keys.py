"""What decides a text, for the keys of its windows: files by contents, hub data sets by name."""

import math
from pathlib import Path
from typing import Any

from gsqflow.config.text import GENERATED, SELF, SELF_CHAT, Text
from gsqflow.planning.resolve.spec import Spec
from gsqflow.text.files import format_of
from gsqflow.text.sources import PRESETS, location

COUNTS = {"length", "sequences", "held_out", "windows"}


def text_settings(spec: Spec, text: Text, aligned: bool) -> dict[str, Any]:
    """`aligned` is whether windows start where conversations do, should the text have any."""
    counts, source = text.model_dump(include=COUNTS), text.source
    if source == SELF:
        return counts | {"source": SELF, "kind": SELF}
    # One plain .txt or .jsonl file keeps the short form that released keys were made from.
    if isinstance(source, str) and spec.text_files.get(source) == [source]:
        kind, (digest,) = Path(source).suffix.lower(), spec.text_digests(source)
        if kind == ".txt":
            return counts | {"source": digest, "kind": kind}
        if kind == ".jsonl" and source not in spec.chats:
            return counts | {
                "source": digest,
                "kind": kind,
                "text_field": text.text_field or "text",
            }
    settings = counts | {"parts": part_settings(spec, text), "template": spec.model.template_digest}
    return settings | ({"aligned": True} if aligned else {})


def part_settings(spec: Spec, text: Text) -> list[dict[str, Any]]:
    return [part.model_dump() | _contents(spec, part.source) for part in text.parts]


def conversation_settings(spec: Spec, text: Text) -> dict[str, Any]:
    """Return what decides the conversations that the model writes for a text."""
    counts, own = text.model_dump(include=COUNTS - {"length"}), spec.config.self_chat
    windows = sum(math.ceil(count * text.share_of(SELF_CHAT)) for count in counts.values())
    settings = {"windows": windows, "length": text.length, "template": spec.model.template_digest}
    settings |= {"prompts": spec.digest_of_file(own.prompts)} if own.prompts else {}
    return settings | ({"served_as": own.server.model} if own.server else {})


def _contents(spec: Spec, source: str) -> dict[str, Any]:
    if source in GENERATED:
        return {"source": source, "files": []}
    folder = Path(location(source))
    # Within a data set's folder, names decide the splits. Elsewhere only the format counts.
    labels = [
        str(path.relative_to(folder)) if folder in path.parents else format_of(path)
        for path in map(Path, spec.text_files[source])
    ]
    files = [list(pair) for pair in zip(labels, spec.text_digests(source), strict=True)]
    return {"source": source if source in PRESETS or not files else None, "files": files}
