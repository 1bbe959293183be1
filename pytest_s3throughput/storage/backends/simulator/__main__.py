"""The simulator as a child of the plugin. Arguments: the parent's PID, a folder, its buckets."""

import sys

from ..control import announce, live_as_child
from .conditions import PROFILES
from .server import Simulator

if __name__ == "__main__":
    parent, folder, *buckets = sys.argv[1:]
    live_as_child(int(parent))
    Simulator(dict.fromkeys(buckets, folder), PROFILES["none"]).serve(0, announce)
