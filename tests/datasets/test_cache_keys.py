"""Caches and pack records are found by these keys, so a release must never change them."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_s3throughput.backends.stores import FolderStore, Stored
from pytest_s3throughput.datasets.cache import DatasetCache
from pytest_s3throughput.datasets.formats.records import Tokens
from pytest_s3throughput.datasets.source import Source
from pytest_s3throughput.datasets.spec import DatasetSpec

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Listing(FolderStore):
    """A store whose path and modification times are the same on every machine."""

    def __init__(self, names):
        super().__init__(Path("/data"))
        self.names = names

    def list(self, prefix=""):
        return (Stored(name, 100, "1") for name in self.names)


@pytest.mark.parametrize(
    ("names", "options", "fingerprint"),
    [
        (["a.jpg", "a.cls", "a.txt", "b.jpg", "all.csv"], {}, "54dbce5b00538b31694464b2"),
        (["0.tar", "1.tar"], {"limit": 5}, "50090ebe2d185438acaa2c9b"),
        (["a.bin"], {"tokens": Tokens(4, "uint16")}, "d379b8b84a4d12829d237500"),
    ],
)
def test_a_sources_fingerprint(names, options, fingerprint):
    assert Source(Listing(names), **options).fingerprint == fingerprint


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_dataset_is_found_by_its_spec(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"dataset-v{version}", tmp_path / "datasets")
    (manifest,) = folder.glob("*/manifest.json")
    stored = json.loads(manifest.read_text())["spec"]
    asked = {name: value for name, value in stored.items() if hasattr(DatasetSpec, name)}
    assert DatasetSpec(**asked).identity() == asked
    found = DatasetCache(FolderStore(folder)).get(stored, build=None)
    assert found.folder.startswith(manifest.parent.name)
