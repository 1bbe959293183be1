"""What a test asks its dataset to be, with the defaults and limits of that request."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

DEFAULT_SAMPLE_SIZE = 115_000
"""About the size of an average ImageNet JPEG."""
DEFAULT_BATCH_SIZE = 128
"""The published study of S3 clients used batches of this size."""
DEFAULT_SEQUENCE_LENGTH = 2048
"""This is the context length of GPT-3 and of many open models."""

# These limits turn a mistyped number into an error before it can exhaust the machine.
MAX_SAMPLES = 50_000_000
MAX_MEMBER_SIZE = 2 * 1024**3
MAX_WORKERS = 1024

_BATCHES_PER_WORKER = 4
"""Each worker needs enough batches to tell its steady rate from what it prefetched."""
_FEWEST_MEASURED_SAMPLES = 1024
"""This gives eight batches of the default size, even without workers."""
_UNMEASURED_SAMPLES = 64
"""A test that measures nothing needs only enough samples to exercise its code."""
_DEFAULT_SIZE_LIMIT = 4 * 10**9
"""Many workers or large samples must not make the default dataset fill a disk."""


@dataclass(frozen=True)
class DatasetSpec:
    """The arguments of the `s3_dataset` marker, with the test's shard size."""

    samples: int | None = None
    sample_size: int = DEFAULT_SAMPLE_SIZE
    seed: int = 0
    source: str | None = None
    format: str | None = None
    shard_size: int | None = None
    repack: bool = False
    """Whether a source is rewritten to suit `shard_size`. Otherwise it is read as it is stored."""
    kind: str = "images"
    sequence_length: int | None = None
    dtype: str | None = None
    """The type of the tokens in a source's `.bin` files."""

    @property
    def has_tokens(self) -> bool:
        return self.kind == "tokens"

    @property
    def samples_per_shard(self) -> int:
        """Return the samples in a synthetic shard. A fixed number gives workers equal work."""
        return max(1, round((self.shard_size or 0) / self.sample_size))

    def sized_for(self, readers: int, measured: bool) -> DatasetSpec:
        """Choose the number of synthetic samples, so that each of `readers` has enough work."""
        if self.samples or self.source:
            return self
        readers = max(readers, 1)
        if measured:
            wanted = readers * _BATCHES_PER_WORKER * DEFAULT_BATCH_SIZE
            wanted = max(wanted, _FEWEST_MEASURED_SAMPLES)
            size_limit = _DEFAULT_SIZE_LIMIT
        else:
            wanted = max(readers, _UNMEASURED_SAMPLES)
            size_limit = _DEFAULT_SIZE_LIMIT // 16  # moto keeps a dataset in memory.
        wanted = 1 << (wanted - 1).bit_length()  # A power of two lets more tests share a dataset.
        shard_for_each_reader = self.samples_per_shard * readers
        wanted = math.ceil(wanted / shard_for_each_reader) * shard_for_each_reader
        return replace(self, samples=min(wanted, max(size_limit // self.sample_size, 8)))

    def identity(self) -> dict[str, Any]:
        """Return the fields that decide the dataset's content. Cache keys are made from them."""
        unused = ["sample_size", "seed", "repack"] if self.source else ["source", "repack"]
        if not self.has_tokens:
            unused += ["kind", "sequence_length", "dtype"]
        return {name: value for name, value in asdict(self).items() if name not in unused}
