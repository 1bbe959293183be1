"""What a sample is in any format: a payload, a key, a label and other fields."""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..results.errors import DataError
from ..results.units import format_size
from . import names
from .spec import MAX_MEMBER_SIZE

DATA_FIELDS = (
    *("image", "images", "image/encoded", "image_raw", "jpg", "img", "data", "bytes"),
    *("jpeg", "png", "webp", "image_bytes", "image_data", "audio", "video"),
)
_TEXT_FIELDS = ("text", "content", "document", "caption", "sentence")
_LABEL_FIELDS = ("label", "labels", "image/class/label", "cls", "class", "target")
_KEY_FIELDS = ("key", "keys", "__key__", "image/filename", "filename", "id")
_FILE_FIELDS = names.IMAGE_EXTENSIONS | names.MEDIA_EXTENSIONS | {"txt", "json", "npy"}
WHOLE_ROW = "*"
"""Stands for the column when the payload is the sample's whole row, as JSON."""
_LONGEST_HASH = 64
"""A binary field that is no longer than a SHA-512 is more likely a checksum than data."""

Fields = dict[str, Any]
"""All of a sample except its payload, its key and a plain label. A file's value is its bytes."""


class Traits(NamedTuple):
    """How a payload is stored. Many samples share these, so the index keeps each set once."""

    extension: str = ""
    """The file's name from its first dot on, or empty if only the content can tell."""
    column: str = ""
    """The column of a table, or the feature of a record."""
    compression: str = ""
    """The compression of the whole shard."""
    dtype: str = ""
    """The type of the elements, if the payload is an array. `shape` is then set too."""
    shape: tuple[int, ...] = ()


class Sample(NamedTuple):
    """A sample that is about to be written."""

    key: str
    extension: str
    data: bytes
    label: int
    fields: Fields | None = None
    traits: Traits = Traits()


class Part(NamedTuple):
    """A stretch of a sample's bytes, such as a second image, a mask or a caption."""

    name: str
    offset: int
    """The byte offset in the shard. For a loose file, its number among the index's companions."""
    length: int
    digest: int = 0


class Entry(NamedTuple):
    """A sample as the index knows it. The offset, length and digest describe its payload."""

    key: str
    offset: int
    """The byte offset in the shard, or the row's number if the format's library reads it."""
    length: int
    label: names.Label
    digest: int
    """0 means that the digest is not known."""
    extra: int = 0
    """The bytes that the sample has beside its payload."""
    traits: Traits = Traits()
    parts: tuple[Part, ...] = ()

    @classmethod
    def of(
        cls, key: str, payload: Part, label: names.Label, traits: Traits, parts: Collection[Part]
    ) -> Entry:
        extra = sum(part.length for part in parts)
        _, offset, length, digest = payload
        return cls(key, offset, length, label, digest, extra, traits, tuple(parts))


class Count(NamedTuple):
    """What a shard holds, as far as it is known without listing its samples."""

    samples: int
    least_bytes: int
    """The bytes that a loader must fetch if it takes only the main field."""


def digest(data: bytes) -> int:
    """Return the checksum of a payload. It is never 0, which stands for an unknown digest."""
    return xxhash.xxh3_64_intdigest(data) or 1


def length_and_digest(pieces: Iterable[memoryview]) -> tuple[int, int]:
    """Return the total length and the digest of the pieces, without joining them."""
    state = xxhash.xxh3_64()
    length = 0
    for piece in pieces:
        state.update(piece)
        length += len(piece)
    return length, state.intdigest() or 1


def check_size(name: str, size: int) -> None:
    if size > MAX_MEMBER_SIZE:
        shown = format_size(min(size, 2**63))
        raise DataError(f"{name} holds {shown}; the limit for one sample is 2 GiB")


@dataclasses.dataclass
class Remarks:
    """Facts about a source that its user should be told, or that the audit must allow for.

    The index stores these fields as JSON, under these names.
    """

    notes: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    """Maps each remark to the number of times that it applied, and to the first place."""
    rivals: dict[str, int] = dataclasses.field(default_factory=dict)
    """Maps each other ordinary way to read these files to the extra samples that it would find."""
    doubt: str = ""
    """The reason why the number of samples is not known."""
    tokens: int = 0
    sequence_length: int = 0
    manifests: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """The rows of each manifest, and the number of files that they name."""

    def note(self, text: str, place: str, times: int = 1) -> None:
        """Count a remark for the user, and keep the first place to which it applied."""
        if times:
            before, first_place = self.notes.get(text, (0, place))
            self.notes[text] = (before + times, first_place)

    def rival(self, reading: str, more: int) -> None:
        """Record that another way to read the files finds `more` samples than we do."""
        if more:
            self.rivals[reading] = self.rivals.get(reading, 0) + more

    def label_of(self, value: object, place: str) -> names.Label:
        """Return the label that a stored value gives, and note a value that is no class."""
        label = -1 if value is None else names.parse_label(value)
        if label is None:
            self.note(names.NO_CLASS, place)
            return -1
        return label

    def add_tokens(self, tokens: int, length: int) -> None:
        """Count the tokens of one file, which is cut into sequences of `length`."""
        self.tokens += tokens
        self.sequence_length = length
        for reading, sequences in _sequence_counts(tokens, length).items():
            self.rival(reading, sequences - tokens // length)

    def add(self, other: Remarks, shard: str = "") -> None:
        """Merge in the remarks on one shard."""
        for text, (times, place) in other.notes.items():
            self.note(text, f"{place} of {shard}" if shard else place, times)
        for reading, more in other.rivals.items():
            self.rival(reading, more)
        self.doubt = self.doubt or other.doubt
        self.tokens += other.tokens
        self.sequence_length = self.sequence_length or other.sequence_length

    def other_counts(self, samples: int) -> list[int]:
        """Return the numbers of samples that a correct loader may find where we find `samples`."""
        counts = {samples + more for more in self.rivals.values()}
        if self.tokens:  # A loader may also join all the files before it cuts them.
            counts.update(_sequence_counts(self.tokens, self.sequence_length).values())
        return sorted((counts | self._listings(samples).keys()) - {samples, 0})

    def _listings(self, files: int) -> dict[int, int]:
        """Map the rows of each manifest, and of all together, to the files behind them."""
        together = sum(rows for rows, _ in self.manifests)
        return {together: files, **dict(self.manifests)} if self.manifests else {}

    def likeliest_count(self, files: int, delivered: int) -> int:
        """Return the rows of the manifest that a loader was most likely following, or `files`."""
        return min(self._listings(files), key=lambda rows: abs(rows - delivered), default=files)

    def files_behind(self, rows: int, files: int) -> int:
        """Return the files that the manifest of that many rows names, or else all `files`."""
        return self._listings(files).get(rows, files)

    def warnings(self, needs_classes: bool = True) -> list[str]:
        """Return the notes as sentences, with the one on labels only if classes are needed."""
        return [
            f"{text}: {times:,}, such as {place}"
            for text, (times, place) in self.notes.items()
            if needs_classes or text != names.NO_CLASS
        ]


def _sequence_counts(tokens: int, length: int) -> dict[str, int]:
    """Return the sequences that each usual way of cutting gives.

    Targets are the inputs shifted by one, so some loaders take one more token for each sequence.
    """
    return {
        "whole": tokens // length,
        "padded": -(-tokens // length),
        "overlapping by one": max(tokens - 1, 0) // length,
        "one longer": tokens // (length + 1),
    }


def choose_field(fields: Collection[str], usual_names: tuple[str, ...]) -> str | None:
    """Return the field that has the first of the usual names, in upper or lower case."""
    by_name = {field.lower(): field for field in fields}
    return next((by_name[name] for name in usual_names if name in by_name), None)


def choose_payload(binary: Mapping[str, bytes], texts: Mapping[str, bytes]) -> str | None:
    """Return the field that is likeliest to be the payload, given one value of each."""
    if usual := choose_field(binary, DATA_FIELDS):
        return usual
    examples = {**binary, **texts}

    def rank(name: str) -> tuple[object, ...]:
        data = examples[name]
        return (
            name.lower() not in _KEY_FIELDS + _LABEL_FIELDS,
            not names.is_annotation(name),
            names.sniff_extension(data) in names.IMAGE_EXTENSIONS,
            name in binary and len(data) > _LONGEST_HASH,
            name.lower() in _TEXT_FIELDS,
            name in binary,
            len(data),
        )

    return max(examples, key=rank, default=None)


class Roles(NamedTuple):
    """The fields of a row that are its payload, its label and its key."""

    payload: str | None
    label: str | None
    key: str | None

    @classmethod
    def among(cls, fields: Collection[str], payload: str | None) -> Roles:
        rest = [field for field in fields if field != payload]
        return cls(payload, choose_field(rest, _LABEL_FIELDS), choose_field(rest, _KEY_FIELDS))


def other_fields(row: Mapping[str, Any], payload: str) -> Fields:
    """Return a row without its payload, its key and a plain label."""
    roles = Roles.among(row, payload)
    return {
        name: value
        for name, value in row.items()
        if name not in roles or (name == roles.label and not names.is_plain_label(value))
    }


def key_of(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def as_row(sample: Sample) -> Fields:
    """Return a sample as a table's row. Text keeps its column's name."""
    fields = sample.fields or {}
    column = sample.traits.column
    row: Fields = {"key": sample.key, "label": sample.label}
    if column == WHOLE_ROW and fields:
        return row | fields
    if column and sample.extension == "txt":
        row[column] = bytes(sample.data).decode(errors="replace")
    elif column and "image" in fields:
        row[column] = bytes(sample.data)
    else:
        row["image"] = bytes(sample.data)
    for name, value in fields.items():
        row[name if name == "label" else _unused_name(name, row)] = value
    return row


def as_files(sample: Sample, taken: Collection[str]) -> dict[str, bytes]:
    """Return a sample's fields as files, by the suffix that follows the key in a name."""
    files: dict[str, bytes] = {}
    if sample.traits.column == WHOLE_ROW:
        return files
    for field, value in (sample.fields or {}).items():
        named = files_of(field, value) if sample.traits.column else [(field, value)]
        for name, data in named:
            files[_unused_name(name.replace("/", "_"), [*taken, *files])] = data
    return files


def _unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"other.{name}"
    return name


def files_of(field: str, value: Any) -> Iterator[tuple[str, bytes]]:
    """Yield the files that hold one field of a row, named so that WebDataset decodes them."""
    if isinstance(value, bytes | str):
        data = value.encode(errors="replace") if isinstance(value, str) else value
        if field.lower().rpartition(".")[2] not in _FILE_FIELDS:
            field += ".txt" if isinstance(value, str) else f".{_extension_of(data)}"
        yield field, data
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        buffer = io.BytesIO()
        np.save(buffer, value)
        yield f"{field}.npy", buffer.getvalue()
    elif _holds_bytes(value):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        for name, part in parts:
            yield from files_of(field if name == "bytes" else f"{field}_{name}", part)
    elif value is not None:
        yield f"{field}.json", as_json(value)


def as_json(value: object) -> bytes:
    def plain(unknown: Any) -> object:
        return unknown.tolist() if hasattr(unknown, "tolist") else str(unknown)

    return json.dumps(value, default=plain).encode()


def _extension_of(data: bytes) -> str:
    sniffed = names.sniff_extension(data)
    if sniffed == "bin" and b"\0" not in data and data.decode(errors="replace").encode() == data:
        return "txt"
    return sniffed


def _holds_bytes(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)
