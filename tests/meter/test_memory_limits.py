"""Each limit applies before the memory is spent."""

import contextlib
import tracemalloc

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

from pytest_s3throughput.backends.stores import FolderStore
from pytest_s3throughput.datasets import selection as patterns
from pytest_s3throughput.datasets.source import Source
from pytest_s3throughput.results.errors import SettingError, StoreError
from pytest_s3throughput.runtime.progress import Progress

from ..support.rig import write_files


@contextlib.contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "pattern",
    [
        "s-{0..9999999}.tar",
        "s-{9999999..-1..2}.tar",
        "{0..999999}/{0..999999}.tar",
        "{a,{b,x{0..9999999}}}.tar",
        "{{0..9999999}}.tar",
        "{a,b}" * 40,
        "{a..z}" * 5,
        "{" + "0" * 500 + "..999999}",
        "{0..9999999}{",
        "{" * 2000 + "a,b" + "}" * 2000,
    ],
    ids=lambda pattern: pattern[:24],
)
def test_a_huge_pattern_is_refused_unexpanded(tmp_path, pattern):
    with in_little_memory(), pytest.raises(SettingError, match=r"more than 1,000,000|not a brace"):
        Source(FolderStore(tmp_path), pattern)


PATTERNS = st.recursive(
    st.sampled_from(["a", "", "\\{", "\\,", "{1..4}", "{09..-2..5}", "{a..d}", "{z..t..2}", "{x}"]),
    lambda inner: (
        st.lists(inner, max_size=3).map("".join)
        | st.lists(inner, min_size=1, max_size=3).map(lambda parts: f"{{{','.join(parts)}}}")
    ),
    max_leaves=6,
)


@given(PATTERNS)
def test_the_limit_on_a_pattern_is_exact(pattern):
    names = list(braceexpand(pattern))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patterns, "MAX_NAMES", len(names))
        assert list(patterns.expand(pattern)) == names
        with pytest.raises(SettingError, match="names more than"):
            patterns.expand(pattern + "{a,b}")
        patch.setattr(patterns, "MAX_NAMES", len(names) - 1)
        with pytest.raises(SettingError, match="names more than"):
            patterns.expand(pattern)


@pytest.mark.parametrize(
    ("measured", "size", "message"), [(True, 2 * 10**9, "No space"), (False, 10**6, "moto keeps")]
)
def test_a_dataset_that_cannot_fit_is_refused_unplanned(rig, measured, size, message):
    rig.dataset(measured=measured, shard_size=1000)
    with in_little_memory(), pytest.raises((StoreError, SettingError), match=message):
        rig.dataset(samples=50_000_000, sample_size=size, shard_size=1000, measured=measured)


def test_a_huge_label_file_is_not_read(tmp_path):
    with open(write_files(tmp_path, {"a.jpg": b"a"}) / "a.cls", "wb") as label:
        label.truncate(100 * 10**6)
    with in_little_memory():
        assert Source(FolderStore(tmp_path)).index(Progress()).entry(0).label == -1


def test_the_limit_on_workers_holds_for_the_loaders_own_argument(rig):
    with pytest.raises(SettingError, match=r"num_workers.*above the limit of 1,024"):
        rig.dataset().loader(num_workers=10**9)
