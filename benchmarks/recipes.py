"""The recipes of the docs on a capped link: each one's rate, beside its whole epoch's."""

from __future__ import annotations

import importlib.util
import sys
import tempfile
from pathlib import Path

from pytest_s3throughput.results.metrics import RATE
from tests.support.recipes import CEILING, RECIPES, measure

from .rig import show

if __name__ == "__main__":
    rows = [["recipe", "samples", "samples/s", "whole epoch", "the link"]]
    for recipe in RECIPES:
        if "".join(sys.argv[1:]) in recipe.name and importlib.util.find_spec(recipe.module):
            with tempfile.TemporaryDirectory() as folder:
                result = measure(recipe, Path(folder))
            rates = (f"{rate:.1f}" for rate in (result.samples / result.seconds, CEILING))
            rows.append([recipe.name, f"{result.samples:,}", RATE.cell(result), *rates])
    show(rows)
