"""A client, and one of its statements on its way through workload management.

Times are seconds on the monotonic clock. Each field is written by one module only.
"""

from dataclasses import dataclass
from itertools import count
from typing import Final
from zlib import crc32

from mypy_extensions import mypyc_attr

from pgwlm.sql.statement import UNRESOLVED, Statement
from pgwlm.wlm.cause import Causes
from pgwlm.wlm.profile import ConnectionRecord, Profile
from pgwlm.wlm.queues.queue import Grant, QueueState
from pgwlm.wlm.queues.router import UNROUTED, Route, Routes
from pgwlm.wlm.queues.rule_set import NEVER, NO_MARK, RuleSet
from pgwlm.wlm.ticket import RUNNING, UNPLACED, WAITING, Running

COST_UNASKED: Final = -1.0
MAX_TENANT: Final = 128  # characters
SETTLING_SECONDS: Final = 0.03  # what only a long wait needs is put off for this long

OUTCOMES: Final = ("completed", "failed", "cancelled", "aborted", "refused", "disconnected")
COMPLETED: Final = 0
FAILED: Final = 1  # by an error of its own
CANCELLED: Final = 2  # by its client or an operator
ABORTED: Final = 3  # by a rule or the WLM timeout
REFUSED: Final = 4  # by its queue, before it ran
DISCONNECTED: Final = 5


@dataclass(eq=False)
class Verdict:
    """An error that WLM gives a client in place of a result."""

    outcome: int
    sqlstate: str
    message: str
    detail: str = ""
    hint: str = ""
    rule: str = ""  # the one that caused it, if one did
    routine: str = ""  # where the server would have raised it, for drivers that go by that


@mypyc_attr(allow_interpreted_subclasses=True)
class Owner:
    """Whoever runs a client's statements: a session, or the simulator."""

    def start(self, query: "Query") -> None:
        """The waiting query has its slot."""
        raise NotImplementedError

    def stop(self, query: "Query", verdict: Verdict) -> None:
        """Refuse the query, or cancel it if it runs. The owner finishes it once it has stopped."""
        raise NotImplementedError

    def restart(self, query: "Query") -> bool:
        """Cancel the running query and then requeue it, if the client can't tell."""
        raise NotImplementedError

    def explain(self, query: "Query") -> bool:
        """Find the plan's cost for `WorkloadManager.costed`. False if there is none to have."""
        return False

    def look_for_blockers(self) -> None:
        """While its query waits, find them for `WorkloadManager.apply_blockers`, if it can."""

    def wake(self) -> None:
        """The query has waited for SETTLING_SECONDS, or longer."""

    def terminate(self, verdict: Verdict) -> None:
        """End the connection, if it is still idle."""
        raise NotImplementedError

    def signalled(self, terminates: bool, at: float, reached_backend: bool) -> None:
        """Someone who may do so called pg_cancel_backend or pg_terminate_backend at that time."""

    def expect_cancel(self, query: "Query", verdict: Verdict | None) -> None:
        """The error to give if a signal cancels the query. None takes it back."""

    def crash(self) -> None:
        """One of these calls has raised an exception. Drop the connection, whatever its state."""

    def notify(self, message: str) -> None:
        """Tell the client something, without disturbing it."""

    def later_statements(self) -> list[bytes]:
        """The texts that follow the query's own in its pipeline."""
        return []

    def server_id(self) -> str:
        """Which one the client's backends are on; empty if unknown."""
        return ""

    def stalled_since(self) -> float:
        """Since when the running query has waited on its own client, or NEVER."""
        return NEVER


_SERIALS: Final = count()


class Client:
    """One connection, as routing and monitoring see it."""

    def __init__(self, owner: Owner, pid: int, user: str, database: str, address: str) -> None:
        self.owner = owner
        self.told_pid = pid  # the one that it got at login, and is known by
        self.pid = pid  # of its present backend; `no_pid` while it has none
        self.no_pid = -1 - next(_SERIALS) % (1 << 30)  # its own, and safe to send as a pid
        self.user = user
        self.database = database
        self.database_key = crc32(database.encode(errors="replace"))
        self.address = address
        self.application_name = ""
        self.superuser = False
        self.login_roles: frozenset[str] = frozenset()  # used until all roles are next read
        self.settings: dict[str, str] = {}  # the WLM settings that are set, by their client names
        self.routes: Routes | None = None  # remembered until one of the fields above changes
        self.priority = 0.0  # from change_session_priority; 0 for none
        self.told_of_cap = ""  # the last that it heard of the bounds on its priority
        self.in_transaction = False
        self.mid_work = False  # it has written in its transaction, or is part-way through a cursor
        self.hurried = False  # it has left, and what it sent goes to the front of the line
        self.query: Query | None = None  # its current statement, or its last
        self.last_query: Query | None = None  # the last that ended, of those with `is_query`
        self.counted_in: QueueState | None = None  # whose max_connections it counts against
        self.kept: Grant | None = None  # a slot that it keeps between two statements
        self.kept_since = 0.0
        self.record = ConnectionRecord()

    def identify(self, user: str, application_name: str, superuser: bool) -> None:
        if user != self.user:
            self.login_roles = frozenset()
        self.user, self.application_name, self.superuser = user, application_name, superuser
        self.routes = None

    def set_roles(self, roles: frozenset[str]) -> None:
        self.login_roles, self.routes = roles, None

    def set_settings(self, settings: dict[str, str]) -> None:
        if settings != self.settings:
            self.settings, self.routes = settings, None

    def set_routes(self, routes: Routes | None) -> None:
        self.routes = routes

    def tell_of_cap(self, message: str) -> None:
        """Once, and not again with every statement."""
        if message and message != self.told_of_cap:
            self.owner.notify(message)
        self.told_of_cap = message

    def set_in_transaction(self, in_transaction: bool) -> None:
        self.in_transaction = in_transaction

    def set_mid_work(self, mid_work: bool) -> None:
        self.mid_work = mid_work


@mypyc_attr(free_list_len=1)
class Run:
    """One try at a query's result. A cursor's fetches are one run; a restart begins another."""

    def __init__(self, now: float) -> None:
        self.entered_at = now  # the query's current service class
        self.started_at = 0.0  # in that class; 0 until then
        self.seconds = 0.0  # of running, up to `Query.since`
        self.next_fetch = -1.0  # the seconds that it should take, once a cursor has given rows
        self.earlier_waits = 0.0  # the part of `Query.waited` before it was last submitted
        self.served_by = ""  # "replica" or "cache", if not its own backend
        self.source_id = 0  # of the query whose result the cache gave it
        self.first_of_transaction: Query | None = None  # if that is another query
        self.scanned_table = ""  # by the largest scan of its plan
        self.replica = ""  # that replica's URL
        self.replica_pid = 0
        self.supervised = False  # rules watch it, but it takes no slot
        self.memory = 0  # its budget in bytes, or 0 for none
        self.blocked_by: tuple[int, ...] = ()

        self.rows = self.bytes = self.columns = 0
        self.row_mark = self.byte_mark = NO_MARK  # a rule may hold once a count passes its mark
        self.measured: dict[str, float] | None = None  # the latest sample, by metric name
        self.peaks: dict[str, float] | None = None  # the highest value of each
        self.measured_at = 0.0
        self.charged = self.charged_cpu = 0.0  # seconds that its user's budgets have had so far
        self.counted = False

    def count(self, rows: int, size: int) -> None:
        """The totals so far. Follow with `WorkloadManager.review` if one has passed its mark."""
        self.rows, self.bytes = rows, size

    def set_columns(self, columns: int) -> None:
        self.columns = columns

    def set_marks(self, rows: int, size: int) -> None:
        self.row_mark, self.byte_mark = rows, size

    def set_sample(self, measured: dict[str, float], now: float) -> None:
        self.measured, self.measured_at = measured, now

    def raise_peaks(self, measured: dict[str, float]) -> None:
        peaks = self.peaks = self.peaks or {}
        for name, value in measured.items():
            peaks[name] = max(value, peaks.get(name, value))

    def follow(self, first: "Query") -> None:
        self.first_of_transaction = first

    def keep_findings_of(self, earlier: "Run") -> None:
        self.scanned_table = earlier.scanned_table
        self.peaks, self.measured_at = earlier.peaks, earlier.measured_at


class Stay:
    """An earlier stretch of a query in one service class, ended by a hop."""

    def __init__(self, query: "Query", left_at: float, restarted: bool) -> None:
        self.queue_name = query.queue_name
        self.service_class = query.service_class
        self.slot_count = query.slot_count
        self.priority = query.priority
        self.entered_at = query.run.entered_at
        self.started_at = query.run.started_at
        self.left_at = left_at
        self.restarted = restarted


@mypyc_attr(free_list_len=1)
class Query:
    def __init__(
        self,
        client: Client,
        statement: Statement,
        text: bytes,
        now: float,
        encoding: str = "utf-8",
        settings: dict[str, str] | None = None,
    ) -> None:
        """`settings` stands in for the client's where the statement begins with SETs of its own."""
        self.id = 0  # see `Journal.number`
        self.client = client
        self.statement = statement
        self.text = text  # as sent: unmasked, in the client's encoding
        self.encoding = encoding  # Python's name for it
        self.user = client.user
        self.application_name = client.application_name
        self.untagged_settings = client.settings if settings is None else settings
        self.settings = self.untagged_settings  # with its comment tags, once it is routed
        self.arrived_at = now

        self.purity = UNRESOLVED
        self.estimated: dict[str, float] | None = None  # metrics, from its plan
        self.cost = COST_UNASKED  # its plan's; 0 if that couldn't be had
        self.profile: Profile | None = None

        self.route = UNROUTED
        self.account = self.user  # for turns, caps and budgets; a NUL and its tenant may follow
        self.service_class = 0  # its queue's, or the short lane's while it runs there
        self.slot_count = 1
        self.priority = 1.0
        self.reprioritized = False  # by an operator or a rule, so routing it again keeps that
        self.adjustments = 0  # times its priority has been multiplied

        self.ticket = UNPLACED
        self.since = now  # the last change of state
        self.waited = 0.0  # up to `since`
        self.run = Run(now)
        self.attempt = 0  # rises when it is restarted or resumed, so that old samples miss it
        self.stays: tuple[Stay, ...] = ()
        self.outcome = COMPLETED
        self.causes: Causes | None = None  # who has been in its way

        self.due = NEVER  # when it is next to be reviewed
        self.fired: tuple[str, ...] = ()  # the rules of its present queue that have fired
        self.verdict: Verdict | None = None  # it may end in time to escape this; see `outcome`
        self.would_wait = False  # in observe mode: its queue was full
        self.noticed = False  # its client has been told that it waits
        self.overran = False  # it was let past the line as short, and wasn't
        self.yielded = False  # it has been restarted for a higher priority

    @property
    def state(self) -> int:
        return self.ticket.state

    @property
    def home(self) -> QueueState:
        return self.route.queue

    @property
    def queue_name(self) -> str:
        return self.route.queue.name

    @property
    def rules(self) -> RuleSet:
        return self.route.loosest_rules or self.route.queue.rules

    @property
    def running(self) -> Running | None:
        ticket = self.ticket
        return ticket if isinstance(ticket, Running) else None

    @property
    def holder(self) -> QueueState | None:
        """Where its slots are counted: its own queue, or the short lane."""
        running = self.running
        grant = None if running is None else running.grant
        return grant.queue if grant is not None and grant.slots else None

    @property
    def stopping(self) -> bool:
        running = self.running
        return self.verdict is not None or (running is not None and running.restarting)

    @property
    def last_wait(self) -> float:
        """Since it was last submitted, as for one fetch."""
        return self.waited - self.run.earlier_waits

    def has_been_in(self, name: str) -> bool:
        return name == self.queue_name or any(stay.queue_name == name for stay in self.stays)

    def backend_pid(self) -> int:
        return self.run.replica_pid if self.run.replica else self.client.pid

    def queue_time(self, now: float) -> float:
        return self.waited + (now - self.since if self.state == WAITING else 0.0)

    def execution_time(self, now: float) -> float:
        return self.run.seconds + (now - self.since if self.state == RUNNING else 0.0)

    def set_purity(self, purity: int) -> None:
        self.purity = purity

    def set_estimates(self, estimated: dict[str, float] | None, table: str = "") -> None:
        self.estimated, self.run.scanned_table = estimated, table

    def set_verdict(self, verdict: Verdict | None) -> None:
        self.verdict = verdict

    def set_fired(self, fired: tuple[str, ...]) -> None:
        self.fired = fired

    def assign(self, route: Route, priority: float) -> None:
        if self.fired and route.queue is not self.route.queue:
            self.fired = ()
        self.route, self.priority = route, priority
        tenant = self.statement.tags.get(route.queue.fair_by) if route.queue.fair_by else None
        self.account = f"{self.user}\0{tenant[:MAX_TENANT]}" if tenant else self.user
        self.service_class = route.queue.service_class

    def set_route(self, route: Route) -> None:
        """Another route to the same queue."""
        self.route = route

    def count_in(self, queue: QueueState) -> None:
        self.service_class = queue.service_class

    def reprioritize(self, priority: float) -> None:
        self.priority, self.reprioritized = priority, True

    def review_at(self, due: float) -> None:
        self.due = due

    def review_by(self, due: float) -> None:
        self.due = min(self.due, due)
