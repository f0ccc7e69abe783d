"""Carries a cancel request from the proxy that received it to the one that has the session.

The key itself never leaves: the others get a keyed hash of it. The client's socket stays open until
the cancel has landed, or else it could hit the client's next statement.

Calls of pg_cancel_backend travel too, since a waiting statement's backend drops them. Each bears
its time, so that it spares a statement that began later.
"""

import asyncio
import hmac
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from pgwlm.control.fleet.coordinator import Peer
from pgwlm.control.fleet.notice import Signalled
from pgwlm.relay.listener import CANCEL_REPLY_TIMEOUT, Listener
from pgwlm.session.shared import Call, Shared
from pgwlm.session.steps.signals import carry_out
from pgwlm.wire.startup import CancelRequest

# Anyone who can connect can send cancel requests, so they go in batches of a bounded size.
MOST_PENDING: Final = 256
MOST_CALLS: Final = 4096
_MAX_WORDING: Final = 500
_BATCH_SECONDS: Final = 0.02


class Cancels:
    """Implements `Elsewhere`."""

    def __init__(self, shared: Shared, listener: Listener, wake: Callable[[], None]) -> None:
        self.asked: dict[str, tuple[int, str]] = {}
        self.signals: dict[str, Signalled] = {}
        self.logins: set[str] = set()
        self.answers: dict[str, bool] = {}
        self.delivered = 0
        self.secret = ""
        self._shared = shared
        self._listener = listener
        self._wake = wake
        self._settled: dict[str, asyncio.Event] = {}
        self._taken_up: set[str] = set()
        self._batch_due = 0.0
        self._least_offset = self._most_offset = 0.0  # of the coordinator's clock from this one's

    def set_clock(self, its_time: float, asked_at: float, answered_at: float) -> None:
        """A call's time is rounded down at both ends, so it never seems later than it was."""
        self._least_offset, self._most_offset = its_time - answered_at, its_time - asked_at

    def signal(self, calls: list[Call], logins: set[str]) -> None:
        room = MOST_CALLS - sum(len(pending) for pending, _ in self.signals.values())
        theirs = sorted(logins & self.logins)
        if theirs and room and len(self.signals) < MOST_PENDING:
            ticket = secrets.token_hex(8)
            dated = [
                (pid, terminates, at + self._least_offset, wording and wording[:_MAX_WORDING])
                for pid, terminates, at, wording in calls[:room]
            ]
            self.signals[ticket] = (dated, theirs)
            self._listener.spawn(self._offer_signals(ticket))

    async def forward(self, request: CancelRequest) -> None:
        """Returns once the others have dealt with it. The caller bounds the wait."""
        if len(self.asked) >= MOST_PENDING:
            return
        ticket = secrets.token_hex(8)
        self.asked[ticket] = (request.pid, self._proof(ticket, request.key))
        try:
            await self._wait_for_answers(ticket)
        finally:
            del self.asked[ticket]

    def update(self, peers: list[Peer]) -> None:
        present = [peer.notice for peer in peers if peer.present]
        self.logins = {login for notice in present for login in notice.logins}
        for ticket, settled in self._settled.items():
            answers = [notice.answers.get(ticket) for notice in present]
            if True in answers or None not in answers:
                settled.set()
        self._taken_up &= {
            ticket for peer in peers for ticket in (*peer.notice.cancels, *peer.notice.signals)
        }
        self.answers = {t: found for t, found in self.answers.items() if t in self._taken_up}
        for notice in present:
            for ticket in notice.cancels.keys() - self._taken_up:
                self._taken_up.add(ticket)
                self._listener.spawn(self._deliver(ticket, *notice.cancels[ticket]))
            for ticket in notice.signals.keys() - self._taken_up:
                self._taken_up.add(ticket)
                self._carry_out(ticket, *notice.signals[ticket])

    async def _offer_signals(self, ticket: str) -> None:
        try:
            with suppress(TimeoutError):  # an older release never answers
                await asyncio.wait_for(self._wait_for_answers(ticket), CANCEL_REPLY_TIMEOUT)
        finally:
            del self.signals[ticket]

    async def _wait_for_answers(self, ticket: str) -> None:
        settled = self._settled[ticket] = asyncio.Event()
        loop = asyncio.get_running_loop()
        if self._batch_due <= loop.time():
            self._batch_due = loop.time() + _BATCH_SECONDS
            loop.call_at(self._batch_due, self._wake)
        try:
            await settled.wait()
        finally:
            del self._settled[ticket]

    def _carry_out(self, ticket: str, calls: list[Call], logins: list[str]) -> None:
        dated = [(pid, ends, at - self._most_offset, wording) for pid, ends, at, wording in calls]
        carry_out(self._shared, dated, set(logins))
        self.answers[ticket] = False  # the other calls may be for other members
        self._wake()

    async def _deliver(self, ticket: str, pid: int, proof: str) -> None:
        def is_its_key(key: bytes) -> bool:
            return hmac.compare_digest(self._proof(ticket, key), proof)

        try:
            async with asyncio.timeout(CANCEL_REPLY_TIMEOUT):
                found = await self._listener.cancel_session(pid, is_its_key)
        except TimeoutError:
            found = True
        self.delivered += found
        self.answers[ticket] = found
        self._wake()

    def _proof(self, ticket: str, key: bytes) -> str:
        return hmac.digest(self.secret.encode(), ticket.encode() + key, "sha256")[:16].hex()
