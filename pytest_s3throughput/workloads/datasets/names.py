"""What an object or a tar member is, going by its name."""

from __future__ import annotations

IMAGE_EXTENSIONS = frozenset("jpg jpeg jpe png webp bmp gif tif tiff ppm pgm pbm avif jp2".split())
LABEL_EXTENSIONS = frozenset({"cls", "label"})
NOTE_EXTENSIONS = frozenset(
    "txt md json jsonl csv tsv xml yaml yml idx index crc md5 sha256".split()
)
_CLUTTER_STEMS = {"readme", "license", "licence", "_success", "_metadata", "_common_metadata"}
_CLUTTER_NAMES = {"thumbs.db", "desktop.ini"}


def extension(name: str) -> str:
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def without_extension(name: str) -> str:
    return name.rpartition(".")[0] if extension(name) else name


def is_clutter(name: str) -> bool:
    """Folder markers, hidden files, and what tools leave beside data."""
    parts = name.lower().split("/")
    last = parts[-1]
    return (
        not last
        or any(part.startswith(".") or part in ("__macosx", "_temporary") for part in parts)
        or last in _CLUTTER_NAMES
        or last.endswith("_$folder$")
        or last.startswith(("_committed_", "_started_"))
        or (last.partition(".")[0] in _CLUTTER_STEMS and extension(last) not in IMAGE_EXTENSIONS)
    )


def sniff_extension(data: bytes) -> str:
    """For formats whose samples have no name."""
    head = bytes(data[:12])
    if head.startswith(b"\xff\xd8"):
        return "jpg"
    if head.startswith(b"\x89PNG"):
        return "png"
    return "webp" if head[8:] == b"WEBP" else "bin"


def parse_label(data: bytes) -> int | None:
    try:
        label = int(data.decode("utf-8-sig"))
    except ValueError:
        return None
    return label if abs(label) < 2**63 else None
