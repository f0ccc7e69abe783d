"""Proposes a policy for a history: a queue for each class of work, with slots found by trial."""

import math
from typing import Final

from pgwlm.policy.durations import duration
from pgwlm.policy.settings import Settings
from pgwlm.wlm.queues.router import Router
from pgwlm.wlm.queues.selectors import Identity
from pgwlm.wlm.tuning.classes import (
    INTERACTIVE,
    LOADS,
    OTHER,
    REPORTS,
    find_classes,
    long_seconds,
)
from pgwlm.wlm.tuning.comparison import by_queue, figures
from pgwlm.wlm.tuning.draft import QueueDraft, as_policy
from pgwlm.wlm.tuning.guard_rails import guard_rails
from pgwlm.wlm.tuning.history import History, Record, Server, percentile
from pgwlm.wlm.tuning.simulator import Progress, simulate

TRIAL_STATEMENTS: Final = 50_000  # a longer history is tried on each queue's busiest stretch
_SLOTS: Final = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_WORTHWHILE: Final = 0.03  # the least gain for which slots change
_PATIENCE: Final = 2  # sizes tried in one direction without a gain
_INTERACTIVE_SLOTS_PER_CORE: Final = 4
_PURPOSES: Final = {
    INTERACTIVE: "Senders whose statements are nearly all quick.",
    REPORTS: "Senders whose time goes to long reads.",
    LOADS: "Senders whose time goes to long writes.",
    OTHER: "The default queue: new senders, and those whose work is mixed or can't be told apart.",
}


def suggest(history: History, server: Server, progress: Progress) -> list[QueueDraft]:
    """The records must have their demand."""
    long = long_seconds(history.records)
    classes = find_classes(history.records, long)
    classes[OTHER] = []
    queues = [QueueDraft(name, terms, _rung(server.cores)) for name, terms in classes.items()]
    members = _members(history.records, queues)
    for queue in queues:
        own = members[queue.name]
        queue.about = [_PURPOSES[queue.name] + _describe(own, long)]
        hop_to = ""
        if queue.name == INTERACTIVE:
            hop_to = REPORTS if REPORTS in classes else OTHER
            # A brief wait for a commit or a disk looks like work in the history, so a trial
            # would find too few slots enough.
            queue.slots = _rung(max(_INTERACTIVE_SLOTS_PER_CORE * server.cores, _at_once(own)))
        queue.rules = guard_rails(own or history.records, history.seconds, hop_to)
    # The heaviest first, as its slots matter most to the others.
    for queue in sorted(queues, key=lambda each: -_work(members[each.name])):
        if members[queue.name]:
            stretch = _busiest_stretch(history, members[queue.name])
            _Trials(queue, queues, stretch, server, progress).settle()
        else:
            queue.about_slots = ["About one for each core, as there is no history to go by."]
    return queues


class _Trials:
    """Tries sizes for one queue, and judges each by what happens in all queues."""

    def __init__(
        self,
        queue: QueueDraft,
        queues: list[QueueDraft],
        history: History,
        server: Server,
        progress: Progress,
    ) -> None:
        self._queue = queue
        self._queues = queues
        self._history = history
        self._server = server
        self._progress = progress
        self._findings: dict[int, str] = {}

    def settle(self) -> None:
        queue = self._queue
        start = best = _SLOTS.index(queue.slots)
        least = self._cost(queue.slots)
        for step in (1,) if queue.name == INTERACTIVE else (1, -1):
            rung = start + step
            while 0 <= rung < len(_SLOTS) and abs(rung - best) <= _PATIENCE:
                cost = self._cost(_SLOTS[rung])
                if cost < least - _WORTHWHILE:
                    best, least = rung, cost
                rung += step
        queue.slots = _SLOTS[best]
        queue.about_slots = ["Mean response times, simulated with this many slots here:"]
        queue.about_slots += [
            f"  {slots}: {finding}" for slots, finding in sorted(self._findings.items())
        ]

    def _cost(self, slots: int) -> float:
        """A sum of logarithms, so that a queue of quick statements counts as much as any.

        Long work counts double: throughput that the model overrates is lost for good.
        """
        self._queue.slots = slots
        policy = as_policy(self._queues)
        replay = simulate(self._history, self._server, policy, Settings(), self._progress)
        cost = 0.0
        means: list[str] = []
        for name, members in by_queue(replay, policy).items():
            if not members:
                continue
            found = figures(replay, members)
            means.append(f"{name} {duration(found.response_mean)}")
            late = found.sent_late_mean + 1e-4
            if name in (INTERACTIVE, OTHER):
                cost += math.log(found.response_p95 + late) / 2
                cost += math.log(found.response_mean + late) / 2
            else:
                cost += 2 * math.log(found.response_mean + late)
        self._findings[slots] = ", ".join(means)
        return cost


def _members(records: list[Record], queues: list[QueueDraft]) -> dict[str, list[Record]]:
    router = Router(as_policy(queues))
    members: dict[str, list[Record]] = {queue.name: [] for queue in queues}
    for record in records:
        sender = record.sender
        label = sender.settings.get("query_group", "")
        who = Identity(sender.roles, False, sender.database, sender.application_name, label)
        members[router.route(who, record.statement, b"").queue.name].append(record)
    return members


def _describe(records: list[Record], long: float) -> str:
    if not records:
        return " Nothing in the history comes here."
    seconds = sorted([record.work + record.rest for record in records])
    slow = len([each for each in seconds if each >= long])
    return (
        f" {len(records):,} statements, of which {slow:,} need {duration(long)} or more."
        f" On one idle core the median needs {duration(percentile(seconds, 50))}."
    )


def _work(records: list[Record]) -> float:
    return sum([record.work for record in records])


def _rung(slots: int) -> int:
    return min([each for each in _SLOTS if each >= slots], default=_SLOTS[-1])


def _at_once(records: list[Record]) -> int:
    """How many were running, itself included, when nearly any one of them arrived."""
    ends = sorted([record.ended_at for record in records])
    ended = 0
    crowds: list[float] = []
    for index, record in enumerate(records):
        while ended < index and ends[ended] <= record.arrived_at:
            ended += 1
        crowds.append(float(index + 1 - ended))
    return int(percentile(sorted(crowds), 95)) if crowds else 0


def _busiest_stretch(history: History, own: list[Record]) -> History:
    records = history.records
    if len(records) <= TRIAL_STATEMENTS:
        return history
    wanted = set(own)
    stretches = [
        records[start : start + TRIAL_STATEMENTS]
        for start in range(0, len(records) - TRIAL_STATEMENTS // 2, TRIAL_STATEMENTS // 2)
    ]
    demands = [sum([each.work + each.rest for each in s if each in wanted]) for s in stretches]
    return History(stretches[demands.index(max(demands))])
