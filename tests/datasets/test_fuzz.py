"""Damaged input gives a named error, in bounded memory. benchmarks.fuzz runs this at length."""

import gzip
import struct
import tarfile
import tracemalloc

import pytest

from ..support import fuzzing
from ..support.files import records


def peak_of(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", fuzzing.SEEDS)
def test_damage_is_named_or_harmless(tmp_path, name):
    cases = [fuzzing.case(name, number) for number in range(400)]
    found, peak = peak_of(lambda: {fuzzing.is_accepted(name, c, tmp_path / "f") for c in cases})
    assert found == {True, False} and peak < 50e6


def header(kind, size):
    info = tarfile.TarInfo("a.jpg")
    info.type = kind
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("tar", header(tarfile.XHDTYPE, 2**40)),
        ("tar", header(tarfile.REGTYPE, 2**31)),
        ("tar", header(tarfile.GNUTYPE_LONGNAME, 0) * 5000),
        ("tar", header(tarfile.REGTYPE, 0) + header(tarfile.DIRTYPE, -1024) + bytes(2048)),
        ("tfrecord", records(bytes(2**26))[:12]),
        ("mds", struct.pack("<I", 2**28)),
        ("jsonl", b"[" * 10**6),
        ("jsonl", gzip.compress(bytes(10**8), 1)),
    ],
    ids=range(8),
)
def test_a_claimed_size_allocates_nothing(tmp_path, name, data):
    is_accepted, peak = peak_of(lambda: fuzzing.is_accepted(name, data, tmp_path / "f"))
    assert not is_accepted and peak < 20e6
