"""Markdown and HTML files that end in their own digest, so that an edited one is left alone."""

from pathlib import Path

from gsqflow.files import digest_of, replacing


def _checksum_line(text: str) -> str:
    return f"<!-- gsqflow 1 {digest_of(text)} -->\n"


def is_as_written(path: Path) -> bool:
    if not path.is_file():
        return False
    text = path.read_bytes().decode(errors="replace")
    body = text[: -len(_checksum_line(""))]
    return text == body + _checksum_line(body)


def write_checksummed(path: Path, text: str) -> None:
    text = text.encode(errors="replace").decode()
    with replacing(path) as partial:
        partial.write_text(text + _checksum_line(text), "utf-8")


def write_unless_edited(path: Path, text: str) -> None:
    if not path.exists() or is_as_written(path):
        write_checksummed(path, text)
