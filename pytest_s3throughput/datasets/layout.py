"""Writes a dataset as objects or shards, in parallel and in bounded memory.

A `Plan` says which samples go into which object. Its samples are synthetic, or those of a source
that is repacked.
"""

from __future__ import annotations

import array
import contextlib
import functools
import math
import pickle
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import simplejpeg

from ..backends.stores import Store
from ..results.errors import DataError, SettingError
from ..runtime.disk import Disk
from ..runtime.progress import Progress
from ..runtime.threads import parallel_map, usable_cores
from . import names
from .formats import OBJECTS, TOKENS, load_format
from .formats.base import Content, Shard, local_shard, naming, scan_shard
from .index import Index, IndexBuilder
from .samples import Entry, Fields, Part, Remarks, Sample, Traits, as_files, digest
from .source import Source
from .spec import DatasetSpec

_CLASSES = 100
"""Labels only have to vary. Another number would change the datasets that users have stored."""
_VOCABULARY = 50_257
"""The size of GPT-2's vocabulary."""
_MAX_JPEG_SIZE = 32 * 10**6
"""Larger samples are random bytes, since volumes of that size are not stored as one JPEG."""
_NOISE_OFFSETS = 1 << 22
"""The number of places in the pool of noise at which an image can begin."""
_NOISE_STRIDE = 1_000_003
"""The stride is odd, so that no two of the first `_NOISE_OFFSETS` samples are alike."""
_ASPECT = 4 / 3
"""Most photographs have this shape."""
_QUALITY = 75
"""This is the default of libjpeg and Pillow."""
# These two give the size of a JPEG of noise at that quality.
_JPEG_HEADER = 623
_BYTES_PER_PIXEL = 0.597

_MOST_PASSES = 2
"""A source shard that straddles two new ones is decoded twice, which spares the temporary disk."""
_ROOM_FOR_SPOOL = 5
"""A spool of JSON takes twice its samples' size, two may overlap, and the new shards need room."""
_MAX_SHARDS_AT_ONCE = 8
"""Each shard takes up room in the temporary folder while it is written."""
# The check for free room allows these bytes for keys, labels, headers and footers.
_OVERHEAD_OF_SAMPLE = 256
_OVERHEAD_OF_SHARD = 1 << 16


class Synthesizer:
    """Makes seeded JPEGs of noise, which is the hardest kind to decode for its size."""

    def __init__(self, sample_size: int, seed: int) -> None:
        self._size = sample_size
        self._seed = seed
        pixels = max(sample_size - _JPEG_HEADER, 1) / _BYTES_PER_PIXEL
        # Whole 16-pixel blocks in one direction keep the size close to what was asked.
        self._height = max(1, round(math.sqrt(pixels / _ASPECT) / 16)) * 16
        self._width = max(1, round(pixels / self._height))
        if sample_size <= _MAX_JPEG_SIZE:
            # Each image is a different window on one pool, since drawing noise costs as much
            # as a third of encoding it.
            length = _NOISE_OFFSETS + self._height * self._width * 3
            self._noise = np.frombuffer(np.random.default_rng(seed).bytes(length), np.uint8)

    def sample(self, number: int) -> Sample:
        label = (number + self._seed) % _CLASSES
        key = f"{label:03d}/{number:08d}"
        if self._size > _MAX_JPEG_SIZE:
            data = np.random.default_rng([self._seed, number]).bytes(self._size)
            return Sample(key, "bin", data, label)
        offset = number * _NOISE_STRIDE % _NOISE_OFFSETS
        pixels = self._noise[offset : offset + self._height * self._width * 3]
        image = pixels.reshape(self._height, self._width, 3)
        data = simplejpeg.encode_jpeg(image, quality=_QUALITY, colorsubsampling="420")
        return Sample(key, "jpg", data, label)


def _token_sample(length: int, seed: int, number: int) -> Sample:
    generator = np.random.default_rng([seed, number])
    tokens = generator.integers(_VOCABULARY, size=length, dtype=np.uint16)
    traits = Traits("bin", dtype="<u2", shape=(length,))
    return Sample(f"{number:08d}", "bin", tokens.astype("<u2").tobytes(), -1, None, traits)


def encoder_version(spec: DatasetSpec) -> str:
    """Return the version of the library that decides the bytes of the synthetic samples."""
    library = np if spec.has_tokens else simplejpeg
    return str(library.__version__)


_Reader = Callable[[range], Iterator[Sample]]
"""Yields those samples of one source shard that have these numbers."""


class SourceSamples:
    """Reads a source's samples with all their fields, so that they can be repacked."""

    def __init__(self, source: Source, index: Index) -> None:
        if source.format in ("mds", "litdata"):
            raise SettingError(
                f"{source.store.uri} cannot be repacked: only its own library can decode "
                f"{source.format} records"
            )
        self._source = source
        self._index = index
        self._uri = source.store.uri
        # Several new shards may take samples from one source shard, and they share its reader.
        self._readers: dict[int, _Reader] = {}
        self._uses_left: Counter[int] = Counter()
        self._locks: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._cleanups: dict[int, contextlib.ExitStack] = defaultdict(contextlib.ExitStack)

    @contextlib.contextmanager
    def reading(self, ranges: Iterable[range]) -> Iterator[None]:
        """Price one `read` of each of `ranges`, and keep each shard's copy until its last read."""
        self._uses_left = Counter(
            number for samples in ranges for number in self._objects_of(samples)
        )
        if objects := list(self._uses_left):
            size = int(self._index.sizes[objects].sum())
            if self._source.format == OBJECTS:
                size += int(self._index.extras[objects].sum())
            self._source.account.announce(f"repacking {self._uri}", size, len(objects))
        try:
            yield
        finally:
            for cleanup in list(self._cleanups.values()):
                cleanup.close()

    @contextlib.contextmanager
    def _shared_reader(self, shard: int) -> Iterator[_Reader]:
        with self._locks[shard]:
            if shard not in self._readers:
                self._readers[shard] = self._cleanups[shard].enter_context(self._reader(shard))
        yield self._readers[shard]
        with self._locks[shard]:
            self._uses_left[shard] -= 1
            if not self._uses_left[shard]:
                del self._readers[shard]
                self._cleanups[shard].close()

    @contextlib.contextmanager
    def _reader(self, shard: int) -> Iterator[_Reader]:
        name = self._index.name(shard)
        with self._source.fetch(name) as path:
            read = functools.partial(self._read_shard, local_shard(path, name))
            if self._is_worth_spooling(shard):
                with _spooled(read, self._index.samples_of(shard)) as read_spool:
                    yield read_spool
            else:
                yield read

    def _is_worth_spooling(self, shard: int) -> bool:
        """Return whether many reads would each decode the shard from its start, and a copy fits."""
        index = self._index
        inside = index.samples_of(shard)
        if not inside or self._uses_left[shard] <= _MOST_PASSES:
            return False
        if self._source.shard_format.can_skip_to(index.entry(inside[0])):
            return False
        rows = slice(inside.start, inside.stop)
        size = int(index.lengths[rows].sum() + index.extras[rows].sum())
        free = Disk.temporary().free()
        return free is None or _ROOM_FOR_SPOOL * size < free

    def read(self, wanted: range) -> Iterator[Sample]:
        """Yield the samples that have these numbers, each checked against the index."""
        source = self._source
        if source.format == OBJECTS:
            yield from parallel_map(self._read_loose_sample, wanted, source.store.threads)
            return
        for number in self._objects_of(wanted):
            inside = self._index.samples_of(number)
            overlap = range(max(inside.start, wanted.start), min(inside.stop, wanted.stop))
            with self._shared_reader(number) as read:
                yield from read(overlap)

    def _read_shard(self, shard: Shard, wanted: range) -> Iterator[Sample]:
        entries = [self._index.entry(sample, with_parts=True) for sample in wanted]
        with naming(self._uri + shard.name):
            contents = self._contents(shard, entries)
            for entry, (data, fields) in zip(entries, contents, strict=False):
                if digest(data) != entry.digest:
                    raise DataError("it changed while it was read")
                yield self._sample(entry, data, fields or {})

    def _contents(self, shard: Shard, entries: list[Entry]) -> Iterator[Content]:
        """Skip to the entries where offsets allow it, since many new shards may share this one."""
        format = self._source.shard_format
        if format.seeks or any(entry.traits.compression for entry in entries):
            return format.in_order(shard, entries, with_fields=True)
        return map(format.at_random(shard, with_fields=True), entries)

    def _objects_of(self, samples: range) -> range:
        return range(self._index.object_of(samples[0]), self._index.object_of(samples[-1]) + 1)

    def _sample(self, entry: Entry, data: bytes, fields: Fields) -> Sample:
        traits = entry.traits
        sniffed = names.sniff_extension(data)
        extension = traits.extension or sniffed
        if {extension.lower(), sniffed} <= names.IMAGE_EXTENSIONS:
            extension = sniffed
        if traits.dtype and self._source.format != TOKENS:
            fields = fields | {"array": {"dtype": traits.dtype, "shape": list(traits.shape)}}
        return Sample(entry.key, extension, data, int(entry.label), fields, traits)

    def _read_loose_sample(self, sample: int) -> Sample:
        entry = self._index.entry(sample, with_parts=True)
        data = self._read_object(self._index.name(sample), entry.length)
        fields = {
            part.name: self._read_object(self._index.companion(part.offset), part.length)
            for part in entry.parts
        }
        return Sample(entry.key, entry.traits.extension, data, int(entry.label), fields)

    def _read_object(self, name: str, size: int) -> bytes:
        data = self._source.read(name)
        if data is None or len(data) != size:
            raise DataError(f"{self._uri}{name} was changed or deleted after it was listed")
        return data


@contextlib.contextmanager
def _spooled(read: _Reader, numbers: range) -> Iterator[_Reader]:
    """Decode these samples into a temporary file, and yield a reader that can skip to any one."""
    disk = Disk.temporary()
    with disk.scratch("samples") as folder:
        path = folder / "samples.pickle"
        offsets = array.array("q")
        with disk.writing(), open(path, "wb") as spool:
            for sample in read(numbers):
                offsets.append(spool.tell())
                pickle.dump(sample, spool)

        def read_spool(wanted: range) -> Iterator[Sample]:
            with open(path, "rb") as file:
                file.seek(offsets[wanted.start - numbers.start])
                for _ in wanted:
                    yield pickle.load(file)

        yield read_spool


@dataclass(frozen=True)
class Plan:
    """Which samples go into which object. It is known before any sample is made or read."""

    format: str
    samples: int
    size: int
    shard_starts: Sequence[int]
    """The first sample of each shard. It is empty if each sample is an object."""
    remarks: Remarks
    read: Callable[[range], Iterable[Sample]]
    reading: Callable[[Iterable[range]], contextlib.AbstractContextManager[object]] = (
        contextlib.nullcontext
    )
    """Wraps the reads of the given ranges, and raises if they would pass the transfer cap."""
    make: Callable[[int], Sample] | None = None
    """Makes any one sample by its number, if the samples are synthetic."""

    @property
    def shards(self) -> int:
        return len(self.shard_starts)

    @property
    def objects(self) -> int:
        return self.shards or self.samples

    def samples_of(self, shard: int) -> range:
        stop = self.shard_starts[shard + 1] if shard + 1 < self.shards else self.samples
        return range(self.shard_starts[shard], stop)

    def shard_name(self, shard: int) -> str:
        return f"shard-{shard:06d}.{load_format(self.format).extension}"

    def room_for(self, shard: int) -> int:
        """Estimate the bytes that a shard will take on the disk."""
        per_sample = self.size // self.samples + _OVERHEAD_OF_SAMPLE
        return per_sample * len(self.samples_of(shard)) + _OVERHEAD_OF_SHARD


def plan_synthetic(spec: DatasetSpec) -> Plan:
    assert spec.samples and spec.format
    # A list of millions of shards would take gigabytes before any limit applied.
    starts = range(0, spec.samples if spec.shard_size else 0, spec.samples_per_shard)
    length = spec.sequence_length or 0
    make: Callable[[int], Sample]
    if spec.has_tokens:
        make = functools.partial(_token_sample, length, spec.seed)
    else:
        make = Synthesizer(spec.sample_size, spec.seed).sample
    leaves_cores_idle = min(len(starts), _MAX_SHARDS_AT_ONCE) < usable_cores()

    def read(wanted: range) -> Iterable[Sample]:
        if leaves_cores_idle and not spec.has_tokens:
            return parallel_map(make, wanted, usable_cores())
        return map(make, wanted)

    size = spec.samples * spec.sample_size
    remarks = Remarks(sequence_length=length)
    return Plan(spec.format, spec.samples, size, starts, remarks, read, make=make)


def plan_repack(source: Source, index: Index, format: str, shard_size: int | None) -> Plan:
    """Plan shards of at most `shard_size` bytes, or without a size an object for each sample."""
    lengths = index.lengths + index.extras
    starts = []
    if shard_size:
        starts.append(0)
        filled = 0
        for number, length in enumerate(lengths.tolist()):
            if filled and filled + length > shard_size:
                starts.append(number)
                filled = 0
            filled += length
    samples = SourceSamples(source, index)
    remarks = replace(index.remarks, rivals={}, tokens=0)  # These describe the old layout.

    def read(wanted: range) -> Iterable[Sample]:
        return _with_member_keys(samples.read(wanted))

    return Plan(format, len(index), int(lengths.sum()), starts, remarks, read, samples.reading)


class Written(NamedTuple):
    name: str
    size: int
    entries: list[Entry]


def write(plan: Plan, store: Store, progress: Progress) -> Index:
    """Write the planned dataset into `store`, and return its index."""
    store.require_room(plan.size)
    is_loose = plan.format == OBJECTS
    ranges: Iterable[range]
    if is_loose:
        ranges = [range(plan.samples)]
        written = _write_objects(plan, store)
    else:
        shards = range(plan.shards)
        ranges = map(plan.samples_of, shards)
        threads = threads_with_room(plan, shards, store)
        written = parallel_map(lambda number: write_shard(plan, number, store), shards, threads)
    builder = IndexBuilder()
    builder.remarks.add(plan.remarks)
    with plan.reading(ranges), contextlib.closing(written):
        for name, size, entries in written:
            if is_loose:
                entries = [_with_companions(entry, builder) for entry in entries]
            if length := plan.remarks.sequence_length:
                builder.remarks.add_tokens(len(entries) * length, length)
            builder.add(name, size, entries)
            done = builder.samples
            progress.update(f"writing {done:,} of {plan.samples:,} samples to {store.uri}")
    progress.clear()
    return builder.index(is_loose)


def threads_with_room(plan: Plan, shards: Sequence[int], store: Store) -> int:
    """Return how many of `shards` to write at once, or raise if that many would not fit.

    This is checked beforehand, since HDF5 crashes the process if its disk fills while it writes.
    """
    threads = min(max(usable_cores(), store.threads // 4), _MAX_SHARDS_AT_ONCE)
    Disk.temporary().require(sum(map(plan.room_for, shards[:threads])), "the shards in the making")
    return threads


def write_shard(plan: Plan, number: int, store: Store) -> Written:
    """Write one shard in the temporary folder, and then move it into `store`."""
    name = plan.shard_name(number)
    format = load_format(plan.format)
    given_traits = []

    def samples() -> Iterator[Sample]:
        for sample in plan.read(plan.samples_of(number)):
            given_traits.append(sample.traits)
            yield sample

    disk = Disk.temporary()
    disk.require(plan.room_for(number), "a shard in the making")
    with disk.scratch("shard") as folder:
        path = folder / name
        with disk.writing():
            entries = format.write(samples(), path)
        if entries is None:
            entries = scan_shard(format, path, name)
        if len(entries) != len(given_traits):
            raise DataError(
                f"{name} was given {len(given_traits)} samples and holds {len(entries)}"
            )
        size = path.stat().st_size
        store.take_file(name, path)
    return Written(name, size, list(map(_with_array_type, entries, given_traits)))


def _with_array_type(entry: Entry, given: Traits) -> Entry:
    """Keep an array's type and shape in the index, since the shard holds only its bytes."""
    return entry._replace(traits=entry.traits._replace(dtype=given.dtype, shape=given.shape))


def _write_objects(plan: Plan, store: Store) -> Generator[Written, None, None]:
    write_object = functools.partial(_write_object, store=store)
    threads = max(usable_cores(), store.threads)
    if make := plan.make:  # No sample then waits in a queue, which matters if they are large.
        return parallel_map(lambda number: write_object(make(number)), range(plan.samples), threads)
    return parallel_map(write_object, plan.read(range(plan.samples)), threads)


def _write_object(sample: Sample, store: Store) -> Written:
    """Write a sample's payload as one object, and each of its fields as another."""
    extension = sample.extension or "bin"
    files = {extension: bytes(sample.data)} | as_files(sample, [extension])
    for field, data in files.items():
        store.write(f"{sample.key}.{field}", data)
    payload, *parts = (Part(field, 0, len(data), digest(data)) for field, data in files.items())
    traits = Traits(extension, dtype=sample.traits.dtype, shape=sample.traits.shape)
    entry = Entry.of(sample.key, payload, sample.label, traits, parts)
    return Written(f"{sample.key}.{extension}", payload.length, [entry])


def _with_companions(entry: Entry, builder: IndexBuilder) -> Entry:
    """Add a loose sample's other files to the index, and give its parts their numbers there."""
    numbered = (
        part._replace(offset=builder.add_companion(f"{entry.key}.{part.name}", part.length))
        for part in entry.parts
    )
    return entry._replace(parts=tuple(numbered))


def _with_member_keys(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Make keys safe as file names: in a tar, a dot ends a key and equal keys merge."""
    used: set[str] = set()
    for sample in samples:
        *folders, base = [part for part in sample.key.split("/") if part] or ["_"]
        folders = [f"_{name}" if names.is_clutter(f"{name}/x") else name for name in folders]
        base = base.replace(".", "_")
        key = "/".join([*folders, base])
        if key in used or names.is_clutter(key):
            key = "/".join([*folders, f"{len(used)}~{base}~"])
        used.add(key)
        yield sample._replace(key=key)


def copy(source: Source, index: Index, store: Store, progress: Progress) -> None:
    """Copy a source's objects into `store` as they are."""
    files = dict(index.files())
    store.require_room(sum(files.values()))

    def copy_object(name: str) -> None:
        with source.store.local_copy(name) as path:
            store.write_file(name, path)

    with contextlib.closing(parallel_map(copy_object, files, store.threads)) as copies:
        for done, _ in enumerate(copies, start=1):
            progress.update(f"copying {done:,} of {len(files):,} objects to {store.uri}")
    progress.clear()
