"""One proxy's part in one fleet: it keeps its leases alive, and moves them as demand moves."""

import asyncio
import hashlib
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Final

from pgwlm.control.connect import FAILURES
from pgwlm.control.fleet.board import BoardCoordinator
from pgwlm.control.fleet.cancels import Cancels
from pgwlm.control.fleet.coordinator import (
    ABSENT_SECONDS,
    Answer,
    Coordinator,
    NotInstalledError,
    Peer,
)
from pgwlm.control.fleet.notice import Notice, encode
from pgwlm.control.reconnect import reconnecting
from pgwlm.policy.describe import describe
from pgwlm.policy.model import Policy
from pgwlm.relay.listener import Listener
from pgwlm.session.shared import Shared
from pgwlm.wlm.fleet.member import PERIOD, Fleet, Report, is_news
from pgwlm.wlm.fleet.usage import Usage, count_elsewhere, own_usage

log = logging.getLogger(__name__)

_BUSY_PERIOD: Final = 0.005  # in a restart, since new counts and new lock holders wake nobody
CUT_OFF_SECONDS: Final = 2.0  # without an answer; a dropped connection is back sooner

# Given the proxy's number, and what to call when another has news.
Join = Callable[[int, Callable[[], None]], Awaitable[Coordinator | BoardCoordinator]]


class Member:
    def __init__(self, join: Join, fleet: str | None, shared: Shared, listener: Listener) -> None:
        """With no `fleet`, the members are the old and new processes of a restart."""
        self.fleet_name = fleet
        self.connected = False
        self.exchanges = 0
        self.present: dict[int, str] = {}  # the other members' names
        self.differing: set[int] = set()  # those with another policy
        self.contacted = asyncio.Event()  # it has joined, or failed to
        self._join = join
        self._shared = shared
        self._listener = listener
        self._proxy = secrets.randbits(63)
        self._woken = asyncio.Event()
        self.fleet = Fleet(shared.manager, self._proxy, self._woken.set)
        self.cancels = Cancels(shared, listener, self._woken.set)
        self._host = socket.gethostname()
        self._policy: Policy | None = None
        self._policy_digest = ""
        self._schema_changes: dict[int, int] = {}  # each other member's, as last seen
        self._changes_heard_of = 0
        self._usage_elsewhere: list[dict[str, Usage]] = []
        self._has_news = False
        self._leaving = self._reconnecting = False
        self._watchdog: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        """Until `leave` is called. It joins again by itself after any failure."""
        self._expect_answer()
        self._shared.elsewhere = self.cancels
        try:
            await reconnecting(
                self._take_part,
                lambda cause: f"no connection to the fleet's coordinator: {cause}",
                self._failed,
                (*FAILURES, NotInstalledError),
            )
        finally:
            self._shared.elsewhere = None
            self._count_in([])
            if self._watchdog is not None:
                self._watchdog.cancel()

    def leave(self) -> None:
        self._leaving = True
        self._woken.set()

    def reconnect(self) -> None:
        self._reconnecting = True
        self._woken.set()

    def _failed(self) -> None:
        self.connected = False
        self.contacted.set()

    async def _take_part(self, connected: Callable[[], None]) -> None:
        while not self._leaving:
            self._reconnecting = False
            coordinator = await self._join(self._proxy, self._notified)
            try:
                self.cancels.secret = coordinator.secret
                await self._keep_in_step(coordinator, connected)
            finally:
                coordinator.close()

    async def _keep_in_step(
        self, coordinator: Coordinator | BoardCoordinator, connected: Callable[[], None]
    ) -> None:
        last: Notice | None = None
        last_backends = None
        written_at = asked_at = time.monotonic()
        self._take_in(await coordinator.exchange(), None, asked_at)
        while not (self._leaving or self._reconnecting):
            asked_at = time.monotonic()
            notice = self._notice(asked_at)
            self._woken.clear()
            news = last is None or _is_news(notice, last)
            beat = last is None or asked_at >= written_at + PERIOD
            if not (news or beat or self._has_news):
                busy = not self.fleet_name and (notice.usage or self._shared.manager.live)
                period = _BUSY_PERIOD if busy else PERIOD
                due = min(written_at + PERIOD, asked_at + period, self.fleet.due())
                await self._sleep_until(due)
                continue
            self._has_news = False
            if not (news or beat):
                self._take_in(await coordinator.exchange(), None, asked_at)
                continue
            await coordinator.set_flushing(bool(self._shared.manager.settings.replica))
            backends = self.fleet.backends() if beat else last_backends
            answer = await coordinator.exchange(
                encode(notice),
                None if backends == last_backends else backends,
                takes_slots=self.fleet.takes_slots(notice.report),
                is_news=news,
            )
            self._take_in(answer, notice.report if answer.accepted else None, asked_at)
            if not answer.accepted:
                last = None
                continue
            # After a silence, the others may have removed this member's row.
            last_backends = backends if time.monotonic() < written_at + ABSENT_SECONDS else None
            last, written_at = notice, asked_at if beat else written_at
            connected()
            self._note_joined()
        if self._leaving:
            await coordinator.leave()

    async def _sleep_until(self, when: float) -> None:
        # The loop's timers count in milliseconds, and may be that much early.
        delay = when - time.monotonic() + 0.001
        timer = asyncio.get_running_loop().call_later(delay, self._woken.set)
        await self._woken.wait()
        timer.cancel()

    def _notified(self) -> None:
        self._has_news = True
        self._woken.set()

    def _notice(self, now: float) -> Notice:
        report = self.fleet.report(not self._listener.draining, now)
        name = f"{self._host}:{self._listener.address.port} (pid {os.getpid()})"
        changes = self._shared.schema_version - self._changes_heard_of
        asked, answers = dict(self.cancels.asked), dict(self.cancels.answers)
        manager, backends = self._shared.manager, self._listener.room.backends
        in_the_way = tuple(sorted(manager.clients.keys() & manager.locks.holders_elsewhere))
        notice = Notice(name, self._digest(), report, changes, asked, answers, backends, in_the_way)
        logins = tuple(sorted(self._shared.pools.logins()))
        notice = notice._replace(logins=logins, signals=dict(self.cancels.signals))
        control = self._listener.room.control_connections
        notice = notice._replace(retired=not self._listener.sockets, control_connections=control)
        if self.fleet_name:
            return notice
        return notice._replace(
            connections=self._listener.counted_connections, usage=self._recount()
        )

    def _count_in(self, others: list[Notice]) -> None:
        self._listener.connections_elsewhere = sum(notice.connections for notice in others)
        backends = [notice.backends for notice in others]
        retired = [notice.backends for notice in others if notice.retired]
        control = sum(notice.control_connections for notice in others)
        self._listener.room.see_others(backends, retired, not self.fleet_name, control)
        in_the_way = {pid for notice in others for pid in notice.in_the_way}
        self._shared.manager.delays.see_clients_elsewhere(in_the_way)
        self._usage_elsewhere = [dict(notice.usage) for notice in others]
        self._recount()

    def _recount(self) -> dict[str, Usage]:
        usage = {} if self.fleet_name else own_usage(self._shared.manager)
        count_elsewhere(self._shared.manager, usage, self._usage_elsewhere)
        return usage

    def _digest(self) -> str:
        """Of what the policy means, whichever way its file is written, and of any resize.

        Stored classes are left out: every proxy reads the same ones, if not in the same instant.
        """
        manager = self._shared.manager
        if self._policy is not manager.file_policy:
            self._policy = manager.file_policy
            meaning = describe(manager.file_policy)
            del meaning["warnings"]
            self._policy_digest = _hash(json.dumps(meaning, sort_keys=True))
        stored = manager.policy.stored_queues
        limits = [(q.limit, q.observe) for q in manager.queues.values() if q.name not in stored]
        return _hash(f"{self._policy_digest}{limits}")

    def _take_in(self, answer: Answer, accepted: Report | None, asked_at: float) -> None:
        now = time.monotonic()
        self.exchanges += 1
        if answer.clock is not None:
            self.fleet.set_clock(answer.clock, asked_at, now)
            self.cancels.set_clock(answer.clock, asked_at, now)
        reports = {proxy: peer.notice.report for proxy, peer in answer.peers.items()}
        self._count_in([peer.notice for peer in answer.peers.values() if peer.present])
        self.fleet.update(accepted, reports, now)
        self.cancels.update(list(answer.peers.values()))
        self._note_peers(answer.peers)
        self._note_schema_changes(answer.peers)
        self._expect_answer()

    def _note_joined(self) -> None:
        if not self.connected:
            self.connected = True
            self.contacted.set()
            if self.fleet_name:
                log.info("joined fleet %r; other proxies: %d", self.fleet_name, len(self.present))

    def _note_peers(self, peers: dict[int, Peer]) -> None:
        before, self.present = self.present, {proxy: p.notice.name for proxy, p in peers.items()}
        if not self.fleet_name:  # an old process has its own lines, and follows every reload
            return
        for proxy in before.keys() - peers.keys():
            log.info("proxy %s has left the fleet", before[proxy])
        own = self._digest()
        differing = {proxy for proxy, peer in peers.items() if peer.notice.policy != own}
        for proxy in differing - self.differing:
            log.warning(
                "proxy %s of the fleet has a different policy, or a queue was resized on one side."
                " Where limits differ, the lowest holds. Reload every proxy with the same file.",
                self.present[proxy],
            )
        if self.differing and not differing:
            log.info("the fleet has one policy again")
        self.differing = differing

    def _note_schema_changes(self, peers: dict[int, Peer]) -> None:
        """A REVOKE by way of another proxy must empty this one's cache too."""
        known = self._schema_changes
        self._schema_changes = {proxy: peer.notice.schema_changes for proxy, peer in peers.items()}
        if self._schema_changes != known:
            self._changes_heard_of += 1
            self._shared.schema_changed()

    def _expect_answer(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._watchdog = asyncio.get_running_loop().call_later(CUT_OFF_SECONDS, self._cut_off)

    def _cut_off(self) -> None:
        log.warning(
            "cut off from %s. This proxy goes on with the slots that it holds, and at least one in"
            " each queue, and rejoins by itself. Until then a queue may run over its limit.",
            f"fleet {self.fleet_name!r}" if self.fleet_name else "the restart's other processes",
        )
        self.connected, self.present, self.differing = False, {}, set()
        self._count_in([])
        self.fleet.cut_off(time.monotonic())


def _is_news(notice: Notice, last: Notice) -> bool:
    # Those wait for the beat.
    rest = notice._replace(report=last.report, backends=last.backends, logins=last.logins)
    return is_news(notice.report, last.report) or rest != last


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
