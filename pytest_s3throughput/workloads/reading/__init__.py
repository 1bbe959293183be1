"""Passes over any loader: recorded, audited and summed up. Imports no heavy library."""

from ...runtime.roles import Role

FRAME_ROLE = Role.MEASURES
