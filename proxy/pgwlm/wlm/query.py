"""A client, and one of its statements on its way through workload management."""

from typing import TYPE_CHECKING, Final
from zlib import crc32

from mypy_extensions import mypyc_attr

from pgwlm.sql.statement import UNRESOLVED, Statement

if TYPE_CHECKING:
    from pgwlm.wlm.journal import RuleEvent
    from pgwlm.wlm.line import Place
    from pgwlm.wlm.predictor import Profile
    from pgwlm.wlm.queue import QueueState
    from pgwlm.wlm.router import Route, Routes
    from pgwlm.wlm.rules import RuleSet

NEVER: Final = 1e18
NO_MARK: Final = 1 << 60
COST_UNASKED: Final = -1.0
SETTLING_SECONDS: Final = 0.03  # what only a long wait needs is put off for this long

NEW: Final = 0
WAITING: Final = 1
RUNNING: Final = 2
PARKED: Final = 3  # an open cursor or portal between two fetches
DONE: Final = 4

SUPERUSER_CLASS: Final = 5
SHORT_LANE_CLASS: Final = 14

OUTCOMES: Final = ("completed", "failed", "cancelled", "aborted", "refused", "disconnected")
COMPLETED: Final = 0
FAILED: Final = 1  # by an error of its own
CANCELLED: Final = 2  # by its client or an operator
ABORTED: Final = 3  # by a rule or the WLM timeout
REFUSED: Final = 4  # by its queue, before it ran
DISCONNECTED: Final = 5


class Verdict:
    """An error that WLM gives a client in place of a result."""

    def __init__(
        self, outcome: int, sqlstate: str, message: str, detail: str = "", hint: str = ""
    ) -> None:
        self.outcome = outcome
        self.sqlstate = sqlstate
        self.message = message
        self.detail = detail
        self.hint = hint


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
        """Find the waiting query's plan cost for `WorkloadManager.costed`. False if it can't be.

        It is asked again until then.
        """
        return False

    def wake(self) -> None:
        """The query has waited for SETTLING_SECONDS, or longer."""

    def terminate(self, verdict: Verdict) -> None:
        """End the connection."""
        raise NotImplementedError

    def notify(self, message: str) -> None:
        """Tell the client something, without disturbing it."""

    def stalled_since(self) -> float:
        """Since when the running query has waited on its own client, or NEVER."""
        return NEVER


class Client:
    """One connection, as routing and monitoring see it."""

    def __init__(self, owner: Owner, pid: int, user: str, database: str, address: str) -> None:
        self.owner = owner
        self.pid = pid
        self.user = user
        self.database = database
        self.database_key = crc32(database.encode(errors="replace"))
        self.address = address
        self.application_name = ""
        self.superuser = False
        self.login_roles: frozenset[str] = frozenset()  # serves until the directory's next update
        self.settings: dict[str, str] = {}  # the WLM settings that are set, by their client names
        self.priority = 0.0  # from change_session_priority; 0 for none
        self.in_transaction = False
        self.query: Query | None = None  # its current statement, or its last
        self.routes: Routes | None = None  # cleared when anything that they depend on changes
        self.counted_in: QueueState | None = None  # whose max_connections it counts against
        self.mid_work = False  # it has written in its transaction, or is part-way through a cursor
        self.kept: QueueState | None = None  # where it keeps a slot between two statements
        self.kept_until = 0.0
        self.kept_in_a_row = 0


class Stay:
    """An earlier stretch of a query in one service class, ended by a hop."""

    def __init__(self, query: "Query", left_at: float, restarted: bool) -> None:
        self.queue_name = query.queue_name
        self.service_class = query.service_class
        self.slot_count = query.slot_count
        self.entered_at = query.entered_at
        self.started_at = query.started_at
        self.left_at = left_at
        self.restarted = restarted


class Query:
    """Times are seconds on the monotonic clock."""

    def __init__(self, client: Client, statement: Statement, text: bytes, now: float) -> None:
        self.client = client
        self.statement = statement
        self.text = text  # as sent: unmasked, in the client's encoding
        self.encoding = "utf-8"  # Python's name for it
        self.user = client.user
        self.application_name = client.application_name
        self.settings = client.settings  # with what its own SETs add, and its tags once routed
        self.untagged: dict[str, str] | None = None  # `settings` before the tags
        self.id = 0  # see `Journal.number`
        self.state = NEW
        self.outcome = COMPLETED
        self.verdict: Verdict | None = (
            None  # the last one passed on it; see `outcome` for its effect
        )
        self.purity = UNRESOLVED

        self.queue_name = ""
        self.service_class = 0  # SHORT_LANE_CLASS while it runs in the short lane
        self.reason = ""  # why it is in that queue
        self.slot_count = 1
        self.priority = 1.0
        self.reprioritized = False  # by an operator or a rule, so routing it again keeps that
        self.memory = 0  # its budget in bytes, or 0 for none
        self.would_wait = False  # in observe mode: its queue was full
        self.served_by = ""  # "replica" or "cache", if not its own backend
        self.replica = ""  # that replica's URL
        self.replica_pid = 0

        self.arrived_at = now
        self.entered_at = now  # its current service class
        self.started_at = 0.0  # in that class; 0 until then
        self.ended_at = 0.0
        self.since = now  # the last change of state
        self.waited = 0.0  # up to `since`
        self.last_wait = 0.0  # the part of that since it was last submitted, as for a fetch
        self.ran = 0.0  # up to `since`
        self.stays: list[Stay] | None = None
        self.attempt = 0  # rises when it is restarted or resumed, so that old samples miss it

        self.rows = 0
        self.bytes = 0
        self.columns = 0
        self.measured: dict[str, float] | None = None  # the latest sample, by metric name
        self.peaks: dict[str, float] | None = None  # the highest value of each
        self.measured_at = 0.0
        self.estimated: dict[str, float] | None = None  # from the plan
        self.blocked_by: tuple[int, ...] = ()

        self.route: Route | None = None
        self.home: QueueState | None = None
        self.left_queues: tuple[str, ...] = ()
        self.moving_to: QueueState | None = None  # a hop that waits for room or for its cancel
        self.holder: QueueState | None = None  # where its slots are counted
        self.held = 0
        self.held_memory = 0
        self.counts_for_user = False
        self.place: Place | None = None
        self.shortcut: Place | None = None
        self.urgent = False
        self.hurried = False  # its client has left, so it goes to the very front
        self.supervised = False  # it is watched by rules, but takes no slot
        self.over_limit = False  # admitted because it holds a lock that a running query needs
        self.lent = False
        self.noticed = False
        self.profile: Profile | None = None
        self.load = -1  # hundredths of a core charged to automatic WLM; -1 if it isn't counted
        self.predicted = 0.0  # seconds; 0 where nothing needed a prediction
        self.wants_plan = False
        self.cost = COST_UNASKED  # its plan's; 0 if that couldn't be had
        self.passed = False  # it runs in its automatic queue, let past the line as short
        self.guessed = False  # it is past the line on a prediction that is unproven
        self.without_workers = False  # others wait for the cores that its workers would take
        self.may_restart = False  # so it has to be known whether it is a plain read
        self.on_trust = False  # it passed waiters without that being looked into
        self.yielded = False  # it has been restarted for a higher priority
        self.overran = False  # it was let past the line as short, and wasn't
        self.adjustments = 0  # times its priority has been multiplied

        self.rules: RuleSet | None = None
        self.fired: tuple[str, ...] = ()
        self.preparing = False  # it has its slot, but the proxy is still asking the server things
        self.unsent = False  # it has its slot, and its owner has yet to hear of that
        self.stopping = False
        self.unsettled: RuleEvent | None = None  # fired, but the statement may yet finish first
        self.due = NEVER  # the next time at which something may have to be done
        self.row_mark = NO_MARK  # rules are checked again once `rows` passes this
        self.byte_mark = NO_MARK

    def backend_pid(self) -> int:
        return self.replica_pid if self.replica else self.client.pid

    def queue_time(self, now: float) -> float:
        return self.waited + (now - self.since if self.state == WAITING else 0.0)

    def execution_time(self, now: float) -> float:
        return self.ran + (now - self.since if self.state == RUNNING else 0.0)
