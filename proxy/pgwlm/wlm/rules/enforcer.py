"""What is done about a query when a rule holds or its time is up."""

from typing import Final

from pgwlm.policy.durations import duration
from pgwlm.policy.model import Rule
from pgwlm.policy.settings import Settings
from pgwlm.sql.classify import classify
from pgwlm.sql.statement import USER_FUNCTION
from pgwlm.wire.messages import QUERY_CANCELED
from pgwlm.wlm.admission.eviction import restart
from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.journal import Journal, RuleEvent
from pgwlm.wlm.query import ABORTED, CANCELLED, REFUSED, SETTLING_SECONDS, Query, Verdict
from pgwlm.wlm.queues.priority import CRITICAL, priority_name, within_bounds
from pgwlm.wlm.queues.queue import SHORT_LANE_CLASS, QueueState
from pgwlm.wlm.queues.rule_set import NEVER, NO_MARK, Watch
from pgwlm.wlm.rules import budgets
from pgwlm.wlm.rules.metrics import holding_rules, metric_value, refuses, set_marks
from pgwlm.wlm.rules.wording import explanation
from pgwlm.wlm.ticket import RUNNING, WAITING, Running

BLOCK_RULE: Final = "block"
_BLOCKED: Final = "\0block"  # among the rules that have fired, where no rule's name can be this
_MAX_RANKED: Final = 200  # in a longer queue, a notice gives the queue's length as the position
_NEVER_CANCELLED: Final = "no queue to hop to, and its kind is never cancelled"


class Enforcer:
    def __init__(self, scheduler: Scheduler, journal: Journal) -> None:
        self.sample_lifetime = self._notice_after = 0.0
        self.blocks: dict[int, str] = {}  # the operator's message, by fingerprint
        self.guessed: frozenset[str] = frozenset()  # sampled metrics that are only estimates here
        self._queues: dict[str, QueueState] = {}
        self._scheduler = scheduler
        self._journal = journal
        # Rules whose cancel is on its way: each one's event, action and note.
        self._unsettled: dict[Query, tuple[RuleEvent, str, str]] = {}

    def configure(self, queues: dict[str, QueueState], settings: Settings) -> None:
        self._queues = queues
        self._notice_after = settings.wait_notice_after
        self.sample_lifetime = max(2.0, 4 * settings.sample_interval)

    def begin(self, query: Query, now: float) -> None:
        """Watch a query that has just started. A rule that already holds can't be outrun."""
        rules, run, target = query.rules, query.run, query.route.hop_to
        if run.seconds == 0.0:
            query.review_at(now + rules.first_check)
            run.set_marks(rules.first_row_mark, rules.first_byte_mark)
        else:
            set_marks(query, now)
        if query.service_class == SHORT_LANE_CLASS:
            query.review_at(now)
        if target is not None:  # a cursor's hop, still pending from an earlier fetch
            self._scheduler.hopping[query] = None
            self._scheduler.dispatch(target, now)
        while run.seconds == 0.0 and not query.stopping:
            if rules.refusals and (query.waited or query.stays):  # since it was last judged
                self.refuse_if_due(query, now)
            if rules.may_stop_at_start and query.verdict is None:
                self.apply_rules(query, now)
            if query.rules is rules:
                break
            rules = query.rules  # it has hopped
        if rules.counts_queries and not query.stopping:
            budgets.charge(query, now)

    def refuse_if_due(self, query: Query, now: float) -> Verdict | None:
        """For a query that has yet to be sent. A refusal becomes its verdict."""
        for watch in query.rules.refusals:
            if query.verdict is None and refuses(watch, query, now):
                event = self._fire(query, watch, watch.rule.observe or query.home.observe, now)
                self._journal.rule_fired(event, "refuse")
                if not event.observed:
                    query.set_verdict(self._verdict(query, watch, event))
        return query.verdict

    def apply_block(self, query: Query, now: float) -> None:
        """If its fingerprint is blocked, that becomes its verdict."""
        statement = query.statement
        fingerprint = statement.fingerprint
        if statement.count > 1 and fingerprint not in self.blocks:  # it may be a pipeline's
            texts = [query.text, *query.client.owner.later_statements()]
            parts = [classify(text).fingerprint for text in texts]
            fingerprint = next((each for each in parts if each in self.blocks), fingerprint)
        hint = self.blocks.get(fingerprint)
        if hint is None or query.stopping or _BLOCKED in query.fired or not statement.needs_slot:
            return
        event = RuleEvent(query, BLOCK_RULE, {}, query.home.observe, now)
        running = query.state == RUNNING
        if event.observed:
            query.set_fired((*query.fired, _BLOCKED))
        else:
            message = (
                f"Query ({self._journal.number(query)}) {'cancelled' if running else 'refused'}"
                " by WLM: an operator has blocked this statement."
            )
            detail = f"Its fingerprint is {fingerprint}."
            outcome = ABORTED if running else REFUSED
            query.set_verdict(Verdict(outcome, QUERY_CANCELED, message, detail, hint, BLOCK_RULE))
        if running and not event.observed:
            self._unsettled[query] = (event, "abort", "")
        else:
            self._journal.rule_fired(event, "abort" if running else "refuse")

    def review(self, query: Query, now: float) -> None:
        """Do whatever is due for a waiting or running query, and note when to look again."""
        running = query.running
        if running is not None and (running.preparing or not running.announced):
            return
        if not query.stopping:
            self.apply_rules(query, now)
        if query.stopping or query.state not in (WAITING, RUNNING):
            query.review_at(NEVER)
            query.run.set_marks(NO_MARK, NO_MARK)
            return
        set_marks(query, now)
        if query.state == WAITING:
            self._review_wait(query, now)
        elif running is not None and query.holder is self._scheduler.lane.queue:
            self._review_lane(query, running, now)

    def apply_rules(self, query: Query, now: float) -> None:
        """The most severe rule that holds acts. The others are recorded as outranked."""
        winner: tuple[Watch, RuleEvent] | None = None
        for watch in holding_rules(query, now, now - self.sample_lifetime):
            rule, excuse = watch.rule, _excuse(watch.rule, query)
            observed = not excuse and (rule.observe or query.home.observe)
            event = self._fire(query, watch, observed, now)
            if excuse:
                self._journal.rule_fired(event, "none", excuse)
            elif observed:
                self._act(query, watch, event, now)
            elif winner is not None:
                self._journal.rule_fired(event, "none", f'outranked by rule "{winner[0].name}"')
            else:
                winner = (watch, event)
        if winner is not None:
            self._act(query, winner[0], winner[1], now)

    def stop(self, query: Query, verdict: Verdict) -> None:
        query.set_verdict(verdict)
        running = query.running
        if running is None or running.announced:  # else its owner hears this in place of the start
            query.client.owner.stop(query, verdict)

    def hop(self, query: Query, running: Running, target: QueueState, now: float) -> str:
        """Returns how the query moves, in the words of the rule log."""
        if query.run.supervised or self._scheduler.has_room(target, query, now) or target.observe:
            self._scheduler.move(query, running, target, now)
            return "hop(reassign)"
        query.set_route(query.route.heading_for(target))
        if restart(query, running):
            return "hop(restart)"
        self._scheduler.hopping[query] = None
        return "hop(pending)"

    def settle(self, query: Query, took_effect: bool) -> None:
        """Record the rule that cancelled a query, now that the server has had its say."""
        if self._unsettled and query in self._unsettled:
            event, action, note = self._unsettled.pop(query)
            if not took_effect:
                action, note = "none", "came too late: the statement had ended"
            self._journal.rule_fired(event, action, note)

    def postpone(self, query: Query) -> None:
        """A fetch has ended ahead of any cancel. The rule gets another chance at the next one."""
        if query.verdict is not None and query.verdict.outcome != CANCELLED:  # by an operator
            query.set_verdict(None)
        if query in self._unsettled:
            rule = self._unsettled.pop(query)[0].rule
            query.set_fired(tuple([name for name in query.fired if name != rule]))

    def set_priority(self, query: Query, priority: float, now: float) -> None:
        query.reprioritize(priority)
        query.review_by(now)  # a rule may be about priority
        self._scheduler.reorder(query, now)

    def adjust_priority(self, query: Query, now: float) -> None:
        """As in Ocient, the priority is multiplied once for each interval that it has run."""
        config = query.home.config
        own_factor, own_time = query.settings.get("adjustfactor"), query.settings.get("adjusttime")
        if query.home.observe or query.run.supervised or query.priority >= CRITICAL:
            return
        factor = float(own_factor) if own_factor else config.priority_adjustment_factor
        interval = float(own_time) if own_time else config.priority_adjustment_time
        steps = int(query.execution_time(now) / max(interval, 0.001)) - query.adjustments
        if factor and interval and steps > 0:
            query.adjustments += steps
            priority = query.priority * min(factor, 1024.0) ** min(steps, 20)
            priority = within_bounds(priority, config, bool(own_factor or own_time))
            self.set_priority(query, priority, now)

    def _fire(self, query: Query, watch: Watch, observed: bool, now: float) -> RuleEvent:
        query.set_fired((*query.fired, watch.name))
        since = now - self.sample_lifetime
        values = {name: metric_value(name, watch, query, now, since) for name in watch.metrics}
        return RuleEvent(query, watch.name, values, observed, now, watch.rule.notify)

    def _act(self, query: Query, watch: Watch, event: RuleEvent, now: float) -> None:
        """An observed rule gets as far as the record of what it would have done."""
        rule, running = watch.rule, query.running
        target = self._hop_target(query, rule) if rule.action in ("hop", "timeout") else None
        if rule.value is not None:
            event.action_value = priority_name(rule.value)
        if rule.action in ("log", "change_query_priority"):
            self._journal.rule_fired(event, rule.action)
            if rule.value is not None and not event.observed:
                self.set_priority(query, rule.value, now)
        elif target is not None and running is not None:
            action = "hop" if event.observed else self.hop(query, running, target, now)
            if action == "hop(restart)":
                self._unsettled[query] = (event, action, f'to queue "{target.name}"')
            else:
                self._journal.rule_fired(event, action, f'to queue "{target.name}"')
        elif rule.action == "hop" and _spared(rule, query):
            self._journal.rule_fired(event, "none", _NEVER_CANCELLED)
        elif event.observed:
            self._journal.rule_fired(event, "abort")
        else:
            self._abort(query, watch, event)

    def _hop_target(self, query: Query, rule: Rule) -> QueueState | None:
        statement, route = query.statement, query.route
        if rule.action == "timeout" and (
            not statement.read or statement.kind == "copy_to" or query.purity == USER_FUNCTION
        ):
            return None
        if rule.hop_to is not None:
            names = [rule.hop_to]
        else:
            matching = route.routes.matching(statement, query.text, query.encoding)
            order = list(self._queues)
            later = order[order.index(query.queue_name) :] if query.queue_name in order else order
            names = [each.queue.name for each in matching if each.queue.name in later]
        for name in names:
            if name in self._queues and not query.has_been_in(name):
                return self._queues[name]
        return None

    def _verdict(self, query: Query, watch: Watch, event: RuleEvent) -> Verdict:
        action, name = watch.rule.action, watch.name
        cause = "timeout" if action == "timeout" else f"{action} action of Query Monitoring Rule"
        ending = ": ran out of wlm queues for restart" if action == "hop" else ""
        message = (
            f'Query ({self._journal.number(query)}) cancelled by WLM {cause} "{name}"'
            f' in queue "{query.queue_name}"{ending}.'
        )
        detail = explanation(watch.rule, event, self.guessed)
        outcome = REFUSED if action == "refuse" else ABORTED
        return Verdict(outcome, QUERY_CANCELED, message, detail, watch.rule.message, name)

    def _abort(self, query: Query, watch: Watch, event: RuleEvent) -> None:
        verdict = self._verdict(query, watch, event)
        if query.state in (WAITING, RUNNING):
            note = "no queue to hop to" if watch.rule.action == "hop" else ""
            self._unsettled[query] = (event, "abort", note)
            self.stop(query, verdict)
        else:  # its client is idle in a transaction, so there is no statement to cancel
            self._journal.rule_fired(event, "abort", "connection terminated")
            query.client.owner.terminate(verdict)

    def _review_wait(self, query: Query, now: float) -> None:
        home, owner = query.home, query.client.owner
        if home.config.max_queue_time > 0:
            # A cursor's earlier fetches have had their turn, so only this wait counts for it.
            earlier = 0.0 if query.run.seconds else query.waited
            if _has_come(query, query.since + home.config.max_queue_time - earlier, now):
                message = (
                    f"Query ({self._journal.number(query)}) cancelled by WLM after waiting"
                    f' "max_queue_time" in queue "{home.name}".'
                )
                waited, limit = query.queue_time(now), home.config.max_queue_time
                detail = (
                    f"The query waited for {duration(waited)}. The limit is {duration(limit)}."
                    f" (query_queue_time = {waited:.3f})"
                )
                self.stop(query, Verdict(REFUSED, QUERY_CANCELED, message, detail))
                return
        if query.state == WAITING and _has_come(query, query.since + SETTLING_SECONDS, now):
            owner.wake()
        if query.noticed or self._notice_after == 0 or query.state != WAITING:
            return
        if _has_come(query, query.since + self._notice_after, now):
            query.noticed = True
            room = self._scheduler.room
            ranked = room.line_of(home).size <= _MAX_RANKED
            position = room.waiters(home).index(query) + 1 if ranked else home.waiting
            owner.notify(
                f'pgwlm: query ({self._journal.number(query)}) is waiting in queue "{home.name}",'
                f" position {position} of {home.waiting}, with {'' if ranked else 'at most '}"
                f"{position - 1} waiting ahead of it and {home.in_use} running"
            )

    def _review_lane(self, query: Query, running: Running, now: float) -> None:
        """Send a query that overruns the short lane home. A wrong guess never fails it."""
        lane, home, ran = self._scheduler.lane, query.home, query.execution_time(now)
        left = lane.stay(query) - ran
        if left > 0:
            query.review_by(now + left)
            return
        lane.overran(query, running, ran)
        target = query.route.hop_to or home
        if self.hop(query, running, target, now) == "hop(pending)":
            self._scheduler.move(query, running, home, now)
            if target is not home:
                self.hop(query, running, target, now)


def _has_come(query: Query, moment: float, now: float) -> bool:
    """If not, the query is reviewed again at that moment."""
    if now < moment:
        query.review_by(moment)
    return now >= moment


def _spared(rule: Rule, query: Query) -> bool:
    return query.statement.spared and not rule.include_maintenance


def _excuse(rule: Rule, query: Query) -> str:
    """Why a rule that holds is not to act, if there is a reason."""
    if query.state not in (WAITING, RUNNING):
        return "" if rule.action in ("log", "abort") else "the connection is idle"
    if rule.action in ("abort", "timeout") and query.state == RUNNING and _spared(rule, query):
        return "COPY FROM, ALTER, ANALYZE and VACUUM are spared"
    returning = query.run.rows > 0 and query.statement.kind in ("select", "declare")
    if rule.action == "timeout" and returning:
        return "a read that is returning rows runs on"
    return ""
