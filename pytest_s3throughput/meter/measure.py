"""The only measuring loop. Sides take turns for as long as a policy asks for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from .recording import Recording, Turn


class Side(Protocol):
    """A loader, a checkpoint, or either of them at another revision."""

    def take_turn(self, turn: Turn) -> Recording: ...


class Policy(Protocol):
    def next_turn(self, recordings: Sequence[Recording]) -> Turn | None:
        """Return the turn to take after these, or None if they are enough."""


def measure(sides: Mapping[str, Side], policy: Policy, recordings: list[Recording]) -> Turn | None:
    """Add to `recordings` until the policy is content, and then return None.

    A loop that the user owns cannot be called, so it is not among the `sides`. When such a side
    is next, its turn is returned, and the caller comes back here once that turn has been taken.
    """
    while (turn := policy.next_turn(recordings)) and turn.side in sides:
        recordings.append(sides[turn.side].take_turn(turn))
    return turn
