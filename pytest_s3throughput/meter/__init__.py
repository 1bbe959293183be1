"""Measures loaders. `measure` is the loop, `session` sets it up, and `summary` gives the result."""

from ..runtime.roles import Role

FRAME_ROLE = Role.MEASURES
