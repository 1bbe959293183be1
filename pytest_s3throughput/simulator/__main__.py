"""The simulator as a child of the plugin.

Arguments: the parent's PID, its processes (0 for the default), a folder, and its buckets.
"""

import sys
from collections.abc import Sequence

from ..backends.control import allow_many_files, announce, live_as_child
from .conditions import PROFILES
from .server import Simulator

if __name__ == "__main__":
    parent, processes, folder, *buckets = sys.argv[1:]

    def ready(port: int, helpers: Sequence[int]) -> None:
        live_as_child(int(parent))
        announce(port, helpers)

    allow_many_files()
    Simulator(dict.fromkeys(buckets, folder), PROFILES["none"], int(processes)).serve(0, ready)
