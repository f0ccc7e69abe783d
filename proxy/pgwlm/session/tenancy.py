"""A session's hold on a backend: claiming one for a request, and offering it while at rest."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Final

from pgwlm.session import backend as backends
from pgwlm.session.backend_line import BEGINS, LONG, NO_WORK
from pgwlm.session.belongings import Belongings
from pgwlm.session.link import ServerSocket
from pgwlm.session.pools import Pool
from pgwlm.session.request import Batch, Prepared, Request
from pgwlm.session.server_connection import NO_NAMES, ServerConnection, Tenant
from pgwlm.session.steps import labels
from pgwlm.session.steps.asking import Context
from pgwlm.session.waiting import EVENT, Step
from pgwlm.sql.statement import ANY_SETTING
from pgwlm.wire.messages import IDLE, TOO_MANY_CONNECTIONS
from pgwlm.wlm.query import DISCONNECTED, REFUSED, Query, Verdict

log: Final = logging.getLogger(__name__)

_BEGUN_SECONDS: Final = 0.02  # a statement usually follows its BEGIN within this
_LOOK_SECONDS: Final = 1.0  # a timer can't be taken back, so long ones would pile up
_HINT: Final = (
    "Close idle connections, or raise pool_size or the server's max_connections. If pgwlm status "
    'shows clients pinned by a write, set pool_mode = "transaction".'
)


class Tenancy(Tenant):
    def __init__(self, context: Context, connection: ServerConnection, startup: object) -> None:
        super().__init__(context.state.client, context.state.login)
        self.pool: Pool | None = None  # until it has logged in
        self.failure: Verdict | None = None  # why it has no backend, and its session must end
        self.connection = connection
        connection.pass_to(self)
        self._context = context
        self._backend = context.backend
        self._belongings = Belongings(context)
        self._startup = startup
        self._can_open = context.waker.link.can_open_backends()
        self._defaults: list[bytes] = []
        self._resting = False
        self._is_new = False  # its backend has yet to be given its state
        self._rested_at = 0.0

    # What the pool calls.

    def receive(self, data: bytes) -> None:
        self._backend.receive(data)

    def set_writable(self, writable: bool) -> None:
        self._backend.set_writable(writable)

    def lost(self) -> None:
        self._backend.lost()

    def can_move(self) -> bool:
        backend = self._backend
        return self._resting and backend.state == backends.IDLE and not backend.is_occupied()

    def can_open(self) -> bool:
        return self._can_open

    def move_in(self, connection: ServerConnection) -> None:
        self.connection, self._is_new, self._resting = connection, True, False
        if connection.contents.names and self._belongings.mode == "auto":
            self.foreign = connection.contents.names - self.names
        self._backend.use(connection.socket)
        self._context.manager.change_backend(self.client, connection.pid)
        self.wake()

    def move_out(self) -> None:
        connection, self.connection, self.foreign = self.connection, None, NO_NAMES
        if connection is not None and not self._is_new:
            self._belongings.leave_on(connection.contents)
        self._backend.use(None)
        self._context.manager.change_backend(self.client, None)

    def wake(self) -> None:
        self._context.waker.soon()

    def wake_within(self, seconds: float) -> None:
        self._context.waker.within(seconds)

    # What the session calls.

    def is_shared(self) -> bool:
        """Whether it must claim a backend before it uses one."""
        pool, unsettled = self.pool, self._resting or self._is_new or self.connection is None
        return pool is not None and (pool.is_shared or unsettled)

    def is_restoring(self) -> bool:
        return self._is_new

    def hold_back_parameter(self, body: bytes) -> None:
        if self.connection is not None:
            self._belongings.hold_back_parameter(self.connection.contents, body)

    def join(self, defaults: list[bytes]) -> Step[None]:
        """After a login. Where the limit is strict, this waits until there is room."""
        context, pools = self._context, self._context.shared.pools
        self._belongings.logged_in()
        self._defaults, self._resting = defaults, True
        key = (self._startup, tuple(defaults) or self)
        pool = self.pool = pools.join(key, self._belongings.mode, self)
        deadline = context.clock() + context.manager.settings.login_timeout
        while not (pools.is_admitted(self) or context.frontend.gone) and self.failure is None:
            if context.clock() >= deadline:
                self._fail(
                    "sorry, too many clients already: no backend can be given up for this one"
                )
            yield max(0.001, deadline - context.clock())
        self._resting = self._resting and pool.is_shared

    def claim(
        self, request: Request | None, query: Query | None, wanted: Callable[[], bool]
    ) -> Step[None]:
        """Until it has a backend with its state, has failed, or is no longer `wanted`."""
        work = None if request is None or query is None else request.work
        effects = None if request is None else request.batch.effects
        kind = BEGINS if effects is not None and effects.begins else NO_WORK
        if query is not None:
            kind = query.statement.fingerprint if self._context.manager.is_short(query) else LONG
        if self._belongings.settings or effects is not None:
            self.names |= self._belongings.names_after(request)
        self.may_read_settings = request is not None and _may_read_settings(request)
        could_move = self._resting
        if could_move or kind == LONG or self.wants == BEGINS or self.wants == NO_WORK:
            self.wants = kind  # a transaction keeps that of its first statement
        may_ask = could_move and kind != LONG and self._belongings.mode == "auto"
        return self._claim(wanted, work if may_ask else None)

    def claim_at_once(self, request: Request | None, query: Query | None) -> Step[bool]:
        """For a query that is in line or has its slot. Returns whether it has a backend."""
        if self.is_shared():
            yield from self.claim(request, query, _not_waiting)
        return self._is_ready()

    def forwarded(self, request: Request) -> None:
        self._resting = False
        self._belongings.forwarded(request)

    def batch_ended(self, batch: Batch, now: float) -> Step[None] | None:
        effects, connection = batch.effects, self.connection
        self._belongings.batch_ended(self._backend.status)
        self._rested_at = now
        if effects is None or connection is None or not self._backend.can_ask():
            return None
        resets = effects.resets and not effects.sets.isdisjoint((ANY_SETTING, "application_name"))
        return self._belongings.restore_application_name(connection.contents) if resets else None

    def rest(self, waits_for_slot: bool) -> Step[None] | None:
        """Offer the backend if it can be left, or return the step that finds that out."""
        context, belongings = self._context, self._belongings
        backend, pool = self._backend, self.pool
        if pool is None or self._resting or not backend.is_between_statements():
            return None
        if backend.state != backends.IDLE or belongings.is_in_transaction():
            return None
        if not belongings.is_known() or belongings.has_parsed:
            return belongings.find_out() if backend.status == IDLE else belongings.begin_again()
        self.pinned_by = belongings.pinned_by()
        if self.pinned_by:
            self.wants = LONG
            pool.pin(self)
        elif (
            backend.status == IDLE
            or waits_for_slot
            or context.clock() >= self._rested_at + _BEGUN_SECONDS
        ):
            if belongings.settings or self.names:
                self.names = belongings.names_after(None)
            self._resting = True
            pool.offer(self, not waits_for_slot)
        else:
            context.waker.within(_BEGUN_SECONDS)
        return None

    def hand_back(self) -> Step[None]:
        """For a client that has left: make its backend fit for those that have none."""
        belongings, connection, pool = self._belongings, self.connection, self.pool
        if connection is None or pool is None or (self._resting and not belongings.may_time_out()):
            return
        is_needed = len(pool.tenants) > len(pool.connections)
        backend = self._backend
        if is_needed and backend.state == backends.IDLE and backend.is_between_statements():
            self._resting = False
            yield from belongings.discard()
            is_fit = belongings.is_known() and not belongings.pinned_by()
            self._resting = is_fit and backend.status == IDLE
            connection.contents.define(belongings.names_after(None))

    def leave(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.leave(self)
        if self.connection is not None:
            self.connection.pass_to(None)

    def _is_in_line(self) -> bool:
        return self.connection is None

    def _is_ready(self) -> bool:
        return self.connection is not None and self.failure is None

    def _claim(self, wanted: Callable[[], bool], short_work: Prepared | None) -> Step[None]:
        """If `short_work` would pin the client, it claims again, as for long work."""
        context, pool = self._context, self.pool
        assert pool is not None
        if not self._resting and pool.is_misplaced(self):
            names, wants = self.names, self.wants
            while (resting := self.rest(True)) is not None:
                yield from resting
            self.names, self.wants = names, wants
        began = context.clock()
        pool.claim(self)
        if self.connection is None:
            while self._is_in_line() and wanted():
                yield self._look_for_backend(pool, began)
                if self._is_in_line():  # a BEGIN may have waited long enough
                    pool.dispatch()
            context.shared.pools.wait_seconds += context.clock() - began
        connection = self.connection
        if connection is None:
            pool.withdraw(self)
            return
        self._resting = False
        if self._is_new:
            contents = connection.contents
            step = self._belongings.restore(contents)
            problem = "" if step is None else (yield from step)
            self._is_new = False
            if problem:
                message = f"pgwlm could not bring the session's state to another backend: {problem}"
                self._fail(message, "08006")
                yield EVENT
            self._belongings.catch_up(contents)
        if self.foreign:
            self.foreign -= self.names
            if self.foreign and self.may_read_settings:
                name = min(self.foreign)
                self._fail(
                    f"sorry, too many clients already: others have set {name} on every backend"
                )
                yield EVENT
        if short_work is None or not (self._is_ready() and wanted()):
            return
        if (yield from self._belongings.would_pin(short_work)):
            self._resting, self.wants = True, LONG
            yield from self._claim(wanted, None)

    def _look_for_backend(self, pool: Pool, began: float) -> float:
        """Open one, or give up if none can come. Returns the seconds until the next look."""
        context = self._context
        seconds = context.manager.settings.login_timeout
        left = began + seconds - context.clock()
        if self._can_open and pool.begin_opening():
            context.waker.link.open_backend(labels.AT_OPENING, partial(self._opened, pool))
        elif not (pool.connections or pool.is_opening or (pool.may_open and self._can_open)):
            self._fail("every backend that this client shared has ended; connect again", "57P01")
        elif left <= 0:
            self._fail(f"sorry, too many clients already: no backend came free in {seconds:g} s")
        return min(_LOOK_SECONDS, max(0.001, left))

    def _opened(self, pool: Pool, socket: ServerSocket | None, row: list[bytes]) -> None:
        """`row` is the answer to `labels.AT_OPENING`."""
        alike = socket is not None and row == self._defaults
        pool.end_opening(alike)
        if socket is not None and alike and pool.tenants:
            connection = ServerConnection(socket, self._belongings.application_name)
            pool.add(connection)
            connection.listen()
        elif socket is not None:
            socket.close()

    def _fail(self, message: str, sqlstate: str = TOO_MANY_CONNECTIONS) -> None:
        log.warning("client of user %r: %s", self.login, message)
        too_many = sqlstate == TOO_MANY_CONNECTIONS
        self._resting = False
        self.failure = Verdict(
            REFUSED if too_many else DISCONNECTED, sqlstate, message, "", _HINT if too_many else ""
        )
        self.wake()


def _not_waiting() -> bool:
    return False


def _may_read_settings(request: Request) -> bool:
    """Anything may, through a policy or a view, but a lone BEGIN, SET, set_config or COMMIT."""
    batch, work, effects = request.batch, request.work, request.batch.effects
    if effects is None or effects.keeps or batch.statements != 1 or not batch.closed:
        return request.runs
    if work is not None and (not work.statement.light or b"current_setting" in work.text.lower()):
        return True
    return not (effects.sets or effects.controls_transaction)
