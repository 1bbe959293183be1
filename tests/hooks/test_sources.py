"""Naming a line's call parses its file, in the user's training process."""

import gc

import pytest

from pytest_s3throughput.hooks.sources import SourceFiles


@pytest.mark.parametrize("is_enabled", [True, False])
def test_parsing_sets_off_no_run_of_collections_and_leaves_the_collector_as_it_was(
    tmp_path, is_enabled
):
    file = tmp_path / "data.py"
    file.write_text("import numpy as np\n" + "np.std(values)\n" * 10_000)
    before = gc.get_stats()[1]["collections"]
    (gc.enable if is_enabled else gc.disable)()
    try:
        assert SourceFiles(tmp_path).callee(str(file), 2, (2, -1)) == "numpy.std"
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
    assert gc.get_stats()[1]["collections"] <= before + 1
