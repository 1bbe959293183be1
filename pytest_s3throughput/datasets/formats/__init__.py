"""The formats by name. Importing this module imports none of them."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, NamedTuple

from ...results.errors import MissingPartError

if TYPE_CHECKING:
    from .base import Format


class Listed(NamedTuple):
    pattern: str | None
    """Matches the end of a shard's name, if that tells the format."""
    needs: str | None = None
    extra: str | None = None
    """The one that brings the module that it `needs`."""
    module: str | None = None


COMPRESSED = r"(\.(gz|gzip|xz|bz2|zst|zstd|zlib|zz))?"
OBJECTS, TOKENS = "objects", "tokens"
SHARD_FORMATS = {
    "tar": Listed(rf"\.(tar{COMPRESSED}|tgz|txz|tbz2)"),
    "tfrecord": Listed(
        rf"\.tf(r|rec|records?){COMPRESSED}(-\d+-of-\d+)?{COMPRESSED}", "google_crc32c", "tfrecord"
    ),
    "parquet": Listed(r"\.(parquet|pq)", "pyarrow", "parquet"),
    "hdf5": Listed(r"\.(h5|hdf5)", "h5py", "hdf5"),
    "jsonl": Listed(rf"\.(jsonl|ndjson){COMPRESSED}"),
    "arrow": Listed(r"\.(arrows?|feather)", "pyarrow", "parquet"),
    "mds": Listed(None, module="chunks"),
    "litdata": Listed(None, module="chunks"),
    TOKENS: Listed(None),
}
NAMES = (OBJECTS, *(name for name in SHARD_FORMATS if name != TOKENS))
FOR_ANY_SAMPLE = ("tar", "tfrecord", "parquet", "hdf5")
WRITTEN = (*FOR_ANY_SAMPLE, "jsonl")


def load_format(name: str) -> Format:
    _, needs, extra, module = SHARD_FORMATS[name]
    if needs and not importlib.util.find_spec(needs):
        package = needs.replace("_", "-")
        raise MissingPartError(f"{name} needs the '{extra}' extra (pip install {package})")
    found: Format = importlib.import_module(f".{module or name}", __name__).FORMAT
    return found
