"""What preparing a dataset reads of its source: accounted for, and each shard fetched once."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


class ReadAccount:
    """Allows anything, as a folder does. A real store's has a price and a cap."""

    def check(self, what: str, size: int) -> None:
        """Raises if `size` more bytes may not be read."""

    def announce(self, what: str, size: int, requests: int) -> None:
        """Like `check`, and says what it will cost."""

    def charge(self, size: int) -> None:
        """Counts bytes as read."""


class SharedCopies:
    """Keeps the local copy of a shard until its last user is done. `uses` names each use."""

    def __init__(
        self, fetch: Callable[[str], contextlib.AbstractContextManager[Path]], uses: Iterable[str]
    ) -> None:
        self._fetch, self._left = fetch, Counter(uses)
        self._locks = {name: threading.Lock() for name in self._left}
        self._open: dict[str, tuple[Path, contextlib.ExitStack]] = {}

    @contextlib.contextmanager
    def use(self, name: str) -> Iterator[Path]:
        with self._locks[name]:
            if name not in self._open:
                stack = contextlib.ExitStack()
                self._open[name] = stack.enter_context(self._fetch(name)), stack
            path = self._open[name][0]
        try:
            yield path
        finally:
            with self._locks[name]:
                self._left[name] -= 1
                if self._left[name] <= 0 and name in self._open:
                    self._open.pop(name)[1].close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()
