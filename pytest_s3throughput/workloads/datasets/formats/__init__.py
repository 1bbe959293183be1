"""The formats by name. Importing this module imports none of them."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, NamedTuple

from ....model.errors import MissingPartError

if TYPE_CHECKING:
    from .base import Format


class Listed(NamedTuple):
    pattern: str
    """Matches the end of a shard's name."""
    needs: str | None = None
    """The module that the extra of the same name brings."""


OBJECTS = "objects"
SHARD_FORMATS = {
    "tar": Listed(r"\.(tar|tar\.gz|tgz)"),
    "tfrecord": Listed(r"\.tfrec(ords?)?(-\d+-of-\d+)?", "google_crc32c"),
    "parquet": Listed(r"\.(parquet|pq)", "pyarrow"),
    "hdf5": Listed(r"\.(h5|hdf5)", "h5py"),
}
NAMES = (OBJECTS, *SHARD_FORMATS)


def load_format(name: str) -> Format:
    needs = SHARD_FORMATS[name].needs
    if needs and not importlib.util.find_spec(needs):
        package = needs.replace("_", "-")
        raise MissingPartError(f"{name} needs the '{name}' extra (pip install {package})")
    found: Format = importlib.import_module(f".{name}", __name__).FORMAT
    return found
