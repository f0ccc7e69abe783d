"""One client's session: events come in, and effects go out through its `Link`.

Every event ends with `_proceed`, which lets the gate do whatever has become possible. Calls from
workload management only take note, and have the session woken on a stack of its own.
"""

import logging
from collections.abc import Callable
from typing import Final

from pgwlm.session import departure
from pgwlm.session.attempt import QUEUED
from pgwlm.session.backend import CLOSED, COPY_IN, Backend
from pgwlm.session.frontend import Frontend
from pgwlm.session.gate import NOT_WANTED, Gate
from pgwlm.session.link import Link, ServerSocket
from pgwlm.session.server_connection import ServerConnection
from pgwlm.session.shared import Shared
from pgwlm.session.state import SessionState
from pgwlm.session.steps import labels
from pgwlm.session.steps.asking import Context
from pgwlm.session.tenancy import Tenancy
from pgwlm.session.waiting import Step, Waker
from pgwlm.sql.statement import ALL_NAMES
from pgwlm.wire import messages
from pgwlm.wire.messages import (
    ADMIN_SHUTDOWN,
    IDLE,
    PROTOCOL_VIOLATION,
    QUERY_CANCELED,
    ProtocolError,
)
from pgwlm.wlm.query import CANCELLED, DISCONNECTED, Client, Owner, Query, Verdict

log: Final = logging.getLogger(__name__)

SHUTDOWN: Final = Verdict(
    DISCONNECTED,
    ADMIN_SHUTDOWN,
    "terminating connection because pgwlm is shutting down or changing servers",
)
_TERMINATED: Final = Verdict(
    DISCONNECTED, ADMIN_SHUTDOWN, "terminating connection due to administrator command"
)
_SHUTDOWN_CANCEL: Final = Verdict(
    CANCELLED, QUERY_CANCELED, "canceling statement because pgwlm is shutting down"
)

_UNCONFIRMED: Final = (
    "terminating connection because its commit was cancelled while it waited for a synchronous"
    " standby: it is committed on this server, but may not have been replicated"
)


class Session(Owner):
    def __init__(
        self,
        link: Link,
        socket: ServerSocket,
        shared: Shared,
        *,
        user: str,
        database: str,
        address: str,
        parameters: dict[str, str],
        startup: object = None,
    ) -> None:
        """Only clients with an equal `startup` can have one another's backends."""
        self.client = Client(self, socket.pid, user, database, address)
        self.ended = False
        self._link = link
        self._shared = shared
        self._waker = Waker(link, shared.woken, shared.clock, self._proceed)
        self._state = SessionState(shared, self.client, parameters)
        self._frontend = Frontend(self._waker, parameters.get("server_version", ""))
        self._backend = Backend(socket, self._frontend.own_outbox, self._waker)
        self._context = Context(shared, self._state, self._frontend, self._backend, self._waker)
        connection = ServerConnection(socket, self.client.application_name)
        self._tenancy = Tenancy(self._context, connection, (user, database, startup))
        self._gate = Gate(self._context, self._tenancy)
        self._has_handed_back = False
        self._departure: Step[None] | None = None
        self._draining = False
        self._overdue = False  # the drain's deadline has passed

    # Events from the relay. Those of the server go to its `Backend`.

    def begin(self) -> None:
        self._gate.run(self._log_in())
        self._backend.listen(self._gate)
        if self._tenancy.connection is not None:
            self._tenancy.connection.listen()
        self._proceed()

    def client_data(self, data: bytes) -> None:
        if not self._gate.reader.terminated:
            self._frontend.heard(self._waker.clock())
            self._gate.reader.inbox.add(data)
            self._proceed()

    def client_finished(self) -> None:
        """End-of-file. It may have shut only its sending side."""
        self._frontend.input_ended()
        self._proceed()

    def client_closed(self) -> None:
        self._frontend.close()
        self._gate.regulate()
        self._proceed()

    def client_writable(self, writable: bool) -> None:
        self._frontend.set_writable(writable)
        self._gate.regulate()

    def cancel_requested(self, done: Callable[[], None]) -> None:
        self._gate.cancel(done)

    def drain(self) -> None:
        """End the session as soon as it has no work or transaction to finish."""
        self._draining = True
        self._proceed()

    def shut_down(self) -> None:
        self._draining = self._overdue = True
        gate, grace = self._gate, min(1.0, self._shared.manager.settings.cancel_grace)
        if gate.attempt is not None and gate.attempt.is_forwarded():
            gate.stop(_SHUTDOWN_CANCEL, grace)
        elif gate.backend.is_busy():
            gate.backend.canceller.insist(grace)
        self._proceed()

    # Calls from workload management.

    def start(self, query: Query) -> None:
        attempt = self._gate.attempt
        if attempt is not None and attempt.query is query:
            attempt.granted()
            self._waker.soon()

    def stop(self, query: Query, verdict: Verdict) -> None:
        attempt = self._gate.attempt
        if attempt is not None and attempt.query is query:
            self._gate.stop(verdict, self._shared.manager.settings.cancel_grace)

    def restart(self, query: Query) -> bool:
        attempt = self._gate.attempt
        return attempt is not None and attempt.query is query and attempt.restart()

    def explain(self, query: Query) -> bool:
        attempt = self._gate.attempt
        if attempt is None or attempt.query is not query:
            return False
        attempt.ask_for_cost()
        self._waker.soon()
        return True

    def look_for_blockers(self) -> None:
        if self._gate.attempt is not None:
            self._gate.attempt.set_wants_blockers(True)
            self._waker.soon()

    def wake(self) -> None:
        self._waker.soon()

    def terminate(self, verdict: Verdict) -> None:
        def dismiss() -> None:
            if not self._gate.reader.batch.started:  # else it is no longer idle
                self._end(verdict)

        self._link.call_later(0, dismiss)

    def signalled(self, terminates: bool, at: float, reached_backend: bool) -> None:
        gate, attempt = self._gate, self._gate.attempt

        def cancel() -> None:
            if gate.attempt is attempt:
                gate.cancel(lambda: None)

        if terminates and not reached_backend:
            self._link.call_later(0, self._be_terminated)
        elif not terminates and attempt is not None and attempt.began_at <= at:
            had_it = attempt.forwarded_at <= at and attempt.backend is self._backend
            if not (had_it and reached_backend):
                self._link.call_later(0, cancel)

    def expect_cancel(self, query: Query, verdict: Verdict | None) -> None:
        attempt = self._gate.attempt
        if attempt is not None and attempt.query is query:
            attempt.expect_cancel(verdict)

    def later_statements(self) -> list[bytes]:
        attempt = self._gate.attempt
        if attempt is None:
            return []
        texts = [prepared.text for prepared in (attempt.request.more_work or [])[:100]]
        if not attempt.request.batch.closed:
            texts += self._gate.reader.inbox.peek_statements()
        return texts[:100]

    def crash(self) -> None:
        self._backend.drop()
        self._link.call_later(0, lambda: self._end(None))

    def notify(self, message: str) -> None:
        if self._state.hears_notices:
            self._frontend.outbox.say(messages.notice_response(message, self._state.encoding))

    def server_id(self) -> str:
        return self._link.server_id()

    def stalled_since(self) -> float:
        frontend, backend = self._frontend, self._backend
        feeding = backend.state == COPY_IN or self._gate.reader.inbox.rest > 0
        if feeding and backend.writable and frontend.reading:
            return min(frontend.heard_at, frontend.full_since)
        return frontend.full_since

    def _be_terminated(self) -> None:
        if not self.ended:
            self._gate.abandon(_TERMINATED)
            self._tell_fatal(_TERMINATED)
            self._proceed()

    def _log_in(self) -> Step[None]:
        defaults = yield from labels.read_at_login(self._context)
        refusal = self._shared.manager.connect(self.client)
        if refusal is not None:
            self._end(refusal)
            return
        yield from self._tenancy.join(defaults)
        if self._tenancy.failure is None:
            self._frontend.outbox.say(messages.ready_for_query(self._backend.status))

    def _proceed(self) -> None:
        gate, frontend = self._gate, self._frontend
        if self._backend.state == CLOSED:
            self._end(self._why_terminated())
        elif self._tenancy.failure is not None:
            self._end(self._tenancy.failure)
        elif self._draining and self._is_free():
            self._end(SHUTDOWN)
        try:
            while not self.ended and gate.advance():
                pass
        except ProtocolError as error:
            self._tell_fatal(Verdict(DISCONNECTED, PROTOCOL_VIOLATION, str(error)))
            gate.abandon(NOT_WANTED)
            self._waker.soon()
        if self.ended:
            return
        if gate.starved and (frontend.at_eof or gate.reader.terminated):
            if self._tenancy.is_shared() and departure.fail_unfinished(self._context, gate):
                self._waker.soon()
            elif gate.backend.is_busy() or gate.is_cut_short():
                gate.backend.shut()  # it waits for the rest, and keeps its slot until it closes
            elif self._tenancy.is_shared() and not self._has_handed_back:
                self._has_handed_back = True
                self._frontend.close()
                gate.run(self._tenancy.hand_back())
                self._proceed()
                return
            else:
                self._end(None)
                return
        gate.stop_idle_timers()
        frontend.regulate(gate.reader.inbox.size(), gate.backend.writable)
        if frontend.at_eof or not frontend.reading:
            step = self._departure or departure.watch(self._context, gate)
            self._departure = step if self._waker.resume(step) else None

    def _is_free(self) -> bool:
        gate, backend = self._gate, self._gate.backend
        attempt = gate.attempt
        if backend.is_busy() or backend.is_occupied() or (attempt and attempt.is_forwarded()):
            return False
        waits = attempt is not None and attempt.state == QUEUED and not backend.executed
        return self._overdue or (
            (waits or not gate.reader.batch.started) and backend.status == IDLE
        )

    def _why_terminated(self) -> Verdict | None:
        attempt = self._gate.attempt
        canceller = self._backend.canceller
        if self.ended or not (canceller.terminating or canceller.left_commit_unconfirmed):
            return None
        cause = _SHUTDOWN_CANCEL if attempt is None or attempt.verdict is None else attempt.verdict
        message = "terminating connection because its statement did not stop when it was cancelled"
        if canceller.left_commit_unconfirmed:
            message = _UNCONFIRMED
        log.warning("backend %d: %s. %s", self.client.pid, message, cause.message)
        return Verdict(cause.outcome, ADMIN_SHUTDOWN, message, cause.message)

    def _tell_fatal(self, verdict: Verdict) -> None:
        self._frontend.tell(verdict, "FATAL", self._state.encoding)
        self._frontend.close()

    def _end(self, verdict: Verdict | None) -> None:
        """The backend is idle or gone. Everything that the session holds is given up here."""
        if self.ended:
            return
        self.ended = True
        shared, now = self._shared, self._waker.clock()
        between_messages = self._gate.reader.inbox.rest == 0
        self._state.worked(False, False)
        self._gate.close(verdict)
        self._state.cursors.close(ALL_NAMES, now)
        shared.manager.disconnect(self.client, now)
        if verdict is not None:
            self._tell_fatal(verdict)
        self._frontend.close()
        self._departure = None
        self._link.close()
        self._tenancy.leave()
        self._backend.close(between_messages)
