"""Who was in a statement's way, and for how long."""

from typing import Final

SLOT: Final = "slot"  # held a slot that it waited for
LOCK: Final = "lock"  # held a lock that blocked it, or that blocked the holders of those slots
LOCK_LINE: Final = "lock_line"  # was ahead of it in the line for that lock
PAUSE: Final = "pause"  # its queue was paused, and there is no holder
UNKNOWN: Final = "unknown"

MAX_CAUSES: Final = 8
MAX_HOLDER_TEXT: Final = 2048


class Holder:
    """A backend as it was last seen."""

    def __init__(
        self, pid: int, user: str, application_name: str, state: str, text: bytes, encoding: str
    ) -> None:
        self.pid = pid
        self.user = user
        self.application_name = application_name
        self.state = state
        self.text = text[:MAX_HOLDER_TEXT]  # its last statement, with its constants
        self.encoding = encoding
        self.direct = True  # it is no client of pgwlm's
        self.query_id = 0
        self.fingerprint = 0


NOBODY: Final = Holder(0, "", "", "", b"", "utf-8")
# Stands for the clients of a fleet's other proxies, or of a restart's other processes.
ELSEWHERE: Final = Holder(0, "", "", "elsewhere", b"", "utf-8")
ELSEWHERE.direct = False


class Cause:
    def __init__(self, kind: str, holder: Holder) -> None:
        self.kind = kind
        self.holder = holder
        self.seconds = 0.0


class Causes:
    """Of one statement, or of several that have one culprit."""

    def __init__(self, now: float) -> None:
        self.looked_at = now
        self._found: dict[tuple[str, str, str, int], Cause] = {}

    def add(self, kind: str, holder: Holder, seconds: float) -> None:
        """Slots change hands quickly, so their holders count by what they ran, not by pid."""
        which = holder.fingerprint if kind == SLOT else holder.pid
        key = (kind, holder.user, holder.application_name, which)
        cause = self._found.get(key)
        if cause is None:
            cause = self._found[key] = Cause(kind, holder)
        cause.holder = holder
        cause.seconds += seconds
        if len(self._found) > 2 * MAX_CAUSES:
            kept = self.ranked()
            self._found = {key: each for key, each in self._found.items() if each in kept}

    def culprit(self, blocked: float) -> tuple[str, int, str]:
        """What cost a statement most: a kind, a lock's pid, and the user and application.

        It was itself `blocked` for so long. For the rest of a lock's time, the slots' holders were.
        """
        kinds = {LOCK: 0.0, PAUSE: 0.0, SLOT: 0.0}
        culprits: dict[tuple[str, int, str], float] = {}
        for cause in self._found.values():
            if cause.kind in kinds:
                holder = cause.holder
                pid = holder.pid if cause.kind == LOCK else 0
                key = (cause.kind, pid, f"{holder.user} {holder.application_name}")
                culprits[key] = culprits.get(key, 0.0) + cause.seconds
                kinds[cause.kind] += cause.seconds
        if not culprits:
            return UNKNOWN, 0, ""
        kinds[SLOT] -= max(0.0, kinds[LOCK] - blocked)
        return max(culprits, key=lambda key: (kinds[key[0]], culprits[key]))

    def ranked(self) -> list[Cause]:
        """Holders of locks come first: whoever else was in the way may have waited for them."""
        causes = sorted(self._found.values(), key=lambda cause: -cause.seconds)
        locks = [cause for cause in causes if cause.kind == LOCK][: MAX_CAUSES // 2]
        return (locks + [cause for cause in causes if cause not in locks])[:MAX_CAUSES]
