"""The shard formats by name. Importing this module imports none of them, nor their libraries."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, NamedTuple

from ...results.errors import MissingPartError

if TYPE_CHECKING:
    from .base import Format


class FormatInfo(NamedTuple):
    module: str
    class_name: str
    pattern: str | None = None
    """Matches the end of a shard's name, if the name tells the format."""
    library: str | None = None
    extra: str | None = None
    """The extra that installs the library."""


COMPRESSED = r"(\.(gz|gzip|xz|bz2|zst|zstd|zlib|zz))?"
OBJECTS = "objects"
TOKENS = "tokens"
_TFRECORD = rf"\.tf(r|rec|records?){COMPRESSED}(-\d+-of-\d+)?{COMPRESSED}"
SHARD_FORMATS = {
    "tar": FormatInfo("tar", "Tar", rf"\.(tar{COMPRESSED}|tgz|txz|tbz2)"),
    "tfrecord": FormatInfo("tfrecord", "TFRecord", _TFRECORD, "google_crc32c", "tfrecord"),
    "parquet": FormatInfo("tables", "Parquet", r"\.(parquet|pq)", "pyarrow", "parquet"),
    "hdf5": FormatInfo("hdf5", "HDF5", r"\.(h5|hdf5)", "h5py", "hdf5"),
    "jsonl": FormatInfo("records", "JsonLines", rf"\.(jsonl|ndjson){COMPRESSED}"),
    "arrow": FormatInfo("tables", "Arrow", r"\.(arrows?|feather)", "pyarrow", "parquet"),
    "mds": FormatInfo("records", "Chunks"),
    "litdata": FormatInfo("records", "Chunks"),
    TOKENS: FormatInfo("records", "Tokens"),
}
NAMES = (OBJECTS, *(name for name in SHARD_FORMATS if name != TOKENS))
"""The values of `format=`. Tokens are asked for with `kind=`."""
FOR_ANY_SAMPLE = ("tar", "tfrecord", "parquet", "hdf5")
WRITTEN = (*FOR_ANY_SAMPLE, "jsonl")


def load_format(name: str) -> Format:
    info = SHARD_FORMATS[name]
    if info.library and not importlib.util.find_spec(info.library):
        package = info.library.replace("_", "-")
        raise MissingPartError(f"{name} needs the '{info.extra}' extra (pip install {package})")
    module = importlib.import_module(f".{info.module}", __name__)
    format: Format = getattr(module, info.class_name)()
    return format
