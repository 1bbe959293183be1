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
from typing import TYPE_CHECKING, Any, NamedTuple

from ..results.units import plural

if TYPE_CHECKING:  # The script would have to wait for the command to import these.
    from multiprocessing.connection import Connection

    from ..meter.options import ReadingOptions
    from ..meter.recording import EpochRecord, Recording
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
    WAITING = auto()
    """It has reached its loader, and another rank is the one that is driven."""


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
    loader: str | None = None
    """What the user gave as --loader."""
    options: ReadingOptions | None = None
    """If set, the training loader is taken from the script, and read with these options."""
    timeout: float | None = None
    pid: int = field(default_factory=os.getpid)
    """The command's PID, under which the server has noted all reads since before the script."""

    def server_pids(self) -> tuple[int, ...]:
        return self.server.pids if self.server else ()


class Outline(NamedTuple):
    """The part of the orders that each Python needs as it starts, before it imports anything."""

    is_driven: bool
    has_simulator: bool
    function: tuple[str, str] | None
    """The real path of the file, and the name of the function, if --loader names one."""


@dataclass(frozen=True)
class Description:
    """A loader, by the names of its types and a few numbers."""

    kind: str
    dataset: str | None
    length: int | None
    """None unless the dataset is map-style."""
    batch_size: int | None
    workers: int
    is_shuffled: bool
    has_gradients: bool
    """Whether autograd was on when the loop began."""
    is_for_evaluation: bool = False
    """Whether it is a function whose arguments say so."""

    def __str__(self) -> str:
        if not self.dataset:
            return self.kind
        return f"{self.kind} over {self.dataset} with {plural(self.workers, 'worker')}"

    @property
    def name_on_all_ranks(self) -> str:
        """It leaves out the length, which may differ from rank to rank."""
        return str(zlib.crc32(f"{self.dataset} {self.batch_size} {self.is_shuffled}".encode()))


@dataclass
class LoaderRecord:
    about: Description
    place: str | None
    """The file and the line that made it."""
    name: str | None
    """What --loader would call it, unless it was the only loader in sight."""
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


# What a driven script sends. After `Ready`, it answers each `Turn` with a `Reply`.

SHORT_LOOPS = "short loops"
"""The name of the stand-in that ends a loop over another loader early."""


class Ready(NamedTuple):
    set_up_at: float
    """When it reached its loader, by `time.monotonic`, less the time in loops over others."""
    ranks: int
    foreign_script: str | None
    """The main script, if it lies outside the repository and imports nothing from there."""
    warnings: list[str]


class Reply(NamedTuple):
    recording: Recording
    loader: str
    """The name and the description of what was read."""


class Pipes(NamedTuple):
    incoming: Connection
    outgoing: Connection


class Cause(Enum):
    UNCLEAR = auto()
    """Several loaders may be the one that trains."""
    TRAINS = auto()
    """An optimizer was about to step, and no loader had been taken."""
    LOADER = auto()
    AUDIT = auto()


@dataclass(frozen=True)
class Failure:
    cause: Cause
    text: str = ""
    loaders: dict[str, str] = field(default_factory=dict)
    """The description of each loader that --loader could name, by that name."""


@dataclass(frozen=True)
class Folder:
    """Only its owner can enter it, so that its pickles are ours."""

    path: Path

    def _write(self, name: str, content: object) -> None:
        partial = self.path / f"{name}.{os.getpid()}.partial"
        partial.write_bytes(pickle.dumps(content))
        partial.replace(self.path / name)

    def _read(self, name: str) -> Any:
        return pickle.loads((self.path / name).read_bytes())

    def give(self, orders: Orders, function: tuple[str, str] | None) -> None:
        self._write("orders", orders)
        self._write("outline", Outline(bool(orders.options), bool(orders.server), function))

    def outline(self) -> Outline:
        found: Outline = self._read("outline")
        return found

    def connection(self, is_command: bool) -> Pipes:
        """Return this end of a pair of named pipes. A launcher would not pass a socket on."""
        from multiprocessing.connection import Connection

        paths = [self.path / "to-command", self.path / "to-script"]
        if is_command:
            for path in paths:
                os.mkfifo(path)
        else:
            paths.reverse()
        # A pipe that is opened for both reading and writing does not wait for its other end.
        return Pipes(*(Connection(os.open(path, os.O_RDWR)) for path in paths))

    def note_stand_in(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / f"{name}.stand-in").touch()

    def stand_ins(self) -> list[str]:
        return sorted((path.stem for path in self.path.glob("*.stand-in")), key=str.lower)

    def note_loaders(self, loaders: dict[str, str]) -> None:
        """Keep the loaders that were passed over, in case the script ends without another."""
        self._write("loaders", loaders)

    def loaders(self) -> dict[str, str]:
        return self._read("loaders") if (self.path / "loaders").exists() else {}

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
        from ..runtime import scratch

        while not self.has_happened(event):
            if self.path.resolve() in scratch.abandoned(self.path.parent):  # It was killed.
                return
            time.sleep(_POLL)
