"""What an object, a tar member or a field is, going by its name."""

from __future__ import annotations

import re

IMAGE_EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif mpo png webp bmp gif tif tiff ppm pgm pbm avif heic heif jp2 jxl".split()
)
MEDIA_EXTENSIONS = frozenset("wav flac mp3 ogg opus m4a mp4 mkv webm avi mov".split())
LABEL_EXTENSIONS = frozenset({"cls", "label"})
NOTE_EXTENSIONS = frozenset(
    "txt caption md json jsonl csv tsv xml yaml yml idx index crc md5 sha256".split()
)
CODE_EXTENSIONS = frozenset("py pyc sh ipynb toml cfg ini log lock".split())
SPLITS = frozenset("train training val valid validation dev eval test testing".split())
_CLUTTER_STEMS = {"readme", "license", "licence", "_success", "_metadata", "_common_metadata"}
_CLUTTER_FOLDERS = ("__macosx", "_temporary", "_versions", "_transactions")  # the last are Lance's
_CLUTTER_NAMES = {"thumbs.db", "desktop.ini"}
_ANNOTATION = re.compile(
    r"(?<![a-z])(masks?|seg[a-z]*|depth|disparity|normals?|alpha|matte|flow|labels?|target|gt|"
    r"ann[a-z]*|thumb[a-z]*|preview|conditioning|control|edges?)(?![a-z])"
)
_IMAGE_HEADS = {
    b"\xff\xd8": "jpg",
    b"\x89PNG": "png",
    b"GIF8": "gif",
    b"II*\0": "tif",
    b"MM\0*": "tif",
}
_OTHER_HEADS = {b"\x93NUMPY": "npy", b"fLaC": "flac", b"OggS": "ogg"}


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
        or any(part.startswith(".") or part in _CLUTTER_FOLDERS for part in parts)
        or last in _CLUTTER_NAMES
        or last.endswith("_$folder$")
        or last.startswith(("_committed_", "_started_"))
        or (last.partition(".")[0] in _CLUTTER_STEMS and extension(last) not in IMAGE_EXTENSIONS)
    )


def is_resource_fork(name: str) -> bool:
    """macOS names these like the files that they describe."""
    return name.rpartition("/")[2].startswith("._")


def is_annotation(field: str) -> bool:
    return bool(_ANNOTATION.search(field.lower()))


def sniff_extension(data: bytes) -> str:
    """For formats whose samples have no name."""
    head = bytes(data[:12])
    for start, found in (_IMAGE_HEADS | _OTHER_HEADS).items():
        if head.startswith(start):
            return found
    return {b"WEBP": "webp", b"WAVE": "wav"}.get(head[8:], "bin")
