"""What operators have changed at run time, laid over the file until it is cleared or expires.

A change is plain data under a kind and a target. `control.store.changes` keeps any kind in schema
wlm, and `WorkloadManager.follow_changes` puts those that it knows into effect.
"""

import time
from dataclasses import dataclass
from typing import Any, Final

from pgwlm.policy.model import Policy
from pgwlm.policy.stored import CLASS, GROUP, with_stored
from pgwlm.wlm.queues.rule_set import NEVER

BLOCK: Final = "block"  # of a fingerprint; the value may have a message
PAUSE: Final = "pause"  # of a queue
SLOTS: Final = "slots"  # of a queue; the value has their number
MAX_CHANGES: Final = 10_000

Key = tuple[str, str]


@dataclass(frozen=True)
class Change:
    kind: str
    target: str
    value: dict[str, Any]
    made_by: str
    made_at: float  # Unix time
    expires_at: float | None = None

    def in_words(self) -> str:
        return f"{self.summary()} (by {self.made_by}, {_moment(self.made_at)})"

    def summary(self) -> str:
        what = f'{self.kind} of "{self.target}"'
        if self.kind == BLOCK:
            what = f"Fingerprint {self.target} is blocked"
        elif self.kind == PAUSE:
            what = f'Queue "{self.target}" is paused'
        elif self.kind == SLOTS:
            what = f'Queue "{self.target}" is resized to {self.value["slots"]}'
        elif self.kind == CLASS:
            what = f'Service class "{self.value.get("name")}" is defined in SQL'
        elif self.kind == GROUP:
            what = f'Group "{self.target}" has service class "{self.value.get("class")}"'
        return what if self.expires_at is None else f"{what} until {_moment(self.expires_at)}"


class Changes:
    def __init__(self) -> None:
        self.current: dict[Key, Change] = {}
        self.unsaved: dict[Key, Change | None] = {}  # None for one that has been cleared
        self.problems: dict[Key, str] = {}  # why these are not in force
        self._next_expiry = NEVER

    def of_kind(self, kind: str) -> dict[str, Change]:
        return {each.target: each for each in self.current.values() if each.kind == kind}

    def values_of(self, kind: str) -> dict[str, dict[str, Any]]:
        return {target: each.value for target, each in self.of_kind(kind).items()}

    def lay_over(self, policy: Policy) -> Policy:
        """The file's policy with the stored service classes, and their groups."""
        policy, self.problems = with_stored(policy, self.values_of(CLASS), self.values_of(GROUP))
        return policy

    def caveat(self, key: Key) -> str:
        """To follow a change's words."""
        return f", but this is not in force: {self.problems[key]}" if key in self.problems else ""

    def put(self, change: Change) -> None:
        key = (change.kind, change.target)
        if key not in self.current and len(self.current) >= MAX_CHANGES:
            raise ValueError(f"{MAX_CHANGES:,} changes are in force already; clear some first")
        self.current[key] = self.unsaved[key] = change
        self._next_expiry = 0.0

    def clear(self, kind: str, target: str) -> bool:
        """Whether there was one. It is cleared in the store even if it was not known here."""
        self.unsaved[kind, target] = None
        return self.current.pop((kind, target), None) is not None

    def saved(self, written: dict[Key, Change | None]) -> None:
        for key, change in written.items():
            if self.unsaved[key] is change:
                del self.unsaved[key]

    def take_stored(self, stored: list[Change]) -> None:
        """What has yet to be saved is newer than anything stored."""
        merged: dict[Key, Change | None] = {(each.kind, each.target): each for each in stored}
        merged.update(self.unsaved)
        self.current = {key: each for key, each in merged.items() if each is not None}
        self._next_expiry = 0.0

    def expire(self, unix_time: float) -> bool:
        """Whether any has expired."""
        if unix_time < self._next_expiry:
            return False
        before = self.current
        self.current = {key: each for key, each in before.items() if _end(each) > unix_time}
        self._next_expiry = min([NEVER, *[_end(each) for each in self.current.values()]])
        return len(self.current) < len(before)


def _end(change: Change) -> float:
    return NEVER if change.expires_at is None else change.expires_at


def _moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))
