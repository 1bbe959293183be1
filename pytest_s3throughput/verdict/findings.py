"""Findings against the marker's `forbid=`, and against the baseline's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from ..model.labels import Code, Outcome
from ..model.result import Check, Finding, Result

ALL = "all"
FORBID = "forbid"


def check(result: Result, forbid: Collection[str], blind: Mapping[Code, str]) -> list[Check]:
    found = [one for one in result.findings if ALL in forbid or one.code in forbid]
    if found or not forbid:
        return [Check(FORBID, 0, 1, Outcome.FAILED, f"forbidden {one.message}") for one in found]
    unseen = ", ".join(code for code in blind if ALL in forbid or code in forbid)
    message = "nothing forbidden was found" + f"; not looked for: {unseen}" * bool(unseen)
    return [Check(FORBID, 0, 0, Outcome.PASSED, message)]


def unchecked(forbid: Collection[str], blind: Mapping[Code, str]) -> list[str]:
    return [
        f"{code} is forbidden, but was not looked for; that takes {need}"
        for code, need in blind.items()
        if code in forbid
    ]


def new_first(before: Result, after: Result) -> list[Finding]:
    if before.method == 1:  # it looked for none
        return after.findings
    known = {one.code for one in before.findings}
    marked = [replace(one, is_new=one.code not in known) for one in after.findings]
    return sorted(marked, key=lambda one: not one.is_new)
