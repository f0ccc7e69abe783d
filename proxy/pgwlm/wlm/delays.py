"""Notes who is in the way of waiting and blocked statements. No other statement is touched."""

from collections.abc import Mapping
from typing import Final

from pgwlm.wlm.cause import (
    ELSEWHERE,
    LOCK,
    LOCK_LINE,
    MAX_CAUSES,
    NOBODY,
    PAUSE,
    SLOT,
    Causes,
    Holder,
)
from pgwlm.wlm.journal import Journal
from pgwlm.wlm.query import Client, Query
from pgwlm.wlm.queues.queue import QueueState
from pgwlm.wlm.ticket import RUNNING, WAITING

MAX_HEADS: Final = 32
_LOOK_AFTER: Final = 0.2  # of its delay so far, so that a long line costs little
_MOST_AT_ONCE: Final = 100  # the others are left to the next look

_Blame = list[tuple[str, Holder, float]]  # each with its share of the time


def lock_heads(blockers: Mapping[int, tuple[int, ...]]) -> dict[int, list[int]]:
    """For each blocked backend, those that it waits for in the end. In a deadlock, the nearest."""
    behind: dict[int, list[int]] = {}
    for pid, ahead in blockers.items():
        for each in ahead:
            behind.setdefault(each, []).append(pid)
    free = sorted([(-len(behind[pid]), pid) for pid in behind if pid not in blockers])
    heads: dict[int, list[int]] = {}
    for _, head in free[:MAX_HEADS]:
        reached, seen = [head], {head}
        for pid in reached:  # grows as it is walked
            for waiter in behind.get(pid, []):
                if waiter not in seen:
                    seen.add(waiter)
                    reached.append(waiter)
                    heads.setdefault(waiter, []).append(head)
    return {pid: heads.get(pid) or list(ahead[:1]) for pid, ahead in blockers.items()}


class Delays:
    def __init__(
        self, journal: Journal, clients: dict[int, Client], live: dict[Query, None]
    ) -> None:
        self.slots_elsewhere: dict[QueueState, int] = {}  # in use by other proxies or processes
        self._clients_elsewhere: set[int] = set()
        self._heads: dict[int, list[int]] = {}
        self._holders: dict[int, Holder] = {}
        self._journal = journal
        self._clients = clients
        self._live = live

    def see_locks(self, heads: dict[int, list[int]], holders: list[Holder]) -> None:
        """Take in a sample: `lock_heads`, and what the server says of the backends in the way."""
        self._heads = heads
        self._holders = {each.pid: self._as_client(each) for each in holders}

    def see_clients_elsewhere(self, pids: set[int]) -> None:
        """Other proxies or processes know these holders as theirs. It corrects the last sample."""
        self._clients_elsewhere = pids
        for pid in pids:
            if pid in self._holders:
                self._holders[pid].direct = False

    def lock_holders(self, query: Query) -> list[Holder]:
        """Those at the head of the chains of lock waits that a running query is in."""
        if not query.run.blocked_by:
            return []
        heads = self._heads.get(query.client.pid, [])
        return [self._holders[pid] for pid in heads if pid in self._holders]

    def look(self, now: float) -> None:
        slots: dict[QueueState, _Blame] = {}
        due = [
            query
            for query in self._live
            if (query.state == WAITING or query.run.blocked_by) and _is_due(query, now)
        ]
        for query in due[:_MOST_AT_ONCE]:
            if query.state != WAITING:
                blame = self._for_lock(query)
            elif query.home in slots:
                blame = slots[query.home]
            else:
                blame = slots[query.home] = self._for_slots(query.home)
            causes = query.causes = query.causes or Causes(query.since)
            seconds = now - max(causes.looked_at, query.since)
            if query.state != WAITING:  # it may have been at work for most of that time
                blocked = (query.run.peaks or {}).get("query_blocked_time", 0.0)
                seconds = min(seconds, blocked)
            causes.looked_at = now
            for kind, holder, share in blame:
                causes.add(kind, holder, share * seconds)

    def _for_lock(self, query: Query) -> _Blame:
        heads = self.lock_holders(query)
        blame = [(LOCK, holder, 1.0) for holder in heads[:MAX_CAUSES]]
        nearest = self._holders.get(query.run.blocked_by[0])
        if nearest is not None and nearest not in heads:
            blame.append((LOCK_LINE, nearest, 1.0))
        return blame

    def _for_slots(self, queue: QueueState) -> _Blame:
        if queue.paused:
            return [(PAUSE, NOBODY, 1.0)]
        # Automatic queues share the server's capacity.
        holding = [
            query
            for query in self._live
            if query.state == RUNNING
            and (holder := query.holder) is not None
            and (holder is queue or (holder.auto and queue.auto))
        ]
        elsewhere = self.slots_elsewhere.get(queue, 0)
        slots = sum([query.slot_count for query in holding]) + elsewhere
        shares = Causes(0.0)
        if elsewhere:
            shares.add(SLOT, ELSEWHERE, elsewhere / slots)
        for query in holding:
            state = "blocked" if query.run.blocked_by else "running"
            shares.add(SLOT, self._holder(query, state), query.slot_count / slots)
            for head in self.lock_holders(query)[:MAX_CAUSES]:
                shares.add(LOCK, head, query.slot_count / slots)
        return [(each.kind, each.holder, each.seconds) for each in shares.ranked()]

    def _as_client(self, seen: Holder) -> Holder:
        """The server's last statement of a client may be one of the proxy's own."""
        client = self._clients.get(seen.pid)
        if client is None or client.query is None:
            seen.direct = client is None and seen.pid not in self._clients_elsewhere
            return seen
        return self._holder(client.query, seen.state)

    def _holder(self, query: Query, state: str) -> Holder:
        pid, application = query.client.pid, query.application_name
        holder = Holder(pid, query.user, application, state, query.text, query.encoding)
        holder.direct, holder.fingerprint = False, query.statement.fingerprint
        holder.query_id = self._journal.number(query) if query in self._live else query.id
        return holder


def _is_due(query: Query, now: float) -> bool:
    causes = query.causes
    return causes is None or now - causes.looked_at >= _LOOK_AFTER * (now - query.since)
