"""What one of our modules means when it is found on a stack.

The profiler and the watchdog read stacks that mix our frames with the user's. A module says what
its frames are with a global, `FRAME_ROLE`, so that it can move without any list going stale. A
module without one takes its package's.
"""

from __future__ import annotations

import sys
from enum import Flag, auto

PACKAGE = __name__.partition(".")[0]


class Role(Flag):
    NONE = 0
    CALLS_WORKLOAD = auto()
    """It calls the loader, or a save or a load. What runs beneath it is being measured."""
    PASSES_THROUGH = auto()
    """It wraps another's call. A profile leaves its frames out, and keeps those beneath."""
    MEASURES = auto()
    """Its time is the meter's own. A profile drops each stack that it is on."""
    READS_S3 = auto()
    """A wait beneath it is a wait for the store."""
    CATCHES_STALLS = auto()
    """The watchdog's exception has left the user's code once it gets here."""


def role_of(module: str) -> Role:
    """Return the role of the module with this name, which is `NONE` unless it is one of ours."""
    if module.partition(".")[0] != PACKAGE:
        return Role.NONE
    while module:
        role: Role | None = getattr(sys.modules.get(module), "FRAME_ROLE", None)
        if role is not None:
            return role
        module = module.rpartition(".")[0]
    return Role.NONE
