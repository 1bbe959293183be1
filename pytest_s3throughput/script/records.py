"""What the command and the script's processes leave for each other in their folder."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
import zlib
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runtime import scratch

if TYPE_CHECKING:  # The script would have to wait for the command to import these.
    from ..meter.recording import EpochRecord
    from ..simulator.control import Server

_POLL = 0.05
"""Only a script that is being stopped waits, so this costs no training time."""


class State(Enum):
    """What a process of the script has reached."""

    MEASURING = auto()
    REPORTED = auto()
    """It has written its last report."""
    STOPPED = auto()
    """It asked for a batch after its --seconds were up."""
    INTERRUPTED = auto()
    """It has given itself Ctrl-C."""
    HELD = auto()
    """Its batches go to a background thread, which waits for `Event.SIGNALLED`."""
    LEAVING = auto()
    """It waits for `Event.LEAVE` before it exits."""


class Event(Enum):
    """What the command tells all of the script's processes."""

    FINISH = auto()
    """They are about to get a fatal signal, and must report now."""
    SIGNALLED = auto()
    LEAVE = auto()
    """Nothing is being saved any more."""


@dataclass(frozen=True)
class Orders:
    root: Path
    """Files are named from here."""
    server: Server | None = None
    tokens: str | None = None
    seconds: float | None = None
    pid: int = field(default_factory=os.getpid)
    """The command's PID, under which the server has noted all reads since before the script."""


@dataclass(frozen=True)
class Description:
    """A loader, by the names of its types and a few numbers."""

    kind: str
    dataset: str
    length: int | None
    """None unless the dataset is map-style."""
    batch_size: int | None
    workers: int
    is_shuffled: bool
    has_gradients: bool
    """Whether autograd was on when the loop began."""
    arguments: tuple[str, ...] = field(default=(), compare=False)
    """The other arguments that it was given, as source text."""

    @property
    def name_on_all_ranks(self) -> str:
        """It leaves out the length, which may differ from rank to rank."""
        return str(zlib.crc32(f"{self.dataset} {self.batch_size} {self.is_shuffled}".encode()))


@dataclass(frozen=True)
class Origin:
    place: str
    module: str | None = None
    function: str | None = None
    """This and `module` are set if a test can import the function that made the loader."""
    needs_arguments: bool = False


@dataclass
class LoaderRecord:
    about: Description
    origin: Origin | None
    is_evaluation: bool
    """Whether a function around its loop has a name such as `validate`."""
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

    def report(self, record: ProcessRecord) -> None:
        self._write(f"{os.getpid()}.{State.MEASURING.name}", record)
        if record.is_final:
            self.mark(State.REPORTED)

    def records(self) -> list[ProcessRecord]:
        pids = sorted(self.pids(State.MEASURING))
        return [self._read(f"{pid}.{State.MEASURING.name}") for pid in pids]

    def faults(self) -> list[str]:
        """Return what `hooks` noted when a process could not measure."""
        path = self.path / "faults"
        return list(dict.fromkeys(path.read_text().splitlines())) if path.exists() else []

    def mark(self, state: State) -> None:
        """Put this process among the `pids` of that state."""
        with contextlib.suppress(FileNotFoundError):  # The command has ended.
            (self.path / f"{os.getpid()}.{state.name}").touch()

    def pids(self, state: State) -> set[int]:
        return {int(path.stem) for path in self.path.glob(f"*.{state.name}")}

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

    def announce(self, event: Event) -> None:
        (self.path / event.name).touch()

    def has_happened(self, event: Event) -> bool:
        """Return whether the command has announced the event, or has ended."""
        return (self.path / event.name).exists() or not self.path.exists()

    def wait_for(self, event: Event) -> None:
        while not self.has_happened(event):
            if self.path.resolve() in scratch.abandoned(self.path.parent):  # It was killed.
                return
            time.sleep(_POLL)
