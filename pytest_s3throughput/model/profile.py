"""Where a loader's time went."""

from __future__ import annotations

from dataclasses import dataclass, field

from .labels import TimeKind


@dataclass(frozen=True)
class Line:
    """One kind of time on one line. `call` is the library's function beneath it, if any."""

    line: int
    call: str | None
    kind: str
    seconds_per_sample: float


@dataclass(frozen=True, kw_only=True)
class Hotspot:
    """A function, with the time of the library calls beneath it, summed over workers and threads.

    Attributes:
        line, call, kind: Those of its heaviest line. `kind` is 'computing', 'waiting on S3' or
            'waiting'.
        lines: Its heaviest lines.
        is_own: False for a library's function with none of the user's above it.
    """

    function: str
    file: str
    line: int
    seconds_per_sample: float
    kind: str = TimeKind.COMPUTING
    call: str | None = None
    is_own: bool = True
    qualname: str = ""
    lines: list[Line] = field(default_factory=list, hash=False)

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Change(Hotspot):
    """A hotspot beside its time in the baseline. `line`, `call` and `kind` are what grew most."""

    before: float

    @property
    def growth(self) -> float:
        return self.seconds_per_sample - self.before


@dataclass(frozen=True)
class Stack:
    """For a flame graph. Each frame reads 'function (file)', the outermost first."""

    frames: list[str] = field(hash=False)
    kind: str
    seconds_per_sample: float
