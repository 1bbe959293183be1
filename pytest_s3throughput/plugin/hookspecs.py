"""Hooks for conftest.py files and other plugins."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

    from ..clients.base import Client
    from ..results.result import Result


def pytest_s3throughput_clients() -> dict[str, type[Client]]:  # type: ignore[empty-body]
    """Return your own clients, by the names that markers and --s3-clients will use."""


def pytest_s3throughput_claims(  # type: ignore[empty-body]
    config: pytest.Config, results: list[Result]
) -> list[dict[str, str]]:
    """Return findings about the whole run, each with 'claim', 'verdict' and 'figures'."""
