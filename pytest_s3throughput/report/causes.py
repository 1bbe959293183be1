"""Picks the cause of a regression from the evidence that its comparison carries.

The evidence is the account of time, the two profiles, the settings and packages that differ, and
the lines of the git diff that `against/diff.py` has tied to any of those.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..findings.bottleneck import fix_for
from ..gate.facts import COLD_RATE, SETUP, START
from ..results.labels import Bottleneck, Entry, TimeKind
from ..results.metrics import MEMORY, METRICS, START_UP
from ..results.result import SHUFFLE_BUFFER, Change, Comparison, Edit, Hotspot, Link, Result
from ..results.units import format_seconds
from .drawings import Frame

_NOTABLE_PADDING = 0.05
"""Shuffling the same samples again moves the share of padding by less than this."""
_LEAST_EXPLAINED = 0.25
"""An entry of the account that holds a smaller share of the lost time is not its cause."""
_MOST_NAMED = 4
"""A longer list of differences is cut, since nobody would read it."""
_NO_LINE = "the evidence singles out no line of this change"
_FIXES: dict[str, str] = {
    TimeKind.COMPUTING: "make that line cheaper, or run it once when the data is prepared",
    TimeKind.S3: "send fewer requests there, or several at a time",
    TimeKind.WAITING: "remove that wait, or let it overlap with other work",
}
_IN_PROFILE = (Entry.COMPUTING, Entry.STORE, Entry.WAITING, Entry.UNEXPLAINED)
"""The entries that a profile explains. It would charge the others to an innocent line."""
_FIX_OF_STEP = "look at the training step, since the loader is not what grew"
_FIX_OF_LIBRARY_WAIT = (
    "look at the code that this library runs for you, since the profile sees only the wait for it"
)
_THREADS = "threads"
_SETTINGS_BEHIND: dict[str | None, tuple[str, ...]] = {
    Entry.BUILDING: ("dataset", "sampler", "batch_sampler"),
    Entry.STARTING_WORKERS: ("persistent_workers", "start_method", "worker_init_fn", "workers"),
    Entry.FIRST_BATCH: ("persistent_workers", "start_method", "worker_init_fn", "batch_size"),
    Entry.STORE: ("workers", "concurrency", "client", "access", "streaming"),
    Entry.COMPUTING: ("workers", "decode", _THREADS),
    Entry.HAND_OVER: ("batch_size", "collate_fn", "pin_memory"),
    Entry.CORE: ("workers", _THREADS),
    Entry.WAITING: ("workers",),
    Entry.SLOWEST: ("in_order", "prefetch_factor", "sampler", "batch_sampler"),
}
"""The settings that can make each entry of the account grow."""
_NAMES_OF_CODE = ("dataset", "sampler", "batch_sampler", "collate_fn", "worker_init_fn")
"""These settings name code, which may just be renamed, so only the account can blame them."""
_BEHIND_PADDING = ("sampler", "batch_sampler", "collate_fn", "batch_size")
_HARMLESS_RISES = ("persistent_workers", "prefetch_factor")
_MODULES = {"pillow": "pil", "opencv": "cv2", "scikit": "sk", "pyyaml": "yaml", "boto3": "boto"}
"""The prefix of a package's modules, where that is not the first word of the package's name."""


@dataclass(frozen=True)
class Cause:
    text: str = ""
    fix: str = ""
    file: str | None = None
    line: int | None = None
    named: tuple[str, ...] = ()
    """The settings and packages that `text` has named."""


def of_slowness(result: Result) -> Cause:
    """Explain a result that has missed a threshold."""
    is_known = result.bottleneck != Bottleneck.UNKNOWN
    bottleneck = f"the bottleneck is {result.bottleneck}" if is_known else ""
    hotspot = next((hotspot for hotspot in result.hotspots if hotspot.line), None)
    if not hotspot or result.bottleneck in (Bottleneck.ACCELERATOR, Bottleneck.STEP):
        return Cause(bottleneck, result.advice)
    text = _joined(f"{hotspot.place}: {_doing(hotspot, result)}", bottleneck)
    return _at(hotspot, Cause(text, result.advice))


def _joined(*clauses: str) -> str:
    return "; ".join(filter(None, clauses))


def of_regression(result: Result, comparison: Comparison) -> Cause:
    """Return the cause that the evidence singles out, or say that it singles out none."""
    name = comparison.decided_by
    if name in (START, SETUP, START_UP.name):
        return _of_slower_start(comparison)
    if COLD_RATE in comparison.figures:  # The profile comes later, and finds the caches warm.
        fix = "make filling the cache cheaper"
        return _with_suspects(Cause("the first read of the data", fix), comparison)
    if name == MEMORY.name:  # A profile of time says nothing about memory.
        behind = [setting for setting in comparison.settings if setting not in _NAMES_OF_CODE]
        return _of_differences(comparison, behind) or _with_suspects(Cause(), comparison)
    if name == "padding":
        return _of_padding(comparison, text="")
    fixes = [finding.fix for finding in result.findings if finding.is_new and finding.fix]
    is_of_counts = name in METRICS and (METRICS[name].counted or name == "bytes_fetched")
    if is_of_counts and fixes:  # The finding says what was added, and the profile where.
        return replace(_of_lost_time(result, replace(comparison, settings={})), fix=fixes[0])
    return _of_lost_time(result, comparison)


def _of_slower_start(comparison: Comparison) -> Cause:
    behind = [name for name in comparison.settings if name in ("workers", "start_method")]
    fix = "do that work once, when the data is prepared"
    return (
        _of_differences(comparison, _whole_change(comparison))
        or (None if comparison.decided_by == SETUP else _of_differences(comparison, behind))
        or _with_suspects(Cause("the work before the first batch", fix), comparison)
    )


def _of_padding(comparison: Comparison, text: str) -> Cause:
    fix = "batch samples of similar length together again"
    behind = [name for name in comparison.settings if name in _BEHIND_PADDING]
    if cause := _of_differences(comparison, behind):
        return replace(cause, text=_joined(cause.text, text), fix=fix)
    return _with_suspects(Cause(text, fix), comparison)


def _of_lost_time(result: Result, comparison: Comparison) -> Cause:
    entry = comparison.grown_entry
    is_in_profile = entry is None or entry in _IN_PROFILE
    effect = "" if is_in_profile else _entry(comparison)
    padding = _padding(comparison)
    settings = _settings_behind(comparison)
    grown = comparison.grown_functions
    if settings and not _explains_loss(comparison):
        grown = []

    # A costly new line is to blame even if the workers mostly wait for a core, or for each other,
    # or collect the garbage that it makes.
    of_code = [change for change in grown if change.function != Entry.GARBAGE_COLLECTION]
    if of_code and (added := _added_line(result, comparison, of_code[0])):
        return replace(added, text=_joined(added.text, padding, effect))
    if padding:
        return _of_padding(comparison, padding)
    if grown and is_in_profile:
        return _of_function(result, comparison, grown[0])
    if cause := _of_differences(comparison, settings or _whole_change(comparison)):
        return replace(cause, text=_joined(cause.text, effect))
    if entry and not is_in_profile:
        fix = _FIX_OF_STEP if entry == Entry.STEP else fix_for(result, entry)
        return _with_suspects(Cause(effect, fix), comparison)
    text = "no function takes notably longer" if comparison.changes else ""
    return _with_suspects(Cause(_joined(_entry(comparison), text)), comparison)


def _explains_loss(comparison: Comparison) -> bool:
    """Return whether the profile has grown by enough to account for half of the loss."""
    before = sum(change.before for change in comparison.changes)
    after = sum(change.seconds_per_sample for change in comparison.changes)
    return after >= before / math.sqrt(comparison.ratio or 1)


def _padding(comparison: Comparison) -> str:
    old, new = comparison.figures.get("padding", [None, None])
    if old is None or new is None or new - old < _NOTABLE_PADDING:
        return ""
    return f"padding grew from {old:.0%} to {new:.0%} of each batch"


def _entry(comparison: Comparison) -> str:
    entry = comparison.grown_entry
    if not entry or entry == Entry.UNEXPLAINED:
        return ""
    old, new = comparison.account[entry]
    lost = 0.0
    if comparison.rate_unit == "samples":
        before, after = comparison.values
        lost = 1 / after - 1 / before
    if new - old <= max(_LEAST_EXPLAINED * lost, 0):
        return ""
    return f"{entry} takes {format_seconds(new)} a sample, up from {format_seconds(old)}"


# Functions and lines.


def _doing(hotspot: Hotspot, result: Result, growth: float | None = None) -> str:
    time = format_seconds(hotspot.seconds_per_sample)
    if growth:
        time = f"{format_seconds(growth)} more"
    return f"{time} {result.each}, {hotspot.kind} in {hotspot.call or hotspot.function}"


def _at(hotspot: Hotspot, cause: Cause) -> Cause:
    return replace(cause, file=hotspot.file, line=hotspot.line) if hotspot.is_own else cause


def _edits(comparison: Comparison, link: Link, about: str | None = None) -> list[Edit]:
    edits = comparison.edits
    return [edit for edit in edits if edit.link == link and about in (None, edit.about)]


def _added_line(result: Result, comparison: Comparison, grown: Change) -> Cause | None:
    """Return the line of this function that holds its growth, if the change has added it."""
    for line in grown.lines:
        for edit in _edits(comparison, Link.PROFILED, grown.file):
            if edit.line == line.line and line.seconds_per_sample >= grown.growth / 2:
                hotspot = Hotspot(function=grown.function, file=grown.file, **vars(line))
                text = f"{edit.place}, added by this change: {_doing(hotspot, result)}"
                return Cause(text, _FIXES.get(line.kind, ""), edit.file, edit.line)
    return None


def _of_function(result: Result, comparison: Comparison, grown: Change) -> Cause:
    """Explain a function that has grown on a line which the change has not touched."""
    text = f"{grown.place}: {_doing(grown, result, grown.growth)}"
    at_work = [name for name in comparison.packages if _runs_beneath(name, grown, result)]
    if cause := _of_differences(comparison, at_work or _whole_change(comparison)):
        return replace(cause, text=f"{cause.text}; the time goes at {text}")
    is_library_wait = grown.kind == TimeKind.WAITING and not grown.is_own
    fix = _FIX_OF_LIBRARY_WAIT if is_library_wait else _FIXES.get(grown.kind, "")
    return _with_suspects(_at(grown, Cause(text, fix)), comparison)


def _runs_beneath(package: str, grown: Change, result: Result) -> bool:
    """Return whether the package's code is what the function that has grown spends its time in."""
    word = re.split(r"[-.]", package.lower())[0]
    module = _MODULES.get(word, word)
    places = [grown.call or "", "" if grown.is_own else grown.file]
    caller = Frame(grown.function, grown.file)
    for stack in result.stacks:
        frames = [Frame.parse(text)._replace(line=0) for text in stack.frames]
        if caller in frames and stack.seconds_per_sample >= grown.growth / 2:
            beneath = frames[frames.index(caller) + 1 :]
            places += [frame.file or frame.function for frame in beneath]
    return any(place.lower().startswith(module) for place in places)


def _with_suspects(cause: Cause, comparison: Comparison) -> Cause:
    """Add the edited lines that may be behind this cause, or say that no line stands out."""
    calling = _edits(comparison, Link.CALLS)
    edits = calling or _edits(comparison, Link.ONE_OF_FEW)
    places = ", ".join(edit.place for edit in edits)
    if calling:
        clause = f"see {places}, added by this change"
    elif edits:
        clause = f"the only code that this change edits is at {places}"
    else:
        clause = _NO_LINE if comparison.other_edits or comparison.edits else ""
    text = _joined(cause.text, clause)
    if len(edits) == 1:
        return replace(cause, text=text, file=edits[0].file, line=edits[0].line)
    return replace(cause, text=text)


# Settings and packages.


def _family(name: str) -> str:
    return _THREADS if _THREADS in name.lower() else name.partition(".")[0]


def _settings_behind(comparison: Comparison) -> list[str]:
    """Return the settings that may have cost time, preferring those that fit the grown entry."""
    harmful = [
        name
        for name, (old, new) in comparison.settings.items()
        if not (name in _HARMLESS_RISES and (new or 0) > (old or 0))
        and not (name == SHUFFLE_BUFFER and new < old)
    ]
    of_entry = _SETTINGS_BEHIND.get(comparison.grown_entry, ())
    fitting = [name for name in harmful if _family(name) in of_entry]
    return fitting or [name for name in harmful if name not in _NAMES_OF_CODE]


def _whole_change(comparison: Comparison) -> list[str]:
    """Return the settings and packages that differ, if the diff holds nothing but their lines."""
    is_all = comparison.edits and not comparison.other_edits
    return [*comparison.settings, *comparison.packages] if is_all else []


def _of_differences(comparison: Comparison, names: Sequence[str]) -> Cause | None:
    """Blame this setting or package. If there are several, list them all as suspects."""
    if not names:
        return None
    text = _listed(comparison, names)
    if len(names) > 1:
        return Cause(f"one of these: {text}", "undo them one at a time", named=tuple(names))
    (name,) = names
    if name in comparison.packages:
        old, _ = comparison.packages[name]
        fix = f"go back to {name} {old}" if old else f"try it without {name}"
    else:
        old, _ = comparison.settings[name]
        fix = f"set {_spelt(name)} back to {old}" if old is not None else f"unset {_spelt(name)}"
    edits = _edits(comparison, Link.SETS, name)
    if len(edits) == 1:
        return Cause(text, fix, edits[0].file, edits[0].line, (name,))
    if not edits and comparison.other_edits:
        text += f"; {_NO_LINE}"
    return Cause(text, fix, named=(name,))


def other_differences(comparison: Comparison, cause: Cause) -> str:
    """List the settings and packages that differ, and that the cause has not named."""
    names = [*comparison.settings, *comparison.packages]
    return _listed(comparison, [name for name in names if name not in cause.named])


def _listed(comparison: Comparison, names: Sequence[str]) -> str:
    sentences = [_difference(comparison, name) for name in names[:_MOST_NAMED]]
    if len(names) > _MOST_NAMED:
        sentences.append(f"and {len(names) - _MOST_NAMED} more, which comparison.changed lists")
    return "; ".join(sentences)


def _spelt(name: str) -> str:
    """Return a setting's name as its user writes it."""
    return "num_workers" if name == "workers" else name


def _difference(comparison: Comparison, name: str) -> str:
    """Return a sentence such as "train.yaml:12 lowered num_workers from 4 to 2"."""
    if name in comparison.packages:
        verb, rest = _version_change(*comparison.packages[name])
    else:
        verb, rest = _value_change(*comparison.settings[name])
    places = [
        f"a line removed at {edit.place}" if edit.is_removal else edit.place
        for edit in _edits(comparison, Link.SETS, name)
    ]
    if places:
        return f"{' or '.join(places)} {verb} {_spelt(name)} {rest}"
    return f"{_spelt(name)} was {verb} {rest}"


def _value_change(old: object, new: object) -> tuple[str, str]:
    if isinstance(old, bool) and isinstance(new, bool):
        return "turned", "on" if new else "off"
    if old is None:
        return "set", f"to {new}"
    if new is None:
        return "unset", f"from {old}"
    if isinstance(old, int | float) and isinstance(new, int | float):
        return "raised" if new > old else "lowered", f"from {old} to {new}"
    return "changed", f"from {old} to {new}"


def _version_change(old: str | None, new: str | None) -> tuple[str, str]:
    if not (old and new):
        return ("added", f"at version {new}") if new else ("removed", f"at version {old}")
    before, after = ([*map(int, re.findall(r"\d+", version))] for version in (old, new))
    return "upgraded" if after > before else "downgraded", f"from {old} to {new}"
