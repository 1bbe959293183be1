"""The old home of `Server`, which is in `simulator.control`."""

from ..simulator.control import Server as Server
