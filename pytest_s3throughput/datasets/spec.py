"""What a dataset is asked to be."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

DEFAULT_SAMPLE_SIZE = 115_000
DEFAULT_BATCH_SIZE = 128
DEFAULT_SEQUENCE_LENGTH = 2048
MAX_SAMPLES = 50_000_000
MAX_MEMBER_SIZE = 2 * 1024**3
_BATCHES_PER_WORKER = 4
"""One to start, and enough after it to tell the steady rate from the prefetched batches."""
_DEFAULT_SIZE_LIMIT = 4 * 10**9


@dataclass(frozen=True)
class DatasetSpec:
    samples: int | None = None
    sample_size: int = DEFAULT_SAMPLE_SIZE
    seed: int = 0
    source: str | None = None
    format: str | None = None
    shard_size: int | None = None
    repack: bool = False
    """Whether a source is laid out anew, by `shard_size`, or read as it is stored."""
    kind: str = "images"
    sequence_length: int | None = None
    dtype: str | None = None
    """Of a source's `.bin` files."""

    @property
    def has_tokens(self) -> bool:
        return self.kind == "tokens"

    @property
    def samples_per_shard(self) -> int:
        """For synthetic data. A fixed number gives every worker the same work."""
        return max(1, round((self.shard_size or 0) / self.sample_size))

    def sized_for(self, readers: int, measured: bool) -> DatasetSpec:
        """Choose the number of synthetic samples, so that each of `readers` has enough work."""
        if self.samples or self.source:
            return self
        readers = max(readers, 1)
        wanted = max(1024, readers * _BATCHES_PER_WORKER * DEFAULT_BATCH_SIZE) if measured else 64
        wanted = 1 << (max(wanted, readers) - 1).bit_length()  # so that tests share datasets
        limit = _DEFAULT_SIZE_LIMIT if measured else _DEFAULT_SIZE_LIMIT // 16
        one_each = self.samples_per_shard * readers
        wanted = math.ceil(wanted / one_each) * one_each
        return replace(self, samples=min(wanted, max(limit // self.sample_size, 8)))

    def identity(self) -> dict[str, Any]:
        unused = ["sample_size", "seed", "repack"] if self.source else ["source", "repack"]
        unused += [] if self.has_tokens else ["kind", "sequence_length", "dtype"]
        return {name: value for name, value in asdict(self).items() if name not in unused}
