"""Carries what the change_*_priority functions have written into this proxy."""

import logging
import time
from typing import Final

import asyncpg

from pgwlm.policy.model import PRIORITIES
from pgwlm.wlm import interventions
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import Client

CHANNEL: Final = "wlm_priorities"

log = logging.getLogger(__name__)


class Priorities:
    def __init__(self, manager: WorkloadManager) -> None:
        self._manager = manager
        self._applied: dict[tuple[str, int, str], tuple[str, object]] = {}

    async def follow(self, connection: asyncpg.Connection) -> None:
        """Apply each change once, so that what a rule or an operator did since then stands."""
        rows = await connection.fetch(
            "SELECT scope, target, user_name, priority, set_at FROM wlm.priorities_in_force"
        )
        current = {
            (scope, target, user): (priority, set_at)
            for scope, target, user, priority, set_at in rows
        }
        changes = dict.fromkeys(self._applied.keys() - current.keys(), "reset")
        changes |= {key: now[0] for key, now in current.items() if self._applied.get(key) != now}
        self._applied = current
        # The narrowest scope goes last, so that it wins.
        for (scope, target, user), name in sorted(changes.items(), reverse=True):
            if self._apply(scope, target, user, PRIORITIES.get(name, 0.0)):
                log.info("priority of %s %r: %s", scope, user or target, name)

    def _apply(self, scope: str, target: int, user: str, priority: float) -> bool:
        """Whether the target is on this proxy."""
        manager, now = self._manager, time.monotonic()
        if scope == "user":
            interventions.set_user_priority(manager, user, priority, now)
        elif scope == "session" and (client := _meant_by(manager, target)) is not None:
            interventions.set_session_priority(manager, client, priority, now)
        elif scope == "query" and (query := interventions.find(manager, target)) is not None:
            interventions.set_query_priority(manager, query, priority, now)
        else:
            return False
        return True


def _meant_by(manager: WorkloadManager, pid: int) -> Client | None:
    """The client that was told this pid, unless the caller has that backend now and gave -1."""
    holder = manager.clients.get(pid)
    last = None if holder is None else holder.query
    if last is not None and "change_session_priority" in last.statement.system_names:
        return holder
    return next((each for each in manager.clients.values() if each.told_pid == pid), holder)
