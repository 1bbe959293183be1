"""What the command and the script's processes leave for each other in their folder."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..backends.control import Server
from ..meter.recording import EpochRecord
from ..runtime import scratch

_POLL = 0.05


@dataclass(frozen=True)
class Orders:
    root: Path
    """Files are named from here."""
    server: Server | None = None
    tokens: str | None = None
    seconds: float | None = None
    pid: int = field(default_factory=os.getpid)
    """The command's, for which the server has kept account since before the script began."""


@dataclass(frozen=True)
class Description:
    """Of a loader, by the names of its types and a few numbers."""

    kind: str
    dataset: str
    length: int | None
    """Of a map-style dataset."""
    batch_size: int | None
    workers: int
    is_shuffled: bool
    has_gradients: bool
    """Whether autograd was on when the loop began."""
    arguments: tuple[str, ...] = field(default=(), compare=False)
    """The others that it was given, as source text."""


@dataclass(frozen=True)
class Origin:
    place: str
    module: str | None = None
    function: str | None = None
    """With `module`, if a test can import the function that made the loader."""
    needs_arguments: bool = False


@dataclass
class LoaderRecord:
    about: Description
    origin: Origin | None
    is_evaluation: bool
    """Whether the functions around its loop are named so."""
    passes: int = 0
    trains: bool = False
    """Whether an optimizer stepped between two of its batches."""
    epochs: list[EpochRecord] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str = ""


@dataclass
class ProcessRecord:
    rank: int
    ranks: int
    host: str
    loaders: list[LoaderRecord] = field(default_factory=list)
    is_final: bool = False


@dataclass(frozen=True)
class Folder:
    """Only its owner can enter it, so that its pickles are ours."""

    path: Path

    def _write(self, name: str, content: object) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_bytes(pickle.dumps(content))
        partial.replace(self.path / name)

    def _read(self, name: str) -> Any:
        return pickle.loads((self.path / name).read_bytes())

    def give(self, orders: Orders) -> None:
        self._write("orders", orders)

    def orders(self) -> Orders:
        found: Orders = self._read("orders")
        return found

    def ask_to_finish(self) -> None:
        (self.path / "finish").touch()

    @property
    def is_finished(self) -> bool:
        return (self.path / "finish").exists() or not self.path.exists()

    def report(self, record: ProcessRecord) -> None:
        self._write(f"{os.getpid()}.record", record)
        if record.is_final:
            self.mark("final")

    def mark(self, state: str) -> None:
        """Put this process among the `pids` of that state."""
        with contextlib.suppress(FileNotFoundError):  # The command has ended.
            (self.path / f"{os.getpid()}.{state}").touch()

    def agree(self, name: str, proposal: float) -> float:
        """Return the number that the first process proposed under this name."""
        with contextlib.suppress(OSError):
            (self.path / name).symlink_to(repr(proposal))  # A link gets its text atomically.
        return self.agreed(name) or proposal

    def agreed(self, name: str) -> float | None:
        try:
            return float(os.readlink(self.path / name))
        except OSError:
            return None

    def announce(self, event: str) -> None:
        (self.path / event).touch()

    def wait_for(self, event: str) -> None:
        """Return once the command has announced the event, or is gone."""
        while self.path.exists() and not (self.path / event).exists():
            if self.path.resolve() in scratch.abandoned(self.path.parent):
                return
            time.sleep(_POLL)

    def pids(self, suffix: str = "record") -> set[int]:
        """Return the processes that have begun to measure, or else those with that `mark`."""
        return {int(path.stem) for path in self.path.glob(f"*.{suffix}")}

    def records(self) -> list[ProcessRecord]:
        return [self._read(f"{pid}.record") for pid in sorted(self.pids())]

    def absences(self) -> list[str]:
        """Why some process could not measure."""
        path = self.path / "absent"
        return list(dict.fromkeys(path.read_text().splitlines())) if path.exists() else []
