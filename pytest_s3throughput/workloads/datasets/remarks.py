"""What reading a source came across, that its user should hear of or the audit allow for."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Remarks:
    """Plain data, since it is stored with the index."""

    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By what happened: how often, and the first place."""
    rivals: dict[str, int] = field(default_factory=dict)
    """By another ordinary way of reading the same files: its samples, less ours."""
    doubt: str = ""
    """Why the number of samples is not known."""
    tokens: int = 0
    sequence_length: int = 0

    def note(self, text: str, place: str, times: int = 1) -> None:
        if times:
            before, first = self.notes.get(text, (0, place))
            self.notes[text] = before + times, first

    def rival(self, reading: str, more: int) -> None:
        if more:
            self.rivals[reading] = self.rivals.get(reading, 0) + more

    def add_tokens(self, tokens: int, length: int) -> None:
        """Of one file."""
        self.tokens, self.sequence_length = self.tokens + tokens, length
        for reading, sequences in _sequences(tokens, length).items():
            self.rival(reading, sequences - tokens // length)

    def add(self, other: Remarks, name: str = "") -> None:
        """`name` is that of the shard that `other` is about."""
        for text, (times, place) in other.notes.items():
            self.note(text, f"{place} of {name}" if name else place, times)
        for reading, more in other.rivals.items():
            self.rival(reading, more)
        self.doubt, self.tokens = self.doubt or other.doubt, self.tokens + other.tokens
        self.sequence_length = self.sequence_length or other.sequence_length

    def other_counts(self, samples: int) -> list[int]:
        joined = _sequences(self.tokens, self.sequence_length) if self.tokens else {}
        counts = {*(samples + more for more in self.rivals.values()), *joined.values()}
        return sorted(counts - {samples, 0})

    def warnings(self) -> list[str]:
        return [f"{text}: {n:,}, such as {place}" for text, (n, place) in self.notes.items()]


def _sequences(tokens: int, length: int) -> dict[str, int]:
    """The usual ways to cut tokens up. Targets are the inputs shifted by one, and need one more."""
    return {
        "whole": tokens // length,
        "padded": -(-tokens // length),
        "overlapping by one": max(tokens - 1, 0) // length,
        "one longer": tokens // (length + 1),
    }
