"""Lays samples out as objects or shards, in parallel and in bounded memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
import simplejpeg

from ..backends.stores import Store
from ..results.errors import DataError, SettingError
from ..runtime.disk import Disk
from ..runtime.progress import Progress
from ..runtime.threads import parallel_map, usable_cores
from . import names
from .formats import OBJECTS, TOKENS, load_format
from .formats.base import Entry, Fields, Part, Sample, Traits, digest
from .formats.fields import as_files
from .formats.files import local_shard
from .index import Index, IndexBuilder
from .names import Remarks
from .source import SharedCopies, Source, scan_shard
from .spec import DatasetSpec

# A source's samples with all their fields, to be laid out anew.


class SourceSamples:
    def __init__(self, source: Source, index: Index) -> None:
        if source.format in ("mds", "litdata"):
            raise SettingError(
                f"{source.store.uri} cannot be repacked: only its own library can decode "
                f"{source.format} records"
            )
        self._source, self._index, self._uri = source, index, source.store.uri
        self._copy: Callable[[str], contextlib.AbstractContextManager[Path]] = source.fetch

    @contextlib.contextmanager
    def reading(self, parts: Iterable[range]) -> Iterator[None]:
        """Around a call of `read` for each of `parts`, which share their shards' copies."""
        source, index = self._source, self._index
        uses = [number for part in parts for number in self._objects_of(part)]
        if distinct := list(set(uses)):
            size = int(index.sizes[distinct].sum())
            size += int(index.extras[distinct].sum()) if source.format == OBJECTS else 0
            source.account.announce(f"repacking {self._uri}", size, len(distinct))
        shards = map(index.name, uses if source.format != OBJECTS else ())
        with contextlib.closing(SharedCopies(source.fetch, shards)) as copies:
            self._copy = copies.use
            try:
                yield
            finally:
                self._copy = source.fetch

    def read(self, wanted: range) -> Iterator[Sample]:
        source, index = self._source, self._index
        if source.format == OBJECTS:
            yield from parallel_map(self._of_objects, wanted, source.store.threads)
            return
        for number in self._objects_of(wanted):
            name, inside = index.name(number), index.samples_of(number)
            shared = range(max(inside.start, wanted.start), min(inside.stop, wanted.stop))
            entries = [index.entry(sample, with_parts=True) for sample in shared]
            with self._copy(name) as path:
                contents = source.reader.in_order(local_shard(path, name), entries, whole=True)
                try:
                    for entry, (data, fields) in zip(entries, contents, strict=False):
                        if digest(data) != entry.digest:
                            raise DataError("it changed while it was read")
                        yield self._sample(entry, data, fields or {})
                except DataError as error:
                    raise DataError(f"cannot read {self._uri}{name}: {error}") from None

    def _objects_of(self, samples: range) -> range:
        return range(self._index.object_of(samples[0]), self._index.object_of(samples[-1]) + 1)

    def _sample(self, entry: Entry, data: bytes, fields: Fields) -> Sample:
        traits, sniffed = entry.traits, names.sniff_extension(data)
        extension = traits.extension or sniffed
        if {extension.lower(), sniffed} <= names.IMAGE_EXTENSIONS:
            extension = sniffed
        if traits.dtype and self._source.format != TOKENS:
            fields = fields | {"array": {"dtype": traits.dtype, "shape": [*traits.shape]}}
        return Sample(entry.key, extension, data, int(entry.label), fields, traits)

    def _of_objects(self, sample: int) -> Sample:
        index = self._index
        entry = index.entry(sample, with_parts=True)
        data = self._object(index.name(sample), entry.length)
        fields = {
            it.name: self._object(index.companion(it.offset), it.length) for it in entry.parts
        }
        return Sample(entry.key, entry.traits.extension, data, int(entry.label), fields)

    def _object(self, name: str, size: int) -> bytes:
        data = self._source.read(name)
        if data is None or len(data) != size:
            raise DataError(f"{self._uri}{name} was changed or deleted after it was listed")
        return data


# Seeded samples: JPEGs of noise, the hardest kind to decode for their size, or tokens.

CLASSES = 100
VOCABULARY = 50_257
"""GPT-2's."""
MAX_JPEG_SIZE = 32 * 10**6
"""Larger samples are random bytes: volumes of that size are not stored as one JPEG."""
_OFFSETS = 1 << 22
_QUALITY = 75
_JPEG_HEADER = 623
_BYTES_PER_PIXEL = 0.597
_ASPECT = 4 / 3


class Synthesizer:
    def __init__(self, sample_size: int, seed: int) -> None:
        self._size, self._seed = sample_size, seed
        pixels = max(sample_size - _JPEG_HEADER, 1) / _BYTES_PER_PIXEL
        # Whole 16-pixel blocks in one direction keep the size close to what was asked.
        self._height = max(1, round(math.sqrt(pixels / _ASPECT) / 16)) * 16
        self._width = max(1, round(pixels / self._height))
        if sample_size <= MAX_JPEG_SIZE:
            # Each image is a different window on one pool, since drawing noise costs as much
            # as a third of encoding it.
            length = _OFFSETS + self._height * self._width * 3
            self._noise = np.frombuffer(np.random.default_rng(seed).bytes(length), np.uint8)

    def sample(self, number: int) -> Sample:
        label = (number + self._seed) % CLASSES
        key = f"{label:03d}/{number:08d}"
        if self._size > MAX_JPEG_SIZE:
            data = np.random.default_rng([self._seed, number]).bytes(self._size)
            return Sample(key, "bin", data, label)
        offset = number * 1_000_003 % _OFFSETS
        pixels = self._noise[offset : offset + self._height * self._width * 3]
        image = pixels.reshape(self._height, self._width, 3)
        data = simplejpeg.encode_jpeg(image, quality=_QUALITY, colorsubsampling="420")
        return Sample(key, "jpg", data, label)


def token_sample(length: int, seed: int, number: int) -> Sample:
    tokens = np.random.default_rng([seed, number]).integers(
        VOCABULARY, size=length, dtype=np.uint16
    )
    traits = Traits("bin", dtype="<u2", shape=(length,))
    return Sample(f"{number:08d}", "bin", tokens.astype("<u2").tobytes(), -1, None, traits)


def encoder_version(has_tokens: bool = False) -> str:
    """Of the library that decides the samples' bytes."""
    return str((np if has_tokens else simplejpeg).__version__)


_MAX_SHARDS_AT_ONCE = 8
_OVERHEAD_OF_SAMPLE, _OVERHEAD_OF_SHARD = 256, 1 << 16


class Written(NamedTuple):
    name: str
    size: int
    entries: list[Entry]


@dataclass(frozen=True)
class Plan:
    """Which samples go into which object, known before any is made."""

    format: str
    samples: int
    size: int
    shards: Sequence[range]
    """Empty for one object per sample."""
    read: Callable[[range], Iterable[Sample]]
    cheap_to_pick: bool = False
    """Whether samples can be made one by one, in any order."""
    reading: Callable[[Iterable[range]], contextlib.AbstractContextManager[object]] = (
        contextlib.nullcontext
    )
    """Entered around the reading of these ranges. May refuse them."""
    remarks: Remarks = field(default_factory=Remarks)

    @property
    def objects(self) -> int:
        return len(self.shards) or self.samples

    def shard_name(self, number: int) -> str:
        return f"shard-{number:06d}.{load_format(self.format).extension}"


@dataclass(frozen=True)
class _EvenShards(Sequence[range]):
    """Not a list, which for millions of shards would take gigabytes before any limit applies."""

    starts: range

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, at: int) -> range: ...
    @overload
    def __getitem__(self, at: slice) -> list[range]: ...
    def __getitem__(self, at: int | slice) -> range | list[range]:
        if isinstance(at, slice):
            return [self[number] for number in range(len(self))[at]]
        return range(self.starts[at], min(self.starts[at] + self.starts.step, self.starts.stop))


def plan_synthetic(spec: DatasetSpec) -> Plan:
    assert spec.samples and spec.format
    shards = _EvenShards(range(0, spec.samples if spec.shard_size else 0, spec.samples_per_shard))
    make: Callable[[int], Sample]
    if spec.has_tokens:
        make = partial(token_sample, spec.sequence_length or 0, spec.seed)
    else:
        make = Synthesizer(spec.sample_size, spec.seed).sample

    def read(wanted: range) -> Iterable[Sample]:
        if (
            shards
            and not spec.has_tokens
            and min(len(shards), _MAX_SHARDS_AT_ONCE) < usable_cores()
        ):
            return parallel_map(make, wanted, usable_cores())
        return map(make, wanted)

    remarks, size = (
        Remarks(sequence_length=spec.sequence_length or 0),
        spec.samples * spec.sample_size,
    )
    return Plan(spec.format, spec.samples, size, shards, read, True, remarks=remarks)


def plan_repack(source: Source, index: Index, format: str, shard_size: int | None) -> Plan:
    shards, first, filled = [], 0, 0
    lengths = index.lengths + index.extras
    for number, length in enumerate(lengths.tolist() if shard_size else ()):
        if filled and filled + length > (shard_size or 0):
            shards.append(range(first, number))
            first, filled = number, 0
        filled += length
    if shard_size:
        shards.append(range(first, len(index)))
    samples, size = SourceSamples(source, index), int(lengths.sum())
    remarks = replace(index.remarks, rivals={}, tokens=0)  # those are of the old layout
    return Plan(format, len(index), size, shards, samples.read, False, samples.reading, remarks)


def _room_for(plan: Plan, shard: range) -> int:
    return (plan.size // plan.samples + _OVERHEAD_OF_SAMPLE) * len(shard) + _OVERHEAD_OF_SHARD


def require_room_for_shards(plan: Plan, numbers: Sequence[int], store: Store) -> None:
    """Beforehand, since HDF5 crashes the process if its disk fills while it writes."""
    at_once = [_room_for(plan, plan.shards[number]) for number in numbers[: shard_threads(store)]]
    Disk.temporary().require(sum(at_once), "the shards in the making")


def write_shard(plan: Plan, number: int, store: Store) -> Written:
    name = plan.shard_name(number)
    disk = Disk.temporary()
    disk.require(_room_for(plan, plan.shards[number]), "a shard in the making")
    with disk.scratch("shard") as folder:
        path = folder / name
        format, given = load_format(plan.format), list[Traits]()

        def samples() -> Iterator[Sample]:
            for sample in _with_member_keys(plan.read(plan.shards[number])):
                given.append(sample.traits)
                yield sample

        with disk.writing():
            entries = format.write(samples(), path)
        entries = entries or scan_shard(format, path, name)
        if len(entries) != len(given):
            raise DataError(f"{name} was given {len(given)} samples and holds {len(entries)}")
        size = path.stat().st_size
        store.take_file(name, path)
    return Written(name, size, [*map(_with_array, entries, given)])


def _with_array(entry: Entry, given: Traits) -> Entry:
    return entry._replace(traits=entry.traits._replace(dtype=given.dtype, shape=given.shape))


def write(plan: Plan, store: Store, progress: Progress) -> Index:
    store.require_room(plan.size)
    require_room_for_shards(plan, range(len(plan.shards)), store)
    if plan.format == OBJECTS:
        written = _write_objects(plan, store)
    else:
        written = parallel_map(
            lambda number: write_shard(plan, number, store),
            range(len(plan.shards)),
            shard_threads(store),
        )
    builder = IndexBuilder(is_loose=plan.format == OBJECTS)
    builder.remarks.add(plan.remarks)
    with plan.reading(plan.shards or [range(plan.samples)]), contextlib.closing(written):
        for name, size, entries in written:
            if plan.format == OBJECTS:
                entries = [_with_companions(entry, builder) for entry in entries]
            if length := plan.remarks.sequence_length:
                builder.remarks.add_tokens(len(entries) * length, length)
            builder.add(name, size, entries)
            progress.update(f"writing {len(builder):,} of {plan.samples:,} samples to {store.uri}")
    progress.clear()
    return builder.finish()


def _with_companions(entry: Entry, builder: IndexBuilder) -> Entry:
    numbered = (
        part._replace(offset=builder.add_companion(f"{entry.key}.{part.name}", part.length))
        for part in entry.parts
    )
    return entry._replace(parts=tuple(numbered))


def shard_threads(store: Store) -> int:
    return min(max(usable_cores(), store.threads // 4), _MAX_SHARDS_AT_ONCE)


def _write_objects(plan: Plan, store: Store) -> Generator[Written, None, None]:
    def upload(sample: Sample) -> Written:
        key, extension, size = sample.key, sample.extension or "bin", len(sample.data)
        files = as_files(sample, [extension])
        for name, data in {extension: bytes(sample.data), **files}.items():
            store.write(f"{key}.{name}", data)
        parts = tuple(Part(name, 0, len(data), digest(data)) for name, data in files.items())
        extra, traits = sum(part.length for part in parts), Traits(extension)
        entry = Entry(key, 0, size, sample.label, digest(sample.data), extra, traits, parts)
        return Written(f"{key}.{extension}", size, [_with_array(entry, sample.traits)])

    def make_and_upload(number: int) -> Written:
        (sample,) = plan.read(range(number, number + 1))
        return upload(sample)

    threads = max(usable_cores(), store.threads)
    if plan.cheap_to_pick:
        return parallel_map(make_and_upload, range(plan.samples), threads)
    return parallel_map(upload, _with_member_keys(plan.read(range(plan.samples))), threads)


def _with_member_keys(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Keys that stay apart as names: a dot would end a tar member's key, and twins would merge."""
    used: set[str] = set()
    for sample in samples:
        *folders, base = [part for part in sample.key.split("/") if part] or ["_"]
        folders = [
            f"_{folder}" if names.is_clutter(f"{folder}/x") else folder for folder in folders
        ]
        key = "/".join([*folders, base.replace(".", "_")])
        if key in used or names.is_clutter(key):
            key = "/".join([*folders, f"{len(used)}~{base.replace('.', '_')}~"])
        used.add(key)
        yield sample._replace(key=key)


def copy(source: Source, index: Index, store: Store, progress: Progress) -> None:
    """A source's objects as they are."""
    files = dict(index.files())
    store.require_room(sum(files.values()))

    def copy_one(name: str) -> None:
        with source.store.local_copy(name) as path:
            store.write_file(name, path)

    with contextlib.closing(parallel_map(copy_one, files, store.threads)) as copies:
        for done, _ in enumerate(copies, start=1):
            progress.update(f"copying {done:,} of {len(files):,} objects to {store.uri}")
    progress.clear()
