"""What has happened: finished queries and rule actions, for the log, the store and the console."""

from collections import deque
from collections.abc import Callable
from typing import Final

from pgwlm.sql.masking import mask_passwords
from pgwlm.wlm.query import COMPLETED, REFUSED, Query
from pgwlm.wlm.query_ids import QueryIds
from pgwlm.wlm.totals import Totals

KEPT_PER_SECOND: Final = 1000  # past this, ordinary statements are counted and not kept
NOTABLE_SECONDS: Final = 0.1
MAX_BACKLOG: Final = 50_000
MAX_KEPT_TEXT: Final = 8192
RECENT_ACTIONS: Final = 20  # of each rule and action, so that a frequent one pushes out no other
_LONGEST_NOTE: Final = 320


class RuleEvent:
    """One rule firing. `action` is what was done, in the words of STL_WLM_RULE_ACTION."""

    def __init__(
        self,
        query: Query,
        rule: str,
        values: dict[str, float],
        observed: bool,
        now: float,
        notify: bool | None = None,
    ) -> None:
        self.query = query
        self.queue_name = query.queue_name
        self.service_class = query.service_class
        self.rule = rule
        self.action = ""
        self.values = values
        self.at = now
        self.action_value = ""  # the new priority, if one was set
        self.observed = observed  # nothing was done; `action` is what would have been
        self.note = ""
        self.notify = notify  # as in its rule

    def measurements(self) -> str:
        return ", ".join(
            [f"{name} = {value:.3f}".rstrip("0").rstrip(".") for name, value in self.values.items()]
        )


class Journal:
    def __init__(self) -> None:
        self.recording = False
        self.on_refusal: Callable[[Query], None] | None = None  # by a queue's limit, not a rule
        self.listeners: list[Callable[[RuleEvent], None]] = []
        self.totals = Totals()
        self.recent_actions: dict[RuleEvent, None] = {}  # oldest first
        self.latest_actions: dict[tuple[str, str, str], deque[RuleEvent]] = {}
        self.action_counts: dict[tuple[str, str, str], int] = {}  # by queue, rule and action
        self.let_through: dict[tuple[str, str], int] = {}  # see `observed`
        self.skipped = 0  # ordinary statements left out by sampling
        self.lost = 0  # records that found the backlog full
        self.ids = QueryIds()
        self._finished: list[Query] = []
        self._actions: list[RuleEvent] = []
        self._second_ends = 0.0
        self._kept_this_second = 0

    def start_recording(self) -> None:
        """For whoever takes the backlog."""
        self.recording = True

    def number(self, query: Query) -> int:
        """The query's id. Only queries that someone may see use one up."""
        return self.ids.number(query)

    def finished(self, query: Query, now: float) -> None:
        if (
            query.outcome == REFUSED
            and self.on_refusal
            and query.verdict
            and not query.verdict.rule
        ):
            self.on_refusal(query)
        if not self.recording:
            return
        if now >= self._second_ends:
            self._second_ends = now + 1.0
            self._kept_this_second = 0
        self._kept_this_second += 1
        tally = self.totals.add(query, now)
        is_example = tally.statements == 1
        if self._kept_this_second > KEPT_PER_SECOND and not (is_example or _notable(query)):
            self.skipped += 1
            return
        self.number(query)
        query.text = query.text[:MAX_KEPT_TEXT]
        tally.consider(query)
        if len(self._finished) >= MAX_BACKLOG:
            self.lost += 1
        else:
            self._finished.append(query)

    def would_refuse(self, query: Query, limit: str, message: str, now: float) -> None:
        """In an observed queue, a refusal is only recorded, as a rule with the limit's name."""
        event = RuleEvent(query, limit, {}, True, now)
        self.rule_fired(event, "abort", mask_passwords(message[:_LONGEST_NOTE]))

    def rule_fired(self, event: RuleEvent, action: str, note: str = "") -> None:
        event.action, event.note = action, note
        self.number(event.query)
        key = (event.queue_name, event.rule, event.action.partition("(")[0])
        self.action_counts[key] = self.action_counts.get(key, 0) + 1
        alike = self.latest_actions.setdefault(key, deque())
        alike.append(event)
        self.recent_actions[event] = None
        if len(alike) > RECENT_ACTIONS:
            del self.recent_actions[alike.popleft()]
        if self.recording:
            if len(self._actions) < MAX_BACKLOG:
                self._actions.append(event)
            else:
                self.lost += 1
        for listener in self.listeners:
            listener(event)

    def observed(self, queue_name: str, what: str) -> None:
        """Count something that a queue would have done, and that is too common to log each time."""
        key = (queue_name, what)
        self.let_through[key] = self.let_through.get(key, 0) + 1

    def take_let_through(self) -> dict[tuple[str, str], int]:
        counts, self.let_through = self.let_through, {}
        return counts

    def take_backlog(self) -> tuple[list[Query], list[RuleEvent]]:
        backlog = self._finished, self._actions
        self._finished, self._actions = [], []
        return backlog


def _notable(query: Query) -> bool:
    return (
        query.id != 0
        or query.waited > 0
        or query.run.seconds > NOTABLE_SECONDS
        or query.outcome != COMPLETED
    )
