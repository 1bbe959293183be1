"""How long-running work tells a person what it is doing."""

from __future__ import annotations

import time
from typing import TextIO

# Quick work shows no progress at all, and a log gets far fewer lines than a terminal.
_FIRST_DELAY_LIVE = 1
_FIRST_DELAY_IN_LOG = 20
_PERIOD_LIVE = 0.2
_PERIOD_IN_LOG = 30


class Progress:
    """Shows no progress. Its subclasses do."""

    def update(self, text: str) -> None:
        """Replace the live line."""

    def say(self, text: str) -> None:
        """Write a line that stays."""

    def clear(self) -> None:
        """Remove the live line."""


class StreamProgress(Progress):
    """A live line on a terminal, and an occasional plain line in a log."""

    def __init__(self, stream: TextIO, width: int = 80, on_own_line: bool = False) -> None:
        self._stream = stream
        self._width = width
        self._live = stream.isatty()
        self._due: float | None = None
        self._on_own_line = on_own_line

    def update(self, text: str) -> None:
        text = "".join(filter(str.isprintable, text))  # It has the name that a user gave a loader.
        now = time.monotonic()
        if self._due is None:
            self._due = now + (_FIRST_DELAY_LIVE if self._live else _FIRST_DELAY_IN_LOG)
        if now < self._due:
            return
        self._due = now + (_PERIOD_LIVE if self._live else _PERIOD_IN_LOG)
        if self._live:
            self._write(f"\r\x1b[K{text[: self._width - 1]}")
        else:
            self.say(text)

    def say(self, text: str) -> None:
        self._write(f"\r\x1b[K{text}\n" if self._live else f"{text}\n")

    def clear(self) -> None:
        if self._live and self._on_own_line:
            self._write("\r\x1b[K")
        self._due = None

    def resume_below(self) -> None:
        """Begin a new line next time, since someone else has left the cursor within one."""
        self._on_own_line = False

    def _write(self, text: str) -> None:
        self._stream.write(text if self._on_own_line else f"\n{text}")
        self._stream.flush()
        self._on_own_line = True
