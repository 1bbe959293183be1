"""Records a loop over any iterable, and what it uses. Knows no dataset, store or client."""

from ..runtime.roles import Role

FRAME_ROLE = Role.MEASURES
