"""What a local server keeps about a scratch bucket, apart from the counts of its datasets."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from ....model.traffic import Traffic
from .api import Target
from .served import Exchange
from .shared import SharedNumbers

HOUSEKEEPING = "s3throughput-housekeeping"
"""In the User-Agent of the plugin's own requests, which meet no delay, fault, cut or count."""
CUT_OFF = "The save was cut off here on purpose."
_MOST_LOGGED = 50_000


class ScratchAccount:
    def __init__(self, shared: SharedNumbers | None = None, counter: int = 0) -> None:
        """The changes to the bucket are counted in that cell of `shared`."""
        self.traffic = Traffic()
        self.log: deque[Exchange] = deque(maxlen=_MOST_LOGGED)
        self._shared, self._counter = shared or SharedNumbers(), counter
        self._cut_after: int | None = None

    def admits(self, method: str, target: Target) -> bool:
        """Once it is cut off, nothing more can be written, as if the writer had died."""
        if method in ("GET", "HEAD"):
            return True
        is_in_upload = "uploads" in target.query or (
            "uploadId" in target.query and method != "POST"
        )
        changes = self._shared.add(self._counter, not is_in_upload)
        return self._cut_after is None or changes <= self._cut_after

    def control(self, asked: Mapping[str, Any]) -> object:
        changes, now = self._shared.add(self._counter, 0), time.monotonic()
        if "cut_after" in asked:
            changes, self._cut_after = self._shared.take(self._counter), asked["cut_after"]
        since = asked.get("since", now)
        log = [one.as_sent(now) for one in self.log if (one.end or now) > since]
        return {"traffic": self.traffic.plain(), "changes": changes, "log": log}
