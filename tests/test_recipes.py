"""Each data library's recipe gives the true count, and no rate that the link could not carry."""

import importlib.util

import pytest

from .support import recipes
from .support.recipes import CEILING, RECIPES, ROWS, SIZE, Recipe, can_isolate, measure


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.module)
def test_recipe(recipe, tmp_path, isolated):
    if not importlib.util.find_spec(recipe.module):
        pytest.skip(f"needs {recipe.module}")
    result = measure(recipe, tmp_path)
    assert result.fewest_samples == result.most_samples == ROWS and result.complete
    assert result.bytes_fetched >= ROWS * SIZE
    assert 0.95 * ROWS / result.seconds <= result.samples_per_second <= 1.03 * CEILING
    assert not [text for text in result.warnings if "not audited" in text or "left out, as" in text]


@pytest.fixture
def isolated(program):
    if not (program("ip") and can_isolate()):
        pytest.skip("needs a network namespace")


@pytest.mark.slow
def test_speech(tmp_path, isolated):
    result = measure(Recipe("speech", "wave", "def test_speech", recipes.speech), tmp_path)
    assert (result.samples, result.unit) == (96, "audio-seconds")
    assert result.amount == pytest.approx(sum(recipes.CLIP_SECONDS))
    assert 0 < result.padding < 0.1
    assert not [text for text in result.warnings if "not audited" in text or "left out" in text]


@pytest.mark.slow
def test_video(tmp_path, isolated, program):
    program("ffmpeg")
    result = measure(Recipe("video", "numpy", "def test_video", recipes.video), tmp_path)
    assert (result.samples, result.amount, result.unit) == (16, 256, "frames")
    first = result.hotspots[0]
    assert (first.call, first.kind) == ("subprocess.check_output", "computing")
