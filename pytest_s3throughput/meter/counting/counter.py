"""Counts the batches of one epoch. Their structure is worked out once, and again if it changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...model.errors import SettingError
from .choice import choose
from .fields import fields_of
from .loaders import LoaderFacts, length_of
from .readings import BY_LOADER, Reading

_EARLIER = "another reading of the earlier batches"


@dataclass(frozen=True)
class Tally:
    """An epoch's samples by each reading."""

    samples: int
    text: str = ""
    """The reading that gives `samples`."""
    rivals: Mapping[str, int] = field(default_factory=dict)
    """Plausible counts other than `samples`."""
    is_sure: bool = True
    """Whether no other reading is even possible."""

    @property
    def fewest(self) -> int:
        return min([self.samples, *self.rivals.values()])

    @property
    def most(self) -> int:
        return max([self.samples, *self.rivals.values()])

    def by(self, text: str) -> int:
        return self.rivals.get(text, self.samples)

    def settled(self, text: str) -> Tally:
        return Tally(self.by(text), text)

    def describe(self) -> str:
        counts = {self.text: self.samples, **self.rivals}
        return " or ".join(f"{count:,} ({text})" for text, count in counts.items())


class _Track:
    """A reading, followed through the epoch."""

    __slots__ = ("changes", "last", "most", "plausible", "read", "rises", "surplus", "text")

    def __init__(self, reading: Reading, surplus: int) -> None:
        self.text, self.read, self.plausible = reading.text, reading.read, reading.plausible
        self.surplus = surplus
        """Its total, less the counts that were handed out."""
        self.last = self.most = reading.value
        self.changes = self.rises = 0


class BatchCounter:
    def __init__(self, facts: LoaderFacts | None = None) -> None:
        self._facts = facts or LoaderFacts()
        self._tracks: list[_Track] = []
        self._type: type | None = None
        self._batches = 0
        self._is_confirmed = False
        self._earlier: tuple[int, int] = 0, 0
        """How much lower and higher the count of batches of other structures may be."""

    def __call__(self, batch: object) -> int:
        size = self._facts.size_of(self._batches)
        self._batches += 1
        if type(batch) is self._type:
            tracks = self._tracks
            try:
                if len(tracks) > 1 or not (read := tracks[0].read):
                    return self._follow(batch, size)
                count = read(batch)
                if not size or count <= size:
                    return count
            except Exception:  # the structure has changed
                pass
        return self._start_over(batch, size)

    def _start_over(self, batch: object, size: int | None) -> int:
        is_known = bool(size or self._tracks)
        if length_of(batch) == 0 or (is_known and _is_void(batch)):
            return 0  # a collate function has filtered every sample out
        readings, self._is_confirmed = choose(batch, self._facts, size)
        if not readings:
            raise SettingError(
                f"cannot count the samples in a batch of type {type(batch).__name__}; "
                "pass count=, a function of the batch or a number"
            )
        surplus = self._tracks[0].surplus if self._tracks else 0
        spread = [0, *(track.surplus - surplus for track in self._plausible())]
        self._earlier = self._earlier[0] + min(spread), self._earlier[1] + max(spread)
        self._tracks = [_Track(reading, surplus) for reading in readings]
        self._type = type(batch)
        for track in self._tracks:
            track.surplus += track.last - readings[0].value
        return readings[0].value

    def _follow(self, batch: object, size: int | None) -> int:
        """Applies each reading, and gives up those that this batch rules out."""
        tracks, is_pruned = self._tracks, False
        for track in tracks:
            try:
                value = track.read(batch) if track.read else size or 0
            except Exception:
                value = -1
            if value < 0 or (self._is_confirmed and size and value > size):
                track.last, is_pruned = -1, True
            elif value != track.last:
                track.changes += 1
                track.rises += value > track.last
                track.last, track.most = value, max(value, track.most)
        is_full = size and size == self._facts.size and not self._is_confirmed
        if is_full and any(it.read and it.plausible and it.most == size for it in tracks):
            # A field has the loader's size after all, so the other batches were filtered.
            for track in tracks:
                if not track.read:
                    track.last, is_pruned = -1, True
        if is_pruned:
            tracks = [track for track in tracks if track.last >= 0]
            if not any(track.read and (track.plausible or self._is_confirmed) for track in tracks):
                raise LookupError("no reading fits")
            tracks.sort(key=lambda track: not track.plausible)
            self._tracks = tracks
        count = tracks[0].last
        for track in tracks:
            track.surplus += track.last - count
        return count

    def _plausible(self) -> list[_Track]:
        """The likeliest first, by how each has behaved over the batches."""
        tracks = list(self._tracks)
        if len(tracks) < 2:
            return tracks
        first = tracks[0]
        if not self._is_confirmed and first.rises > max(1, self._batches // 8):
            # What goes up and down beside a constant may be the time axis.
            return [track for track in tracks if track.plausible or not track.rises]
        plausible = [first, *(track for track in tracks[1:] if track.plausible)]
        is_tie = self._is_confirmed and not self._facts.items
        moved = [track for track in (tracks if is_tie else plausible) if track.changes]
        # Only the batch's own axis holds steady and then falls short.
        is_telling = len(moved) == 1 and moved[0].changes == 1 and not moved[0].rises
        if is_telling and self._batches > 2 and all(track.read for track in tracks):
            return moved
        return plausible

    def tally(self, counted: int, workers: int = 0) -> Tally:
        """`counted` is the sum of the counts that were handed out."""
        if not (tracks := self._plausible()):
            return Tally(counted)
        best, facts = tracks[0], self._facts
        samples = max(counted + best.surplus, 1)
        rivals = {track.text: counted + track.surplus for track in tracks[1:]}
        by_loader = next((track for track in tracks if track.read is None), None)
        if by_loader and not (facts.items or facts.listed or facts.drop_last):
            fewest = counted + by_loader.surplus - max(workers, 1) * ((facts.size or 1) - 1)
            rivals[f"{BY_LOADER}, with short last batches"] = max(fewest, self._batches)
        for text, change in zip((_EARLIER, f"{_EARLIER} "), self._earlier, strict=True):
            rivals[text] = samples + change
        rivals = {text: max(count, 1) for text, count in rivals.items() if count != samples}
        is_alone = all(track.surplus == best.surplus for track in self._tracks)
        is_sure = not rivals and (self._is_confirmed or (is_alone and best.read is not None))
        return Tally(samples, best.text, rivals, is_sure)


def _is_void(batch: object) -> bool:
    if isinstance(batch, list | tuple):
        return all(part is None or length_of(part) == 0 for part in batch)
    return batch is None


def could_hold(batch: object, samples: int) -> bool:
    """Whether any field of the batch has this many along some axis."""
    fields = fields_of(batch)
    readings = [reading for column in fields.columns for reading in column.readings]
    return any(reading.value == samples for reading in (*readings, *fields.stated)) or (
        samples == 1 and bool(fields.scalars)
    )
