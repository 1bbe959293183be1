"""Each data library's recipe gives the true count, and no rate that the link could not carry."""

import importlib.util

import pytest

from .support.recipes import CEILING, RECIPES, ROWS, SIZE, can_isolate, measure


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.module)
def test_recipe(recipe, tmp_path, program):
    if not importlib.util.find_spec(recipe.module):
        pytest.skip(f"needs {recipe.module}")
    if not (program("ip") and can_isolate()):
        pytest.skip("needs a network namespace")
    result = measure(recipe, tmp_path)
    assert result.fewest_samples == result.most_samples == ROWS and result.complete
    assert result.bytes_fetched >= ROWS * SIZE
    assert 0.95 * ROWS / result.seconds <= result.samples_per_second <= 1.03 * CEILING
    assert not [text for text in result.warnings if "not audited" in text or "left out, as" in text]
