"""The past as this proxy's memory holds it, for when schema wlm can't be used."""

import heapq
import time
from collections.abc import AsyncIterator, Iterator
from typing import Final

from pgwlm.control.store.total_rows import cause_rows, delay_row, tally_row
from pgwlm.sql.redaction import kept_message, kept_text
from pgwlm.web.findings import Json
from pgwlm.web.parts import Pacer
from pgwlm.web.past.source import MOST_COSTS, MOST_MINUTES, MOST_RULES, Period
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import OUTCOMES, Query
from pgwlm.wlm.queues.histogram import Histogram
from pgwlm.wlm.ticket import DONE
from pgwlm.wlm.totals import Delay, Minute, QueueTally, Tally, response_time

_TEXT_LENGTH: Final = 4000
_SUMS: Final = ("statements", "failed", "queue_time", "exec_time", "blocked_time", "cpu_time")


class Remembered:
    name = "memory"

    def __init__(self, manager: WorkloadManager, problem: str) -> None:
        self._journal = manager.journal
        self._minutes = list(manager.journal.totals.minutes)
        self._mode = manager.settings.history_text
        self._problem = problem
        self._epoch = time.time() - time.monotonic()
        self._pacer = Pacer()

    async def notes(self, period: Period) -> list[str]:
        return [
            "This is what one proxy holds in memory: up to an hour of totals, the slowest statement"
            " of each kind in each minute, and each rule's last 20 actions."
            f" The stored history reaches back further, but can't be used: {self._problem}"
        ]

    async def steps(self, period: Period) -> list[Json]:
        groups: dict[tuple[str, float], list[QueueTally]] = {}
        for minute in self._during(period):
            for queue in minute.queues.values():
                groups.setdefault((queue.name, _step_of(minute, period)), []).append(queue)
        rows = []
        for (name, start), queues in groups.items():
            await self._pacer.breathe()
            held = [delay for each in queues for delay in each.delays.values()]
            rows.append({
                "queue_name": name,
                "time": start,
                "statements": sum(each.statements for each in queues),
                "failed": sum(each.failed for each in queues),
                "wait_p95": 1e6 * max(each.waits.quantile(0.95) or 0 for each in queues),
                "run_p95": 1e6 * max(each.runs.quantile(0.95) or 0 for each in queues),
                "held_up": sum(each.held_up for each in held),
                "held_up_time": 1e6 * sum(each.lost for each in held),
            })  # fmt: skip
        return rows

    async def spreads(self, period: Period, of: str) -> list[Json]:
        merged: dict[str, Histogram] = {}
        for minute in self._during(period):
            await self._pacer.breathe()
            for queue in minute.queues.values():
                for bucket in (queue.waits if of == "wait" else queue.runs).buckets():
                    merged.setdefault(queue.name, Histogram()).add_to(*bucket)
        rows = []
        for name, histogram in merged.items():
            buckets, counts, sums = zip(*histogram.buckets(), strict=True)
            micros = [1e6 * each for each in sums]
            rows.append({"queue_name": name, "buckets": buckets, "counts": counts, "sums": micros})
        return rows

    async def delays(self, period: Period) -> list[Json]:
        rows = []
        for minute, culprit, delay in list(self._delays(period)):
            await self._pacer.breathe()
            rows.append(delay_row(culprit, delay) | {"time": _step_of(minute, period)})
        return rows

    async def worst_minutes(self, period: Period, culprits: list[str]) -> list[Json]:
        delays = [delay for _, culprit, delay in self._delays(period) if culprit in culprits]
        rows = []
        for delay in heapq.nlargest(MOST_MINUTES, delays, lambda each: each.lost):
            await self._pacer.breathe()
            causes = cause_rows(delay.causes, self._mode)
            rows.append({"causes": causes, "example": delay.example.id})
        return rows

    async def costs(self, period: Period) -> tuple[list[Json], list[Json]]:
        fingerprints: dict[object, Json] = {}
        users: dict[object, Json] = {}
        async for tally in self._tallies(period):
            row = tally_row(tally)
            for totals, key in ((fingerprints, tally.fingerprint), (users, tally.user)):
                total = totals.setdefault(key, row | dict.fromkeys(_SUMS, 0))
                for name in _SUMS:
                    total[name] += row[name]
        return _costliest(fingerprints), _costliest(users)

    async def slowest(self, period: Period, count: int) -> list[int]:
        examples = [tally.example async for tally in self._tallies(period)]
        return [query.id for query in heapq.nlargest(count, examples, response_time)]

    async def rule_actions(self, period: Period) -> list[Json]:
        rows = []
        for (queue, rule, action), latest in self._journal.latest_actions.items():
            events = [e for e in latest if period.since <= self._epoch + e.at < period.until]
            if events:
                rows.append({
                    "queue_name": queue, "rule": rule, "action": action, "count": len(events),
                    "observed": events[-1].observed, "query": events[-1].query.id,
                    "fired_at": self._epoch + events[-1].at,
                })  # fmt: skip
        return sorted(rows, key=lambda row: row["action"] == "log")[:MOST_RULES]

    async def statements(self, ids: list[int]) -> dict[int, Json]:
        rows = {}
        for query in await self._find(set(ids)):
            await self._pacer.breathe()
            rows[query.id] = self._row(query)
        return rows

    async def events(self, query_id: int) -> Json:
        query = (await self._find({query_id}))[0]
        return {
            "causes": cause_rows(query.causes, self._mode) if query.causes else [],
            "hops": [{"queue_name": s.queue_name, "restarted": s.restarted} for s in query.stays],
            "rules": [
                {
                    "rule": event.rule,
                    "action": event.action,
                    "action_value": event.action_value,
                    "observed": event.observed,
                    "note": kept_message(event.note, self._mode),
                    "metrics": event.values,
                }
                for event in self._journal.recent_actions
                if event.query is query
            ],
        }

    def _during(self, period: Period) -> list[Minute]:
        return [each for each in self._minutes if period.since <= each.start < period.until]

    def _delays(self, period: Period) -> Iterator[tuple[Minute, str, Delay]]:
        for minute in self._during(period):
            if queue := minute.queues.get(period.queue or ""):
                yield from ((minute, *each) for each in queue.delays.items())

    async def _tallies(self, period: Period) -> AsyncIterator[Tally]:
        for minute in self._during(period):
            for tally in list(minute.tallies.values()):
                await self._pacer.breathe()
                if (
                    period.queue in (None, tally.queue.name)
                    and period.user in (None, tally.user)
                    and period.fingerprint in (None, tally.fingerprint)
                ):
                    yield tally

    async def _find(self, ids: set[int]) -> list[Query]:
        found = [event.query for event in self._journal.recent_actions if event.query.id in ids]
        for minute in self._minutes:
            await self._pacer.breathe()
            examples = [each.example for each in minute.tallies.values()]
            examples += [each.example for q in minute.queues.values() for each in q.delays.values()]
            found += [query for query in examples if query.id in ids]
        return [query for query in found if query.state == DONE]

    def _row(self, query: Query) -> Json:
        verdict, run = query.verdict, query.run
        error = None
        if verdict is not None and verdict.outcome == query.outcome:
            error = f"{kept_message(verdict.message, self._mode)} {verdict.detail}".strip()
        return {
            "query": query.id,
            "arrived_at": self._epoch + query.arrived_at,
            "user_name": query.user,
            "application_name": query.application_name,
            "database": query.client.database,
            "pid": query.client.told_pid,
            "queue_name": query.queue_name,
            "reason": query.route.reason,
            "outcome": OUTCOMES[query.outcome],
            "queue_time": 1e6 * query.waited,
            "exec_time": 1e6 * run.seconds,
            "returned_rows": run.rows,
            "would_wait": query.would_wait,
            "served_by": run.served_by or None,
            "error": error,
            "fingerprint": query.statement.fingerprint,
            "metrics": run.peaks,
            "querytxt": kept_text(query.text, query.encoding, _TEXT_LENGTH, self._mode),
            "started": run.started_at > 0,
        }


def _step_of(minute: Minute, period: Period) -> float:
    return minute.start - (minute.start - period.since) % period.step


def _costliest(totals: dict[object, Json]) -> list[Json]:
    rows = totals.values()
    return heapq.nlargest(MOST_COSTS, rows, lambda row: row["exec_time"] - row["blocked_time"])
