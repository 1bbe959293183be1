"""The simulator as a child of the plugin. Arguments: the parent's PID, a bucket, its folder."""

import sys

from ..control import announce, live_as_child
from .conditions import PROFILES
from .server import Simulator

if __name__ == "__main__":
    parent, bucket, folder = sys.argv[1:]
    live_as_child(int(parent))
    Simulator({bucket: folder}, PROFILES["none"]).serve(0, announce)
