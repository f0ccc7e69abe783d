"""What is done about a query when a rule holds or its time is up."""

from typing import Final

from pgwlm.policy.model import Rule
from pgwlm.policy.settings import Settings
from pgwlm.sql.masking import mask_passwords
from pgwlm.sql.statement import USER_FUNCTION
from pgwlm.wire.messages import QUERY_CANCELED
from pgwlm.wlm.journal import Journal, RuleEvent
from pgwlm.wlm.priority import priority_name
from pgwlm.wlm.query import (
    ABORTED,
    NEVER,
    NO_MARK,
    REFUSED,
    RUNNING,
    SETTLING_SECONDS,
    WAITING,
    Query,
    Verdict,
)
from pgwlm.wlm.queue import QueueState
from pgwlm.wlm.rules import Watch, metric_value
from pgwlm.wlm.scheduler import Scheduler

_MAX_RANKED: Final = 200  # in a longer queue, a notice gives the queue's length as the position
_LONGEST_NOTE: Final = 320
_NEVER_CANCELLED: Final = "no queue to hop to, and its kind is never cancelled"


class Enforcer:
    def __init__(self, scheduler: Scheduler, journal: Journal, settings: Settings) -> None:
        self.settings = settings
        self.queues: dict[str, QueueState] = {}
        self.sample_lifetime = 2.0
        self._scheduler = scheduler
        self._journal = journal

    def review(self, query: Query, now: float) -> None:
        """Do whatever is due for a waiting or running query, and note when to look again."""
        if query.preparing:
            return
        if not query.stopping:
            self.apply_rules(query, now)
        rules = query.rules
        if query.stopping or rules is None or query.state not in (WAITING, RUNNING):
            query.due = NEVER
            query.row_mark = query.byte_mark = NO_MARK
            return
        rules.set_marks(query, now)
        if query.state == WAITING:
            self._mind_wait(query, now)
        elif query.holder is self._scheduler.lane:
            self._mind_lane(query, now)

    def before_start(self, query: Query, now: float) -> None:
        """Apply the rules that hold from the first instant, so that no statement outruns them."""
        rules = None
        while query.state == RUNNING and not query.stopping and query.rules is not rules:
            rules = query.rules
            if rules is not None and rules.may_stop_at_start:
                self.apply_rules(query, now)

    def apply_rules(self, query: Query, now: float) -> None:
        """The most severe rule that holds acts. The others are recorded as outranked."""
        rules, home = query.rules, query.home
        if rules is None or home is None:
            return
        fresh_since = now - self.sample_lifetime
        holding = rules.holding(query, now, fresh_since)
        if query.state == WAITING:
            holding = [watch for watch in holding if watch.rule.action != "hop"]
        winner: tuple[Watch, RuleEvent] | None = None
        for watch in holding:
            rule = watch.rule
            query.fired += (watch.name,)
            values = {name: metric_value(name, query, now, fresh_since) for name in watch.metrics}
            event = RuleEvent(query, watch.name, rule.action, values, now)
            excuse = _excuse(rule, query)
            if excuse:
                self._record(event, "none", excuse)
            elif rule.observe or home.observe:
                self._observe(query, rule, event)
            elif winner is not None:
                self._record(event, "none", f'outranked by rule "{winner[0].name}"')
            else:
                winner = (watch, event)
        if winner is not None:
            self._act(query, winner[0].rule, winner[1], now)

    def unless_observed(
        self, query: Query, limit: str, refusal: Verdict, now: float
    ) -> Verdict | None:
        """In an observed queue, a refusal is only recorded, as a rule with the limit's name."""
        if query.home is None or not query.home.observe:
            return refusal
        event = RuleEvent(query, limit, "abort", {}, now)
        event.observed = True
        self._record(event, "abort", mask_passwords(refusal.message[:_LONGEST_NOTE]))
        return None

    def stop(self, query: Query, verdict: Verdict) -> None:
        query.stopping = True
        query.verdict = verdict
        if not query.unsent:
            query.client.owner.stop(query, verdict)

    def hop(self, query: Query, target: QueueState, now: float) -> str:
        """Move a running query. Returns how, in the words of the rule log."""
        if query.supervised or self._scheduler.has_room(target, query, now) or target.observe:
            self._scheduler.move(query, target, now)
            return "hop(reassign)"
        if query.moving_to is not None:
            query.moving_to.incoming.pop(query, None)
        query.moving_to = target
        if self._restart(query):
            return "hop(restart)"
        target.incoming[query] = None
        return "hop(pending)"

    def settle(self, query: Query, took_effect: bool) -> None:
        """Record the rule that cancelled a query, now that the server has had its say."""
        event = query.unsettled
        if event is not None:
            query.unsettled = None
            if took_effect:
                self._record(event, event.action, event.note)
            else:
                self._record(event, "none", "came too late: the statement had ended")

    def set_priority(self, query: Query, priority: float, now: float) -> None:
        query.priority = priority
        query.reprioritized = True
        query.due = min(query.due, now)  # a rule may be about priority
        if query.state == WAITING and query.home is not None:
            self._scheduler.reorder(query)
            self._scheduler.dispatch(query.home, now)

    def _restart(self, query: Query) -> bool:
        query.stopping = query.unsent or query.client.owner.restart(query)
        return query.stopping

    def _observe(self, query: Query, rule: Rule, event: RuleEvent) -> None:
        event.observed = True
        if rule.value is not None:
            event.action_value = priority_name(rule.value)
        if rule.action not in ("hop", "timeout"):
            self._record(event, rule.action)
            return
        target = self._hop_target(query, rule)
        if target is not None:
            self._record(event, "hop", f'to queue "{target.name}"')
        elif rule.action == "hop" and _spared(rule, query):
            self._record(event, "none", _NEVER_CANCELLED)
        else:
            self._record(event, "abort")

    def _act(self, query: Query, rule: Rule, event: RuleEvent, now: float) -> None:
        if rule.action == "log":
            self._record(event, "log")
        elif rule.action == "change_query_priority":
            assert rule.value is not None
            event.action_value = priority_name(rule.value)
            self._record(event, rule.action)
            self.set_priority(query, rule.value, now)
        elif rule.action == "abort":
            self._abort(query, event, f'abort action of Query Monitoring Rule "{rule.rule_name}"')
        else:
            self._hop_or_cancel(query, rule, event, now)

    def _hop_or_cancel(self, query: Query, rule: Rule, event: RuleEvent, now: float) -> None:
        target = self._hop_target(query, rule)
        if target is not None:
            event.note = f'to queue "{target.name}"'
            event.action = self.hop(query, target, now)
            if query.stopping:
                query.unsettled = event
            else:
                self._record(event, event.action, event.note)
        elif rule.action == "timeout":
            self._abort(query, event, f'timeout "{rule.rule_name}"')
        elif _spared(rule, query):
            self._record(event, "none", _NEVER_CANCELLED)
        else:
            event.note = "no queue to hop to"
            cause = f'hop action of Query Monitoring Rule "{rule.rule_name}"'
            self._abort(query, event, cause, ": ran out of wlm queues for restart")

    def _hop_target(self, query: Query, rule: Rule) -> QueueState | None:
        statement = query.statement
        if rule.action == "timeout" and (
            not statement.read or statement.kind == "copy_to" or query.purity == USER_FUNCTION
        ):
            return None
        if rule.hop_to is not None:
            names = [rule.hop_to]
        elif query.route is not None and query.route.routes is not None:
            matching = query.route.routes.matching(statement, query.text, query.encoding)
            order = list(self.queues)
            later = order[order.index(query.queue_name) :] if query.queue_name in order else order
            names = [route.queue_name for route in matching if route.queue_name in later]
        else:
            names = []
        for name in names:
            if name != query.queue_name and name not in query.left_queues and name in self.queues:
                return self.queues[name]
        return None

    def _abort(self, query: Query, event: RuleEvent, cause: str, suffix: str = "") -> None:
        verdict = Verdict(
            ABORTED,
            QUERY_CANCELED,
            f"Query ({self._journal.number(query)}) cancelled by WLM {cause}"
            f' in queue "{query.queue_name}"{suffix}.',
            f"Measured {event.measurements()}.",
        )
        if query.state in (WAITING, RUNNING):
            event.action = "abort"
            query.unsettled = event
            self.stop(query, verdict)
        else:  # its client is idle in a transaction, so there is no statement to cancel
            self._record(event, "abort", "connection terminated")
            query.client.owner.terminate(verdict)

    def _record(self, event: RuleEvent, action: str, note: str = "") -> None:
        event.action = action
        event.note = note
        self._journal.rule_fired(event)

    def _mind_wait(self, query: Query, now: float) -> None:
        home = query.home
        assert home is not None
        if home.config.max_queue_time > 0:
            # A cursor's earlier fetches have had their turn, so only this wait counts for it.
            deadline = query.since + home.config.max_queue_time - (0 if query.ran else query.waited)
            if now >= deadline:
                message = (
                    f"Query ({self._journal.number(query)}) cancelled by WLM after waiting"
                    f' "max_queue_time" in queue "{home.name}".'
                )
                detail = f"Measured query_queue_time = {query.queue_time(now):.3f}."
                self.stop(query, Verdict(REFUSED, QUERY_CANCELED, message, detail))
                return
            query.due = min(query.due, deadline)
        if query.wants_plan:
            if query.client.owner.explain(query):
                query.due = now
            else:
                self._scheduler.costed(query, 0.0, now)
            if query.state != WAITING:
                return
        if now < query.since + SETTLING_SECONDS:
            query.due = min(query.due, query.since + SETTLING_SECONDS)
        else:
            query.client.owner.wake()
        notice_after = self.settings.wait_notice_after
        if query.noticed or notice_after == 0 or query.state != WAITING:
            return
        if now < query.since + notice_after:
            query.due = min(query.due, query.since + notice_after)
            return
        query.noticed = True
        ranked = home.line.size <= _MAX_RANKED
        position = home.waiters().index(query) + 1 if ranked else home.waiting
        query.client.owner.notify(
            f'pgwlm: query ({self._journal.number(query)}) is waiting in queue "{home.name}",'
            f" position {position} of {home.waiting}"
        )

    def _mind_lane(self, query: Query, now: float) -> None:
        """Send a query that overruns the short lane home. A wrong guess never fails it."""
        scheduler, home = self._scheduler, query.home
        assert home is not None
        ran = query.execution_time(now)
        left = scheduler.short_lane.stay(query) - ran
        if left > 0:
            query.due = min(query.due, now + left)
            return
        scheduler.short_lane.overran(query, ran)
        target = query.moving_to or home
        if self.hop(query, target, now) == "hop(pending)":
            scheduler.move(query, home, now)
            if target is not home:
                self.hop(query, target, now)


def _spared(rule: Rule, query: Query) -> bool:
    return query.statement.spared and not rule.include_maintenance


def _excuse(rule: Rule, query: Query) -> str:
    """Why a rule that holds is not to act, if there is a reason."""
    if query.state not in (WAITING, RUNNING):
        return "" if rule.action in ("log", "abort") else "the connection is idle"
    if rule.action in ("abort", "timeout") and query.state == RUNNING and _spared(rule, query):
        return "COPY FROM, ALTER, ANALYZE and VACUUM are spared"
    if rule.action == "timeout" and query.rows and query.statement.kind in ("select", "declare"):
        return "a read that is returning rows runs on"
    return ""
