"""The plugin's state for one run of pytest, and its part in collection.

It is made only if the run has a use for it, and imports no heavy library.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import pytest

from ..gate.policy import Budget
from ..results.errors import MissingPartError, SettingError
from ..results.labels import BackendKind
from ..results.redaction import redact, remember_secret_variables
from ..settings import Given, SessionSettings
from ..staging.case import CaseSpec
from . import options, ranks
from .benchmarks import Benchmarks
from .markers import Markers, fixtures_of
from .reporter import Reporter

if TYPE_CHECKING:
    from ..clients.base import Client
    from .against import Against
    from .base_side import BaseSide

CASE = pytest.StashKey[CaseSpec]()
"""Set on each of our tests."""
_SESSION = pytest.StashKey["Session"]()
_ALLOW_MANY_WORKERS = pytest.mark.filterwarnings("ignore:This DataLoader will create")
"""torch warns of more workers than cores, but a sweep for S3 must try that."""


def session_of(config: pytest.Config) -> Session:
    if _SESSION not in config.stash:
        with _as_usage_error():
            config.stash[_SESSION] = Session(config)
    return config.stash[_SESSION]


@contextlib.contextmanager
def _as_usage_error(where: str = "") -> Iterator[None]:
    try:
        yield
    except (SettingError, MissingPartError) as error:
        raise pytest.UsageError(redact(f"{where}{error}")) from None


class Session:
    def __init__(self, config: pytest.Config) -> None:
        remember_secret_variables()
        plugins = config.pluginmanager
        self.config = config
        self.is_xdist_worker = hasattr(config, "workerinput")
        self.given: dict[str, Given] = {}
        self.base_side: BaseSide | None = None
        self.against: Against | None = None
        if options.is_base():
            from . import base_side

            self.base_side = base_side.BaseSide(config)
            self.settings = self.base_side.settings
            plugins.register(self.base_side, "s3throughput-base")
        else:
            self.given = options.given(config)
            self.settings = SessionSettings.parse(self.given)
        if self.settings.html:
            from ..report.html import require_extra

            require_extra()
        self.budget = Budget(self.settings.budget) if self.settings.budget else None
        if self.settings.against and not self.is_xdist_worker:
            self.against = self._comparing_plugin()
            plugins.register(self.against, "s3throughput-against")
        self.benchmarks = Benchmarks(config, self.settings, is_base=bool(self.base_side))
        plugins.register(self, "s3throughput-session")
        if not self.is_xdist_worker:
            reporter = Reporter(config, self.settings, self.benchmarks)
            plugins.register(reporter, "s3throughput-reporter")

    def _comparing_plugin(self) -> Against:
        from .against import AgainstBase
        from .base_pytest import Invocation
        from .history import BetweenCommits

        invocation = Invocation(self.config, self.settings, self.budget)
        if self.config.getoption("--s3throughput-candidate", None):
            return BetweenCommits(invocation)
        return AgainstBase(invocation)

    @property
    def registered(self) -> dict[str, type[Client]]:
        """The user's own clients. This is not cached, since collection loads more conftests."""
        from ..clients import BUILT_IN
        from ..clients.base import Client

        found: dict[str, type[Client]] = {}
        for clients in self.config.hook.pytest_s3throughput_clients():
            for name, kind in clients.items():
                if name in BUILT_IN:
                    raise pytest.UsageError(f"the client name {name!r} is taken; choose another")
                if not (isinstance(kind, type) and issubclass(kind, Client)):
                    raise pytest.UsageError(
                        f"client {name!r} must subclass pytest_s3throughput.Client"
                    )
                found.setdefault(name, kind)
        return found

    def _markers(self) -> Markers:
        return Markers(self.settings, self.registered)

    def case(self, item: pytest.Item, fixtures: Collection[str]) -> CaseSpec:
        case = self._markers().case(item, fixtures)
        return self.base_side.case(case) if self.base_side else case

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if options.selects_throughput(self.config):
            ranks.mute_unless_first(self.config)

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        with contextlib.suppress(SettingError):  # `adopt` makes a usage error of it.
            if cells := self._markers().matrix(metafunc.definition, metafunc.fixturenames):
                metafunc.parametrize("_s3_matrix", cells, ids=[cell.id for cell in cells])

    def adopt(self, items: list[pytest.Item]) -> None:
        """Read the markers of our tests. A mistake in one ends the run before any test begins."""
        markers = self._markers()
        if named := self.given.get("--s3-clients"):
            with _as_usage_error(f"{named.origin}: "):
                for name in self.settings.clients or ():
                    markers.parse_client(name)
        for item in items:
            with _as_usage_error(f"{item.nodeid}: "):
                item.stash[CASE] = markers.case(item, fixtures_of(item))
            self.benchmarks.adopt(item)
            is_swept = item.get_closest_marker("s3_workers") or self.settings.workers
            if is_swept and _ALLOW_MANY_WORKERS.mark not in item.own_markers:
                item.add_marker(_ALLOW_MANY_WORKERS, append=False)

    def check_selected(self, items: list[pytest.Item]) -> None:
        """Raise a usage error if one of these tests cannot run with this run's options."""
        has_benchmark = self.config.pluginmanager.has_plugin("pytest-benchmark")
        for item in items:
            if "_s3_timer" in fixtures_of(item) and not has_benchmark:
                raise pytest.UsageError(
                    "throughput_meter keeps its results in pytest-benchmark, which is turned off; "
                    "drop `-p no:benchmark`, or deselect these tests with -m 'not throughput'"
                )
            if not self.base_side:
                with _as_usage_error(f"{item.nodeid}: "):
                    self._backend_of(item)

    def _backend_of(self, item: pytest.Item) -> BackendKind | None:
        return item.stash[CASE].backend_with(fixtures_of(item), self.settings)

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        measured = [item for item in items if CASE in item.stash and item.stash[CASE].measured]
        if not measured or self.config.option.collectonly:
            return []
        given = [f"{origin}={_echo(flag, value)}" for flag, (value, origin) in self.given.items()]
        lines = ["; ".join(self._sources(measured)), redact(", ".join(given))]
        return [f"s3throughput: {line}" for line in lines if line]

    def _sources(self, measured: list[pytest.Item]) -> Iterator[str]:
        """Yield what the figures will come from, for the header."""
        from ..trainers.choice import describe_auto

        backends = sorted({*filter(None, map(self._backend_of, measured))})
        if BackendKind.SIMULATED in backends:
            yield f"backend {', '.join(backends)} ({self.settings.latency.name} latency)"
        elif backends:
            yield f"backend {', '.join(backends)}"
        with_trainer = [item for item in measured if "gpu_trainer" in fixtures_of(item)]
        if any(item.stash[CASE].trainer.is_automatic for item in with_trainer):
            yield f"gpu_trainer is {describe_auto()}"
        if self.against:
            yield f"against {self.against.revision.label}"


def _echo(flag: str, value: object) -> str:
    """Return an option's value as it may be shown. An endpoint's token may follow its host."""
    if flag != "--s3-endpoint-url":
        return str(value)
    parts = urlsplit(str(value).strip())
    host = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    has_more = parts.path.strip("/") or parts.query or parts.fragment
    return f"{host}/..." if has_more else host
