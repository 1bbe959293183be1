"""When a request reached the kernel, so that its wait for a busy simulator is part of its latency.

Only Linux tells. Elsewhere a request arrives when it is read.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import sys
import time

_SO_TIMESTAMP = 29
_TIMEVAL = struct.Struct("ll")
_ROOM = socket.CMSG_SPACE(_TIMEVAL.size)
_LONGEST_WAIT = 0.1
"""The stamp is by the wall clock, which may be set meanwhile."""


def ask_for_stamps(listener: socket.socket) -> None:
    """Its connections inherit this."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)


def arrival(connection: socket.socket) -> float:
    """Of the first byte that waits to be read, by `time.monotonic`."""
    try:
        _, [(_, _, stamp)], _, _ = connection.recvmsg(1, _ROOM, socket.MSG_PEEK)
        seconds, microseconds = _TIMEVAL.unpack(stamp)
    except (OSError, ValueError, struct.error):
        return time.monotonic()
    waited: float = time.time() - seconds - microseconds / 1e6
    return time.monotonic() - min(max(waited, 0.0), _LONGEST_WAIT)
