"""Tar shards as in WebDataset: members with the same name up to the first dot are one sample."""

from __future__ import annotations

import posixpath
import re
import sys
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...results.errors import DataError
from .. import names
from ..samples import (
    Entry,
    Part,
    Remarks,
    Sample,
    Traits,
    as_files,
    check_size,
    digest,
    length_and_digest,
)
from .base import Format, ForwardFile, Shard, inflated

_END_MARKER = 2 * tarfile.BLOCKSIZE
"""A tar file ends with two blocks of zeros."""
_LONGEST_HEADER = 16 << 20
"""tarfile reads an extended header whole, so a damaged length must be refused."""
_METADATA = re.compile(r"__[^/]*__($|/)")
"""Matches the members that WebDataset passes over."""
_NUMBERED = "tar members that are samples of their own, though WebDataset would join them by name"


class Tar(Format):
    extension = "tar"

    def write(self, samples: Iterable[Sample], path: Path) -> list[Entry]:
        entries = []
        with open(path, "wb") as file:

            def add(key: str, field: str, data: bytes) -> Part:
                header = tarfile.TarInfo(f"{key}.{field}")
                header.size = len(data)
                file.write(header.tobuf(tarfile.PAX_FORMAT))
                offset = file.tell()
                file.writelines([data, bytes(-len(data) % tarfile.BLOCKSIZE)])
                return Part(field, offset, len(data), digest(data))

            for sample in samples:
                payload = add(sample.key, sample.extension or "bin", sample.data)
                files = as_files(sample, [payload.name])
                if sample.label >= 0 and not files.keys() & names.LABEL_EXTENSIONS:
                    add(sample.key, "cls", str(sample.label).encode())
                parts = [add(sample.key, field, data) for field, data in files.items()]
                traits = Traits(payload.name)
                entries.append(Entry.of(sample.key, payload, sample.label, traits, parts))
            file.write(bytes(_END_MARKER))
        return entries

    def scan(self, shard: Shard, remarks: Remarks) -> list[Entry]:
        compression = shard.compression()
        file = ForwardFile(inflated(shard.stream(), compression), _LONGEST_HEADER)
        members, label_files = _read_members(file, remarks)
        groups = list(names.groups_in_archive(members))
        payloads = [max(group.members, key=names.standing) for group in groups]
        best = max(map(names.standing, payloads), default=names.standing(""))
        entries = []
        for group, payload in zip(groups, payloads, strict=True):
            if names.standing(payload).kind != best.kind or not best.is_no_label:
                _leave_out(group, "image" if best.is_image else "data", remarks)
                continue
            label_file = next((name for name in group.members if name in label_files), "")
            value = label_files.get(label_file)
            no_fields = [payload, label_file] if names.is_plain_label(value) else [payload]
            parts = [
                members[name]._replace(name=group.field(name))
                for name in group.members
                if name not in no_fields
            ]
            label = remarks.label_of(value, f"member {label_file}")
            traits = Traits(group.field(payload), compression=compression)
            entries.append(Entry.of(group.key, members[payload], label, traits, parts))
        stems = {names.stem(name) for name in members}
        remarks.rival("WebDataset", len(stems) - len(entries))
        if len(groups) > len(stems):
            numbered = [group.members[0] for group in groups if group.key not in stems]
            remarks.note(_NUMBERED, numbered[0], len(numbered))
        return sorted(entries, key=lambda entry: (entry.offset, entry.length))


def _leave_out(group: names.Group, lacking: str, remarks: Remarks) -> None:
    """Pass over notes that stand alone. Any other group without a payload is a broken sample."""
    if any(names.extension(name) not in names.NOTE_EXTENSIONS for name in group.members):
        raise DataError(f"sample {group.key} has no {lacking}, unlike the shard's other samples")
    remarks.note(
        "tar members left out, as they belong to no sample", group.members[0], len(group.members)
    )


def _read_members(file: ForwardFile, remarks: Remarks) -> tuple[dict[str, Part], dict[str, bytes]]:
    """Return the place of each member, and the content of those that are labels."""
    members: dict[str, Part] = {}
    label_files: dict[str, bytes] = {}
    for name, header in _headers(file):
        if header.isdir() or names.is_resource_fork(name):
            continue
        if names.is_clutter(name) or _METADATA.match(name):
            remarks.note("tar members left out, as hidden or as metadata", name)
            continue
        if not header.isreg() or header.issparse():
            raise DataError(
                f"member {name} is a link or a sparse file; "
                "write the shard with tar --dereference --hard-dereference"
            )
        if name in members:
            raise DataError(f"it holds member {name} twice")
        check_size(f"member {name}", header.size)
        file.seek(header.offset_data)
        pieces: Iterable[memoryview] = file.pieces(header.size)
        if names.extension(name) in names.LABEL_EXTENSIONS:
            label_files[name] = b""
            if header.size <= names.MAX_LABEL_FILE_SIZE:
                label_files[name] = b"".join(pieces)
                pieces = [memoryview(label_files[name])]
        members[name] = Part(name, header.offset_data, *length_and_digest(pieces))
        if members[name].length < header.size:
            raise DataError(f"it is truncated inside member {name}")
    return members, label_files


def _headers(file: Any) -> Iterator[tuple[str, tarfile.TarInfo]]:
    name = None
    position = -1
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for header in tar:
                if header.size < 0 or header.offset <= position:
                    raise ValueError("a negative size")  # tarfile would go round in circles.
                name = posixpath.normpath(header.name).lstrip("/")
                position = header.offset
                yield name, header
            end = tar.offset
    # tarfile lets the errors of its own parsing through.
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        problem = f"truncated or damaged after member {name}" if name else "not a tar file"
        raise DataError(f"it is {problem} ({error})") from None
    _check_end(file, end, name)


def _check_end(file: ForwardFile, end: int, last: str | None) -> None:
    """Check that only zeros follow. tarfile also stops at a bad header or the end of the file."""
    file.seek(end)
    block = file.read(tarfile.BLOCKSIZE)
    if len(block) == tarfile.BLOCKSIZE:
        rest = map(bytes, file.pieces(sys.maxsize))
        if any(block) or any(piece != bytes(len(piece)) for piece in rest):
            raise DataError(f"it has a bad header, or a second archive, after member {last}")
    if file.tell() - end < _END_MARKER:
        raise DataError(
            f"it is truncated after member {last}: the end-of-archive marker is missing"
        )
