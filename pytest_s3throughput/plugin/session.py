"""The plugin's state for one run of pytest. Made only if the run has a use for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import pytest

from ..gate.policy import Budget
from ..parsing import parse_settings
from ..results.errors import MissingPartError, SettingError
from ..results.labels import BackendKind
from ..results.redaction import redact, remember_secret_variables
from ..settings import CaseSpec
from . import options, ranks
from .benchmarks import Benchmarks
from .markers import Markers
from .reporter import Reporter

if TYPE_CHECKING:
    from ..clients.base import Client
    from .against import Against
    from .base_side import BaseSide

CASE = pytest.StashKey[CaseSpec]()
_MANY_WORKERS = pytest.mark.filterwarnings("ignore:This DataLoader will create")
"""torch objects to more workers than cores, which is what a sweep for S3 must try."""
_SESSION = pytest.StashKey["Session"]()


def session_of(config: pytest.Config) -> Session:
    if _SESSION not in config.stash:
        config.stash[_SESSION] = Session(config)
    return config.stash[_SESSION]


@contextlib.contextmanager
def _usage(where: str = "") -> Iterator[None]:
    try:
        yield
    except (SettingError, MissingPartError) as error:
        raise pytest.UsageError(redact(f"{where}{error}")) from None


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        remember_secret_variables()
        self.base_side: BaseSide | None = None
        self.against: Against | None = None
        if options.is_base():
            from . import base_side

            self.base_side = base_side.BaseSide(config)
            config.pluginmanager.register(self.base_side, "s3throughput-base")
        self.given = {} if self.base_side else options.given(config)
        with _usage():
            self.settings = (
                self.base_side.settings if self.base_side else parse_settings(self.given)
            )
            if self.settings.html:
                from ..report.html import require_extra

                require_extra()
        self.is_xdist_worker = hasattr(config, "workerinput")
        self.budget = Budget(self.settings.budget) if self.settings.budget else None
        if self.settings.against and not self.is_xdist_worker:
            from . import against

            with _usage():
                self.against = against.Against(config, self.settings, self.budget)
            config.pluginmanager.register(self.against, "s3throughput-against")
        self.benchmarks = Benchmarks(config, bool(self.settings.against), bool(self.base_side))
        self.reporter = Reporter(config, self.settings, self.benchmarks)
        config.pluginmanager.register(self, "s3throughput-session")
        if not self.is_xdist_worker:
            config.pluginmanager.register(self.reporter, "s3throughput-reporter")

    @property
    def registered(self) -> dict[str, type[Client]]:
        """Asked each time, since collection finds more conftest.py files as it goes."""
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

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        markers = Markers(self.settings, self.registered)
        with contextlib.suppress(SettingError):  # `adopt` makes a usage error of it
            if cells := markers.matrix(metafunc.definition, metafunc.fixturenames):
                metafunc.parametrize("_s3_matrix", cells, ids=[cell.id for cell in cells])

    def case(self, item: pytest.Item, has_dataset: bool) -> CaseSpec:
        case = Markers(self.settings, self.registered).case(item, has_dataset)
        return self.base_side.case(case) if self.base_side else case

    def adopt(self, ours: list[pytest.Item], everything: list[pytest.Item]) -> None:
        markers = Markers(self.settings, self.registered)
        if self.settings.clients:
            with _usage(f"{self.given['--s3-clients'][1]}: "):
                for name in self.settings.clients:
                    markers.client(name)
        for item in ours:
            with _usage(f"{item.nodeid}: "):
                item.stash[CASE] = markers.case(item)
            self.benchmarks.adopt(item)
            is_swept = item.get_closest_marker("s3_workers") or self.settings.workers
            if is_swept and _MANY_WORKERS.mark not in item.own_markers:
                item.add_marker(_MANY_WORKERS, append=False)
        ranks.keep_only_assigned(everything)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if options.selects_throughput(self.config):
            ranks.mute_unless_first(self.config)

    def selected(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """Those of our tests that are about to run."""
        selected = [item for item in items if CASE in item.stash]
        has_benchmark = self.config.pluginmanager.has_plugin("pytest-benchmark")
        for item in selected:
            if "_s3_timer" in getattr(item, "fixturenames", ()) and not has_benchmark:
                raise pytest.UsageError(
                    "throughput_meter keeps its results in pytest-benchmark, which is turned off; "
                    "drop `-p no:benchmark`, or deselect these tests with -m 'not throughput'"
                )
            if not self.base_side:
                with _usage(f"{item.nodeid}: "):
                    self._backend_of(item)
        return [] if self.config.getoption("collectonly") else selected

    def _backend_of(self, item: pytest.Item) -> BackendKind | None:
        return item.stash[CASE].backend_with(getattr(item, "fixturenames", ()), self.settings)

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        measured = [item for item in items if CASE in item.stash and item.stash[CASE].measured]
        if not measured or self.config.getoption("collectonly"):
            return []
        from ..trainers.choice import describe_auto

        def having(fixture: str) -> list[CaseSpec]:
            return [i.stash[CASE] for i in measured if fixture in getattr(i, "fixturenames", ())]

        backends = sorted({*filter(None, map(self._backend_of, measured))})
        parts = [f"backend {', '.join(backends)}"] if backends else []
        if BackendKind.SIMULATED in backends:
            parts[0] += f" ({self.settings.latency.name} latency)"
        if any(case.trainer.is_automatic for case in having("gpu_trainer")):
            parts.append(f"gpu_trainer is {describe_auto()}")
        if self.against:
            parts.append(f"against {self.against.revision.label}")
        lines = ["; ".join(parts)] if parts else []
        if self.given:
            shown = (f"{at}={_echo(flag, value)}" for flag, (value, at) in self.given.items())
            lines.append(redact(", ".join(shown)))
        return [f"s3throughput: {line}" for line in lines]


def _echo(flag: str, value: object) -> str:
    """An endpoint's token may lie anywhere after its host."""
    if flag != "--s3-endpoint-url":
        return str(value)
    parts = urlsplit(str(value).strip())
    has_more = bool(parts.path.strip("/") or parts.query or parts.fragment)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" + "/..." * has_more
