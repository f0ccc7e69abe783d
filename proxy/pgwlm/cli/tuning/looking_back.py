"""Reads the history for `pgwlm report` and `pgwlm why`."""

import asyncio
import os
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC
from pathlib import Path
from typing import Final, TypeVar

from rich.progress import Progress

from pgwlm.cli.tuning.study import Candidate, Study, window, working
from pgwlm.control.connect import FAILURES, cause_of
from pgwlm.control.history import HistoryError, Wanted
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.load import load
from pgwlm.policy.model import Policy, Queue
from pgwlm.policy.settings import Settings
from pgwlm.web.findings import Json
from pgwlm.web.past.report import report
from pgwlm.web.past.source import Period
from pgwlm.web.past.stored import Stored, in_utc, stored
from pgwlm.web.past.story import story
from pgwlm.wlm.tuning import simulator
from pgwlm.wlm.tuning.history import percentile

MOST_REPLAYED: Final = 5000  # statements; `pgwlm simulate` replays any number
_NO_PROXY: Final = Policy((Queue("all", query_concurrency=None),), "all")
_UNSAMPLED: Final = Settings(sample_interval=86_400.0)  # nothing here would act on a sample

T = TypeVar("T")


def read_report(
    config: Path | None, flags: dict[str, str | None], since: str, until: str | None
) -> Json:
    async def read(source: Stored) -> tuple[Json, tuple[float, float]]:
        found = await report(source, period)
        return found, await _stretch(source, period, found)

    with working() as bars:
        base = Candidate("", *load(config, flags, os.environ))
        wanted = window(since, until, [])
        ends = (each.replace(tzinfo=UTC).timestamp() for each in (wanted.since, wanted.until))
        period = Period.around(*ends)
        found, stretch = _read(base.settings, read)
        return found | {"savings": _savings(base, *stretch, bars) if found["queues"] else None}


def read_story(config: Path | None, flags: dict[str, str | None], query_id: int) -> Json:
    async def read(source: Stored) -> Json:
        if (found := await story(source, query_id)) is not None:
            return found
        if (live := await source.live_state(query_id)) is not None:
            doing = "waiting" if live["state"] == "QueuedWaiting" else "running"
            raise HistoryError(
                f'query {query_id} is still {doing} in queue "{live["queue_name"]}".'
                " `pgwlm status` shows what is in its way."
            )
        raise HistoryError(
            f"the history has no query {query_id}. A statement is stored about a second after it"
            " ends, and kept for history_days."
        )

    with working():
        return _read(load(config, flags, os.environ)[0], read)


def _read(settings: Settings, read: Callable[[Stored], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with stored(settings.upstream) as source:
            return await read(source)

    if not settings.upstream:
        raise ConfigError("no history to read: give --upstream, or set PGWLM_UPSTREAM")
    try:
        return asyncio.run(connected())
    except FAILURES as failure:
        raise ConfigError(f"can't read the history: {cause_of(failure)}") from None


async def _stretch(source: Stored, period: Period, found: Json) -> tuple[float, float]:
    """The whole period if it is small, and else from the step in which most time was lost."""
    since = period.since
    if sum(queue["statements"] for queue in found["queues"]) > MOST_REPLAYED:
        weights: defaultdict[float, float] = defaultdict(float)
        for queue in found["queues"]:
            for time, ended, _, _, lost in queue["points"]:
                weights[time] += ended + MOST_REPLAYED * lost
        since = max(weights, key=weights.__getitem__)
    return since, min(period.until, await source.nth_arrival(since, MOST_REPLAYED) or period.until)


def _savings(base: Candidate, since: float, until: float, bars: Progress) -> Json | None:
    """Each queue's response times as they were, and as they would have been with no limits."""
    try:
        study = Study(base, Wanted(in_utc(since), in_utc(until), (), False), bars)
    except HistoryError:  # all of them arrived earlier, or were answered by the cache
        return None
    history = study.history
    progress = study.counter("Replaying", len(history.records))
    without = simulator.simulate(history, study.server, _NO_PROXY, _UNSAMPLED, progress).responses
    recorded = simulator.as_recorded(history).responses
    members: dict[str, list[int]] = {}
    for index, record in enumerate(history.records):
        members.setdefault(record.queue_name, []).append(index)

    def figures(responses: list[float], indexes: list[int]) -> Json:
        own = sorted(responses[index] for index in indexes)
        return {"mean": statistics.fmean(own), "p95": percentile(own, 95)}

    return {
        "since": since + history.records[0].arrived_at,
        "until": since + history.records[0].arrived_at + history.seconds,
        "statements": len(history.records),
        "skipped": history.skipped,
        "cores": study.server.cores,
        "queues": [
            {
                "name": name,
                "statements": len(indexes),
                "recorded": figures(recorded, indexes),
                "no_proxy": figures(without, indexes),
            }
            for name, indexes in sorted(members.items())
        ],
    }
