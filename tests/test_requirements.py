"""What we declare must be installable."""

from importlib import metadata
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet


def test_we_claim_no_python_that_the_connector_refuses():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    ours = SpecifierSet(project["project"]["requires-python"])
    theirs = SpecifierSet(metadata.metadata("s3torchconnector")["Requires-Python"])
    claimed = list(ours.filter(f"3.{minor}" for minor in range(30)))
    assert claimed and claimed == list(theirs.filter(claimed))
