"""Stopping a backend's statement, and only that statement.

A cancel names a backend, so while one is on its way nothing more may be sent there: that is the
fence. Cancels get lost or trapped, so the proxy's own are repeated. Only an abort that the operator
asked for goes on to terminate the backend and, if even that fails, to close its socket.
"""

from collections.abc import Callable
from typing import Final

from pgwlm.session.link import ServerSocket
from pgwlm.session.waiting import Waker
from pgwlm.wire.messages import HEADER, QUERY_CANCELED, error_fields
from pgwlm.wlm.queues.rule_set import NEVER

_FIRST_REPEAT: Final = 0.02
_LAST_REPEAT: Final = 0.5
_TERMINATE_WAIT: Final = 1.0
_BY_REQUEST: Final = b"canceling statement due to user request"
_STANDBY_WAIT: Final = b"SyncRepWaitForLSN"  # the routine, which is the same in any language


class Canceller:
    def __init__(self, socket: ServerSocket | None, waker: Waker) -> None:
        self.in_flight = 0  # the fence is up while this isn't 0
        self.terminating = False
        self.left_commit_unconfirmed = False  # so the client must not hear that it succeeded
        self._socket = socket  # None while the client has no backend, and so nothing to cancel
        self._waker = waker
        self._insisting = False
        self._round = 0  # timers of an earlier round do nothing
        self._terminate_at = NEVER

    def use(self, socket: ServerSocket | None) -> None:
        self._socket = socket

    def once(self, done: Callable[[], None]) -> None:
        """A client's own cancel goes once, as it would without the proxy."""

        def settled() -> None:
            done()
            self._settle()

        assert self._socket is not None
        self.in_flight += 1
        self._socket.cancel(False, settled)

    def insist(self, terminate_after: float = NEVER) -> None:
        """Go on until `desist`."""
        self._terminate_at = min(self._terminate_at, self._waker.clock() + terminate_after)
        if not self._insisting:
            self._insisting = True
            self._try(self._round, _FIRST_REPEAT)

    def desist(self) -> None:
        if self._insisting:
            self._insisting = False
            self._round += 1
            self._terminate_at = NEVER

    def note_error(self, data: bytes, at: int, end: int) -> None:
        """A timeout has the same code. In another language than English, no error is proof."""
        if self.in_flight and self._socket is not None:
            fields = error_fields(data[at + HEADER : end])
            if fields.get("C") == QUERY_CANCELED.encode() and fields.get("M") == _BY_REQUEST:
                self._socket.cancel_landed()

    def note_notice(self, data: bytes, at: int, end: int) -> None:
        """A cancel turns a commit's wait for a synchronous standby into success, with a warning."""
        if self._insisting and error_fields(data[at + HEADER : end]).get("R") == _STANDBY_WAIT:
            self.left_commit_unconfirmed = True

    def _try(self, round_: int, pause: float) -> None:
        if round_ != self._round or self._socket is None:
            return
        self.in_flight += 1
        self.terminating = self._waker.clock() >= self._terminate_at
        if self.terminating:
            self._socket.terminate(lambda spared: self._after_terminate(round_, spared))
        else:
            self._socket.cancel(True, lambda: self._repeat(round_, pause))

    def _repeat(self, round_: int, pause: float) -> None:
        self._waker.link.call_later(pause, lambda: self._try(round_, min(2 * pause, _LAST_REPEAT)))
        self._settle()

    def _after_terminate(self, round_: int, spared: bool) -> None:
        if spared:
            self.terminating = False
            self._repeat(round_, _LAST_REPEAT)
        else:
            self._waker.link.call_later(_TERMINATE_WAIT, lambda: self._last_resort(round_))

    def _last_resort(self, round_: int) -> None:
        if round_ == self._round and self._socket is not None:
            self._socket.drop()
        else:
            self.terminating = False
            self._settle()

    def _settle(self) -> None:
        self.in_flight -= 1
        self._waker.proceed()
