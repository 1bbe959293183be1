"""A row's fields: which is the payload, and how the others go into another format."""

from __future__ import annotations

import io
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import names
from .. import names as labels
from .base import Fields, Sample

DATA_FIELDS = (
    *("image", "images", "image/encoded", "image_raw", "jpg", "img", "data", "bytes"),
    *("jpeg", "png", "webp", "image_bytes", "image_data", "audio", "video"),
)
TEXT_FIELDS = ("text", "content", "document", "caption", "sentence")
LABEL_FIELDS = ("label", "labels", "image/class/label", "cls", "class", "target")
KEY_FIELDS = ("key", "keys", "__key__", "image/filename", "filename", "id")
WHOLE_ROW = "*"
"""The column of a payload that is all its sample's fields, as JSON."""
_LONGEST_HASH = 64
_FILE_FIELDS = names.IMAGE_EXTENSIONS | names.MEDIA_EXTENSIONS | {"txt", "json", "npy"}


def choose_field(fields: Collection[str], wanted: tuple[str, ...]) -> str | None:
    """The first of the usual names that is among `fields`, in any case."""
    by_name = {field.lower(): field for field in fields}
    return next((by_name[name] for name in wanted if name in by_name), None)


def choose_payload(binary: Mapping[str, bytes], texts: Mapping[str, bytes]) -> str | None:
    """From a value of each field."""
    if usual := choose_field(binary, DATA_FIELDS):
        return usual
    examples = {**binary, **texts}

    def standing(name: str) -> tuple[object, ...]:
        data = examples[name]
        return (
            name.lower() not in KEY_FIELDS + LABEL_FIELDS,
            not names.is_annotation(name),
            names.sniff_extension(data) in names.IMAGE_EXTENSIONS,
            name in binary and len(data) > _LONGEST_HASH,
            name.lower() in TEXT_FIELDS,
            name in binary,
            len(data),
        )

    return max(examples, key=standing, default=None)


class Roles(NamedTuple):
    payload: str | None
    label: str | None
    key: str | None

    @classmethod
    def among(cls, fields: Collection[str], payload: str | None) -> Roles:
        rest = [field for field in fields if field != payload]
        return cls(payload, choose_field(rest, LABEL_FIELDS), choose_field(rest, KEY_FIELDS))

    def others(self, row: Mapping[str, Any]) -> Fields:
        return {
            name: value
            for name, value in row.items()
            if name not in self or (name == self.label and not labels.is_plain(value))
        }


def key_of(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def as_row(sample: Sample) -> Fields:
    """For a table. Text keeps its column, and a label that is no plain number its value."""
    fields, column = sample.fields or {}, sample.traits.column
    row: Fields = {"key": sample.key, "label": sample.label}
    if column == WHOLE_ROW and fields:
        return row | fields
    if column and sample.extension == "txt":
        row[column] = bytes(sample.data).decode(errors="replace")
    else:
        row[column if column and "image" in fields else "image"] = bytes(sample.data)
    for name, value in fields.items():
        row[name if name == "label" else _unused(name, row)] = value
    return row


def as_files(sample: Sample, taken: Collection[str] = ()) -> dict[str, bytes]:
    """Its fields, by what follows the key in a file's name."""
    files: dict[str, bytes] = {}
    is_row = bool(sample.traits.column)
    fields = {} if sample.traits.column == WHOLE_ROW else sample.fields or {}
    for field, value in fields.items():
        for name, data in files_of(field, value) if is_row else [(field, value)]:
            files[_unused(name.replace("/", "_"), [*taken, *files])] = data
    return files


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"other.{name}"
    return name


def files_of(field: str, value: Any) -> Iterator[tuple[str, bytes]]:
    """Named so that WebDataset decodes them."""
    if isinstance(value, bytes | str):
        data = value.encode(errors="replace") if isinstance(value, str) else value
        is_named = field.lower().rpartition(".")[2] in _FILE_FIELDS
        extension = "txt" if isinstance(value, str) else _extension_of(data)
        yield field if is_named else f"{field}.{extension}", data
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        np.save(buffer := io.BytesIO(), value)
        yield f"{field}.npy", buffer.getvalue()
    elif _holds_bytes(value):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from files_of(field if name == "bytes" else f"{field}_{name}", part)
    elif value is not None:
        yield f"{field}.json", as_json(value)


def as_json(value: object) -> bytes:
    def plain(odd: Any) -> object:
        return odd.tolist() if hasattr(odd, "tolist") else str(odd)

    return json.dumps(value, default=plain).encode()


def _extension_of(data: bytes) -> str:
    if (found := names.sniff_extension(data)) != "bin":
        return found
    return "txt" if b"\0" not in data and data.decode(errors="replace").encode() == data else "bin"


def _holds_bytes(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)
