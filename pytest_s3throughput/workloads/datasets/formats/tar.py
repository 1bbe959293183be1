"""Tar shards as in WebDataset: members with the same name up to the first dot are one sample."""

from __future__ import annotations

import gzip
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from ....model.errors import DataError, SettingError
from .. import names
from .base import Entry, Format, Remote, Sample, check_size, digest, slices

_GZIP_MAGIC = b"\x1f\x8b"
_END_MARKER = 2 * tarfile.BLOCKSIZE


class _Member(NamedTuple):
    is_image: bool
    is_data: bool
    offset: int
    length: int
    digest: int


@dataclass
class _Group:
    payload: _Member | None = None
    label: int = -1
    size: int = 0


class Tar(Format):
    extension = "tar"

    def write(self, samples: Iterable[Sample], path: Path) -> list[Entry]:
        entries = []
        with open(path, "wb") as file:

            def add(name: str, data: bytes) -> int:
                header = tarfile.TarInfo(name)
                header.size = len(data)
                file.write(header.tobuf(tarfile.PAX_FORMAT))
                offset = file.tell()
                file.writelines([data, bytes(-len(data) % tarfile.BLOCKSIZE)])
                return offset

            for key, extension, data, label in samples:
                offset = add(f"{key}.{extension or 'bin'}", data)
                entries.append(Entry(key, offset, len(data), label, digest(data)))
                if label >= 0:
                    add(f"{key}.cls", str(label).encode())
            file.write(bytes(_END_MARKER))
        return entries

    def scan(self, path: Path) -> Iterator[Entry]:
        with open(path, "rb") as raw:
            compressed = raw.read(2) == _GZIP_MAGIC
            if compressed and not _says_gzip(path.name):
                raise DataError("it is compressed with gzip; end its name in .tar.gz")
            raw.seek(0)
            try:
                groups = _read_groups(gzip.GzipFile(fileobj=raw) if compressed else raw)  # type: ignore[arg-type]
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise DataError(f"its gzip stream is truncated or damaged: {error}") from None
        payloads = [group.payload for group in groups.values() if group.payload]
        has_images = any(member.is_image for member in payloads)
        has_data = any(member.is_data for member in payloads)
        entries = []
        for key, group in groups.items():
            member = group.payload
            if member and (member.is_image or not has_images) and member.is_data == has_data:
                entry = Entry(key, member.offset, member.length, group.label, member.digest)
                entries.append(entry._replace(extra=group.size - member.length))
            elif group.label >= 0 or (member and member.is_data):
                lacking = "image" if has_images else "data"
                raise DataError(f"sample {key} has no {lacking}, unlike the shard's other samples")
        return iter(sorted(entries, key=lambda entry: entry.offset))

    def in_order(self, shard: Remote, entries: Iterable[Entry]) -> Iterator[bytes]:
        return slices(
            _inflated(shard.stream()) if _says_gzip(shard.name) else shard.stream(), entries
        )

    def at_random(self, shard: Remote) -> Callable[[Entry], bytes]:
        if _says_gzip(shard.name):
            raise SettingError(
                f"{shard.name} is compressed, so it cannot be read by ranges; "
                "use access='sequential', or repack it with s3_shard_sizes"
            )
        return super().at_random(shard)


def _says_gzip(name: str) -> bool:
    return name.lower().endswith("gz")


def _inflated(pieces: Iterable[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits=31)
    for piece in pieces:
        while piece:
            yield inflater.decompress(piece, 1 << 20)
            piece = inflater.unconsumed_tail
            if inflater.eof:  # parallel compressors write several streams in a row
                piece = inflater.unused_data.lstrip(b"\0")
                inflater = zlib.decompressobj(wbits=31)
    yield inflater.flush()


def _read_groups(file: IO[bytes]) -> dict[str, _Group]:
    groups: dict[str, _Group] = {}
    seen: set[str] = set()
    name = None
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for header in tar:
                name = posixpath.normpath(header.name).lstrip("/")
                if header.isdir() or names.is_clutter(name):
                    continue
                if not header.isreg() or header.issparse():
                    raise DataError(
                        f"member {name} is a link or a sparse file; "
                        "write the shard with tar --dereference --hard-dereference"
                    )
                if name in seen:
                    raise DataError(f"it holds member {name} twice")
                seen.add(name)
                check_size(f"member {name}", header.size)
                file.seek(header.offset_data)
                data = file.read(header.size)
                if len(data) < header.size:
                    raise DataError(f"it is truncated inside member {name}")
                _add_member(groups, name, header.offset_data, data)
            end = tar.offset
    except tarfile.TarError as error:
        where = f"truncated or damaged after member {name}" if name else "not a tar file"
        raise DataError(f"it is {where} ({error})") from None
    _check_end(file, end, name)
    return groups


def _add_member(groups: dict[str, _Group], name: str, offset: int, data: bytes) -> None:
    folder, slash, base = name.rpartition("/")
    group = groups.setdefault(folder + slash + base.partition(".")[0], _Group())
    extension = names.extension(name)
    if extension in names.LABEL_EXTENSIONS:
        label = names.parse_label(data)
        group.label = -1 if label is None else label
        return
    group.size += len(data)
    is_image, is_data = extension in names.IMAGE_EXTENSIONS, extension not in names.NOTE_EXTENSIONS
    if group.payload is None or (is_image, is_data) > group.payload[:2]:
        group.payload = _Member(is_image, is_data, offset, len(data), digest(data))


def _check_end(file: IO[bytes], end: int, last: str | None) -> None:
    """tarfile takes a bad header, or the end of the file, for the end of the archive."""
    file.seek(end)
    padding = 0
    while block := file.read(1 << 20):
        if block.strip(b"\0"):
            if len(block) < tarfile.BLOCKSIZE and not padding:
                break
            raise DataError(f"it has a bad header, or a second archive, after member {last}")
        padding += len(block)
    if padding < _END_MARKER:
        raise DataError(
            f"it is truncated after member {last}: the end-of-archive marker is missing"
        )


FORMAT = Tar()
