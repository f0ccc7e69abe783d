"""Making a replica ready for a waiting read: logged in, caught up and set up as the client.

The query keeps its place in line until then, so a free slot on the primary wins.
"""

from typing import Final

from pgwlm.session.backend import ASKING, CLOSED, IDLE, Answer, Backend
from pgwlm.session.link import ServerSocket
from pgwlm.session.steps.asking import END, Context, guarded, restoring, statement
from pgwlm.session.steps.eligibility import Eligibility, LoneRead
from pgwlm.session.waiting import EVENT, Step
from pgwlm.wire import messages
from pgwlm.wire.messages import HEADER
from pgwlm.wire.outbox import Outbox
from pgwlm.wlm.admission.scaling import Replica
from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import WAITING

CATCH_UP_SECONDS: Final = 0.5
RETRY_SECONDS: Final = 5.0  # after a replica could not be logged in to or set up
_POLL_SECONDS: Final = 0.002

# The insert position, since a commit with synchronous_commit off is visible before it is flushed.
_POSITION: Final = statement(
    b"SELECT pg_catalog.pg_current_wal_insert_lsn(), system_identifier"
    b" FROM pg_catalog.pg_control_system()"
)
# WAL that no commit follows may stay unsent for many seconds. An empty commit sends it.
_NUDGE_SQL: Final = "SELECT pg_catalog.pg_current_xact_id()::pg_catalog.text"
_NUDGE: Final = statement(_NUDGE_SQL.encode())
_REPLAYED: Final = statement(
    b"SELECT pg_catalog.pg_last_wal_replay_lsn(), system_identifier"
    b" FROM pg_catalog.pg_control_system() WHERE pg_catalog.pg_is_in_recovery()"
)
_AS_THE_LOGIN: Final = statement(b"RESET ROLE")


class Replicas:
    """One client's backends on replicas, by URL."""

    def __init__(self, context: Context, eligibility: Eligibility) -> None:
        self._context = context
        self._eligibility = eligibility
        self._backends: dict[str, Backend | None] = {}  # None while it logs in
        self._set_up: dict[str, bytes] = {}  # by these statements
        self._avoid_until: dict[str, float] = {}

    def to_avoid(self, now: float) -> set[str]:
        return {url for url, until in self._avoid_until.items() if until > now}

    def close(self) -> None:
        for backend in self._backends.values():
            if backend is not None and backend.state != CLOSED:
                backend.close(False)

    def make_ready(self, replica: Replica, query: Query, read: LoneRead) -> Step[Backend | None]:
        context, url, scaling = self._context, replica.url, self._context.manager.scaling
        nudge = scaling.take_nudge()
        if nudge and context.backend.status != messages.IDLE:  # where it would not commit
            context.waker.link.ask_catalog(_NUDGE_SQL, lambda _: None)
            nudge = False
        primary = yield from guarded(context.backend, _POSITION + (_NUDGE if nudge else b""))
        known = self._backends.get(url)
        if url not in self._backends or (known is not None and known.state == CLOSED):
            self._backends[url] = None
            self._set_up.pop(url, None)
            context.waker.link.open_replica(url, lambda socket: self._opened(url, socket))
        while url in self._backends and self._backends[url] is None and query.state == WAITING:
            yield EVENT
        backend = self._backends.get(url)
        if backend is not None and primary.error is None:
            caught_up = yield from self._catch_up(replica, backend, query, primary.rows[0])
            if caught_up and (yield from self._reproduce(url, backend, query, read)):
                return backend
        if query.state == WAITING and context.clock() >= replica.resting_until:
            self._avoid_until[url] = context.clock() + RETRY_SECONDS
        return None

    def _opened(self, url: str, socket: ServerSocket | None) -> None:
        context = self._context
        if socket is None:
            del self._backends[url]
        else:
            backend = Backend(socket, Outbox(context.frontend.write), context.waker)
            self._backends[url] = backend
            backend.listen(context.backend.listener)
            socket.attach(backend.receive, backend.set_writable, backend.lost)
            if context.backend.state == CLOSED:
                self.close()
        context.waker.soon()

    def _catch_up(
        self, replica: Replica, backend: Backend, query: Query, primary: list[bytes]
    ) -> Step[bool]:
        context = self._context
        deadline, pause = context.clock() + CATCH_UP_SECONDS, _POLL_SECONDS
        while True:
            answer = yield from _ask(backend, query, _REPLAYED)
            if answer is None or not answer.rows or answer.rows[0][1] != primary[1]:
                return False
            if _lsn(answer.rows[0][0]) >= _lsn(primary[0]):
                return True
            if context.clock() >= deadline:
                context.manager.scaling.lagging(replica, context.clock())
                return False
            yield pause
            pause *= 1.5

    def _reproduce(self, url: str, backend: Backend, query: Query, read: LoneRead) -> Step[bool]:
        scheduler, home, client = self._context.manager.scheduler, query.home, self._eligibility
        budget = scheduler.grants.budget(home, query)
        wanted = {**client.settings, **home.settings_for(budget), "role": client.role}
        sql = _AS_THE_LOGIN + statement(restoring(wanted))
        differs = self._set_up.pop(url, None) != sql
        if differs and (yield from _ask(backend, query, sql)) is None:
            return False
        self._set_up[url] = sql
        if not read.description:
            return True
        types = read.description[HEADER : 1 + messages.int32_at(read.description, 1)]
        parse = messages.parse(
            b"", query.statement.rewritten or query.text, types
        ) + messages.describe_statement(b"")
        answer = yield from _ask(backend, query, parse)
        return answer is not None and answer.description == read.description


def _ask(backend: Backend, query: Query, statements: bytes) -> Step[Answer | None]:
    """None on any failure, and as soon as the query has stopped waiting."""
    while backend.is_occupied() and backend.state != CLOSED and query.state == WAITING:
        yield EVENT
    if backend.state == CLOSED or query.state != WAITING:
        return None
    answer = backend.ask(statements + END)
    while backend.state == ASKING and query.state == WAITING:
        yield EVENT
    return answer if backend.state == IDLE and answer.error is None else None


def _lsn(text: bytes) -> int:
    high, _, low = text.partition(b"/")
    return int(high or b"0", 16) << 32 | int(low or b"0", 16)
