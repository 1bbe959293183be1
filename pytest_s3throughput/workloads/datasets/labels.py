"""Class numbers: from whatever a format stores, or else from folders."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from .names import SPLITS
from .remarks import Remarks

Label = int | str
"""A class's number, or its name until the whole dataset has been seen. -1 if there is none."""
MAX_FILE_SIZE = 4096
"""A larger file holds no single label, and is not read."""
_LONGEST_NAME = 200
NO_CLASS = "labels that are no class, so that `label` is -1 and loader(fields=True) has them"


def label_of(value: object, remarks: Remarks, place: str) -> Label:
    if value is None:
        return -1
    if (label := _parsed(value)) is None:
        remarks.note(NO_CLASS, place)
    return -1 if label is None else label


def is_plain(value: object) -> bool:
    """Whether the class number says all that the value does, so that no field need keep it."""
    label = _parsed(value)
    return value is None or (isinstance(label, int) and label >= -1)


def _parsed(value: object) -> Label | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            value = value.decode("utf-8-sig")
    if isinstance(value, str):
        value = _number_or_name(value.strip())
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value) if abs(value) < 2**63 else None
    return value if isinstance(value, str) else None


def _number_or_name(text: str) -> float | str | None:
    if not 0 < len(text) <= _LONGEST_NAME or not text.isprintable():
        return None
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)  # type: ignore[no-any-return]
    return text if any(letter.isalpha() for letter in text) else None


def classes_of(folders: Collection[str]) -> list[int]:
    """The top folders in order, as torchvision's ImageFolder has it. No folder, no label.

    A folder that holds everything is no class, and nor is a split that holds classes.
    """
    paths = [folder.split("/") if folder else [] for folder in folders]
    while any(path[1:] for path in paths):
        tops = {path[0] if path else "" for path in paths}
        if len(tops) > 1 and not {top.lower() for top in tops} <= {*SPLITS, ""}:
            break
        paths = [path[1:] for path in paths]
    numbers = {name: n for n, name in enumerate(sorted({path[0] for path in paths if path}))}
    return [numbers[path[0]] if path else -1 for path in paths]
