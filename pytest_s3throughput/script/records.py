"""What the command and the script's processes leave for each other in their folder."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..results.units import plural
from ..runtime import POLL_SECONDS

if TYPE_CHECKING:  # The script would have to wait for the command to import these.
    from multiprocessing.connection import Connection

    from ..meter.options import ReadingOptions
    from ..meter.recording import EpochRecord
    from ..simulator.control import Server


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
    SHORT_LOOP = auto()
    """Its loop over another loader than the training one was ended early."""


class Event(Enum):
    """What the command tells all of the script's processes."""

    FINISH = auto()
    """They are about to get a fatal signal, and must report now."""
    SIGNALLED = auto()
    LEAVE = auto()
    """Nothing is being saved any more."""


class Topic(Enum):
    """What the script's processes note for the report, or for the message if the script fails."""

    UNMEASURED = auto()
    """Why something was not measured."""
    STAND_IN = auto()
    """The name of a stand-in for a GPU that was used."""


@dataclass(frozen=True)
class Orders:
    root: Path
    """The folder from which a report names files."""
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
    """The dataset's length, if it is map-style."""
    batch_size: int | None
    workers: int
    is_shuffled: bool
    has_gradients: bool
    """Whether autograd was on when the loop began."""
    is_for_evaluation: bool = False
    """Whether it is a function with an argument such as "val"."""

    def __str__(self) -> str:
        if not self.dataset:
            return self.kind
        return f"{self.kind} over {self.dataset} with {plural(self.workers, 'worker')}"

    @property
    def name_on_all_ranks(self) -> str:
        """A name for the loader without its length, which may differ from rank to rank."""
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


# What a driven script sends. After `Ready`, it answers each `Turn` with a `Recording`.


class Ready(NamedTuple):
    set_up_at: float
    """When it reached its loader, by `time.monotonic`, less the time in loops over others."""
    foreign_script: str | None
    """The main script, if it lies outside the repository and imports nothing from there."""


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
    """The temporary folder. Only its owner can enter it, so its pickles are safe to load."""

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

    def orders(self) -> Orders:
        found: Orders = self._read("orders")
        return found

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

    def note_loaders(self, loaders: dict[str, str]) -> None:
        """Keep the loaders that were passed over, in case the script ends without another."""
        self._write("loaders", loaders)

    def loaders(self) -> dict[str, str]:
        return self._read("loaders") if (self.path / "loaders").exists() else {}

    def report(self, record: ProcessRecord) -> None:
        self._write(f"{os.getpid()}.record", record)

    def records(self) -> list[ProcessRecord]:
        return [self._read(f"{pid}.record") for pid in sorted(self.pids(State.MEASURING))]

    def note(self, topic: Topic, text: str) -> None:
        """Add a line to the topic's file."""
        with contextlib.suppress(OSError), open(self.path / topic.name, "ab") as file:
            file.write(f"{text}\n".encode(errors="replace"))

    def notes(self, topic: Topic) -> list[str]:
        """Return the topic's lines without repeats, in the order in which they came."""
        try:
            lines = (self.path / topic.name).read_text(encoding="utf-8").splitlines()
        except FileNotFoundError:
            return []
        return list(dict.fromkeys(lines))

    def mark(self, fact: State | Event) -> None:
        """Leave an empty file with this process's ID in its name. A full disk still allows that."""
        with contextlib.suppress(OSError):
            (self.path / f"{fact.name}.{os.getpid()}").touch()

    def pids(self, fact: State | Event) -> set[int]:
        """Return the processes that have marked this fact."""
        return {int(path.suffix[1:]) for path in self.path.glob(f"{fact.name}.*")}

    @contextlib.contextmanager
    def harmless(self) -> Iterator[None]:
        """Keep an error of ours from reaching the script, and leave it for the report instead."""
        try:
            yield
        except Exception as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        from ..results.redaction import redact  # Only this process knows its .env file's secrets.

        text = " ".join(redact(f"{type(error).__name__}: {error}").split())
        self.note(Topic.UNMEASURED, f"measuring failed, and the script went on without it: {text}")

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

    def has_happened(self, event: Event) -> bool:
        """Return whether the command has noted the event, or has ended."""
        return bool(self.pids(event)) or not self.path.exists()

    def wait_for(self, event: Event) -> None:
        from ..runtime import scratch

        while not self.has_happened(event):
            if self.path.resolve() in scratch.abandoned(self.path.parent):  # It was killed.
                return
            time.sleep(POLL_SECONDS)
