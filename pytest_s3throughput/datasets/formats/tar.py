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
from .. import names as grouping
from .. import names as labels
from ..names import Remarks
from .base import Entry, Format, Part, Sample, Traits, check_size, digest, digest_of
from .fields import as_files
from .files import HEAD, Forward, compression_of, inflated, local_shard

_END_MARKER = 2 * tarfile.BLOCKSIZE
_LONGEST_HEADER = 16 << 20
_METADATA = re.compile(r"__[^/]*__($|/)")
"""WebDataset passes over these."""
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
                key, label = sample.key, sample.label
                own = add(key, sample.extension or "bin", sample.data)
                files = as_files(sample, [own.name])
                if label >= 0 and not files.keys() & names.LABEL_EXTENSIONS:
                    add(key, "cls", str(label).encode())
                parts = tuple(add(key, *named) for named in files.items())
                entries.append(_entry(key, own, label, parts, Traits(own.name)))
            file.write(bytes(_END_MARKER))
        return entries

    def scan(self, path: Path, remarks: Remarks) -> list[Entry]:
        shard = local_shard(path)
        compression = compression_of(shard.read(0, HEAD))
        file = Forward(inflated(shard.stream(), compression), _LONGEST_HEADER)
        members, label_files = _read_members(file, remarks)
        groups = list(grouping.in_archive(members))
        payloads = [max(group.members, key=grouping.standing) for group in groups]
        kind = max((grouping.standing(name)[:3] for name in payloads), default=())
        entries = []
        for group, payload in zip(groups, payloads, strict=True):
            own = grouping.standing(payload)[:3]
            if own != kind or not own[0]:
                _leave_out(group, kind, remarks)
                continue
            stored = next((name for name in group.members if name in label_files), None)
            value = label_files[stored] if stored else None
            spent = payload, stored if labels.is_plain(value) else None
            parts = tuple(
                members[name]._replace(name=group.field(name))
                for name in group.members
                if name not in spent
            )
            label = labels.label_of(value, remarks, f"member {stored}")
            traits = Traits(group.field(payload), compression=compression)
            entries.append(_entry(group.key, members[payload], label, parts, traits))
        stems = {grouping.stem(name) for name in members}
        remarks.rival("WebDataset", len(stems) - len(entries))
        if len(groups) > len(stems):
            numbered = [group.members[0] for group in groups if group.key not in stems]
            remarks.note(_NUMBERED, numbered[0], len(numbered))
        return sorted(entries, key=lambda entry: (entry.offset, entry.length))


def _entry(
    key: str, payload: Part, label: labels.Label, parts: tuple[Part, ...], traits: Traits
) -> Entry:
    extra = sum(part.length for part in parts)
    return Entry(key, payload.offset, payload.length, label, payload.digest, extra, traits, parts)


def _leave_out(group: grouping.Group, kind: tuple[bool, ...], remarks: Remarks) -> None:
    """Notes may stand alone. Anything else that lacks what the others have is a broken sample."""
    if any(names.extension(name) not in names.NOTE_EXTENSIONS for name in group.members):
        lacking = "image" if kind[1] else "data"
        raise DataError(f"sample {group.key} has no {lacking}, unlike the shard's other samples")
    remarks.note("tar members left out, as of no sample", group.members[0], len(group.members))


def _read_members(file: Forward, remarks: Remarks) -> tuple[dict[str, Part], dict[str, bytes]]:
    """Each member's place, and what those that are labels hold."""
    members: dict[str, Part] = {}
    label_files: dict[str, bytes] = {}
    for name, header in _headers(file):
        if header.isdir():
            continue
        if names.is_clutter(name) or _METADATA.match(name):
            times = not names.is_resource_fork(name)
            remarks.note("tar members left out, as hidden or as metadata", name, times)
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
            if header.size <= labels.MAX_FILE_SIZE:
                label_files[name] = b"".join(pieces)
                pieces = [memoryview(label_files[name])]
        members[name] = Part(name, header.offset_data, *digest_of(pieces))
        if members[name].length < header.size:
            raise DataError(f"it is truncated inside member {name}")
    return members, label_files


def _headers(file: Any) -> Iterator[tuple[str, tarfile.TarInfo]]:
    name, position = None, -1
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for header in tar:
                if (
                    header.size < 0 or header.offset <= position
                ):  # tarfile would go round in circles
                    raise ValueError("a negative size")
                name, position = posixpath.normpath(header.name).lstrip("/"), header.offset
                yield name, header
            end = tar.offset
    # tarfile lets the errors of its own parsing through.
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        where = f"truncated or damaged after member {name}" if name else "not a tar file"
        raise DataError(f"it is {where} ({error})") from None
    _check_end(file, end, name)


def _check_end(file: Forward, end: int, last: str | None) -> None:
    """tarfile takes a bad header, or the end of the file, for the end of the archive."""
    file.seek(end)
    first = file.read(tarfile.BLOCKSIZE)
    padding = len(first)
    is_bad = padding == tarfile.BLOCKSIZE and any(first)
    for piece in () if is_bad else file.pieces(sys.maxsize):
        if is_bad := bytes(piece) != bytes(len(piece)):
            break
        padding += len(piece)
    if is_bad:
        raise DataError(f"it has a bad header, or a second archive, after member {last}")
    if padding < _END_MARKER:
        raise DataError(
            f"it is truncated after member {last}: the end-of-archive marker is missing"
        )


FORMAT = Tar()
