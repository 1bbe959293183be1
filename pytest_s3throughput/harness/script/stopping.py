"""Ends a script from within, between two batches, once its --seconds are up."""

from __future__ import annotations

import signal
import threading
import time
from collections import Counter
from multiprocessing import util

from .records import Folder

_SECONDS_TO_REACT = 10.0
"""A script that catches Ctrl-C may want a few more batches before it saves and leaves."""


class Stopper:
    """One for each process that runs a loop. It is made when the first loop begins."""

    def __init__(self, folder: Folder, seconds: float, has_other_ranks: bool) -> None:
        self._folder = folder
        self._has_other_ranks = has_other_ranks
        self._deadline = folder.agree("deadline", time.monotonic() + seconds)
        self._batches: Counter[str] = Counter()
        self._is_stopping = False
        self._interrupted_at: float | None = None

    def is_due(self, loader: str) -> bool:
        """Count a request for a batch of that loader, and return whether to stop instead."""
        self._batches[loader] += 1
        if time.monotonic() < self._deadline:
            return False
        if not self._has_other_ranks:
            return True
        # Another rank may have begun this step, and would wait for us in it for ever.
        last = self._folder.agree(f"last-batch-{loader}", self._batches[loader] + 1)
        return self._batches[loader] >= last

    def stop(self) -> None:
        """Do what Ctrl-C would. If the script goes on asking for batches, make it exit."""
        if not self._is_stopping:
            self._is_stopping = True
            self._folder.mark("stopped")
            util.Finalize(None, self._wait_for_leave, exitpriority=50)
        if threading.current_thread() is not threading.main_thread():
            self._stop_main_thread()
        elif self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._folder.mark("interrupted")
            if not callable(signal.getsignal(signal.SIGINT)):
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)  # The script's own handler runs before this returns.
        elif time.monotonic() - self._interrupted_at > _SECONDS_TO_REACT:
            raise SystemExit(0)

    def _stop_main_thread(self) -> None:
        """Hold this thread's batches back until the command has given the main thread its Ctrl-C.

        An exception in a thread that prefetches would look like the end of an epoch to the main
        one, which would go on to save a model that it has not trained.
        """
        self._folder.mark("held")
        self._folder.wait_for("signalled")
        if not threading.main_thread().is_alive():
            raise SystemExit(0)

    def _wait_for_leave(self) -> None:
        """An exit would end a save in a background thread, and make torchrun kill other ranks."""
        self._folder.mark("leaving")
        self._folder.wait_for("leave")
