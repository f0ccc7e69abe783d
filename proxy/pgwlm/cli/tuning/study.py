"""A window of history, fetched and made ready, and the comparison of policies on it."""

import asyncio
import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pgwlm.cli.failure import fail
from pgwlm.control.connect import FAILURES, cause_of
from pgwlm.control.history import HistoryError, Wanted, read_history
from pgwlm.control.survey import survey
from pgwlm.policy import values
from pgwlm.policy.errors import ConfigError, quoted
from pgwlm.policy.model import Policy
from pgwlm.policy.settings import Settings
from pgwlm.web.findings import Json
from pgwlm.wlm.tuning import comparison, simulator
from pgwlm.wlm.tuning.demand import recover
from pgwlm.wlm.tuning.history import Server

RECORDED = "recorded"
DEFAULT = "default"
_END_USER_TAG = "user"  # the scheduler takes turns by it


class Candidate(NamedTuple):
    name: str
    settings: Settings
    policy: Policy


@contextmanager
def working() -> Iterator[Progress]:
    """Shows progress on a terminal, and ends the program on a problem that a user can fix."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    count = TextColumn("{task.completed:,.0f} statements")
    columns = (label, BarColumn(), count, TimeElapsedColumn())
    hidden = not console.is_terminal
    try:
        with Progress(*columns, console=console, transient=True, disable=hidden) as bars:
            yield bars
    except (ConfigError, HistoryError) as problem:
        fail(problem)


def window(
    since: str, until: str | None, policies: Collection[Policy], tags: Collection[str] = ()
) -> Wanted:
    """Only the tags and text that can make a difference are fetched."""
    now = datetime.now(UTC)
    start = _moment("--since", since, now)
    end = _moment("--until", "0s" if until is None else until, now)
    if start >= end:
        raise ConfigError("--since must be earlier than --until, which is now unless you set it")
    selectors = [each for policy in policies for q in policy.queues for each in q.selectors]
    keys = {_END_USER_TAG, *tags, *(key for each in selectors for key in each.tags)}
    return Wanted(start, end, keys, any(each.statement_text for each in selectors))


def _moment(flag: str, text: str, now: datetime) -> datetime:
    try:
        if values.split_unit(text)[1]:
            moment = now - timedelta(seconds=values.seconds(text))
        else:
            moment = datetime.fromisoformat(text.strip().upper()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ConfigError(
            f'{flag}: expected a duration such as "90min" or "2d", or a time such as'
            f' "2025-03-01 09:00", not {quoted(text)}'
        ) from None
    return moment.replace(tzinfo=None)


class Study:
    def __init__(self, base: Candidate, wanted: Wanted, bars: Progress) -> None:
        """`base` names the server."""
        url = base.settings.upstream
        if not url:
            raise ConfigError("no history to read: give --upstream, or set PGWLM_UPSTREAM")
        self.bars = bars
        reading = bars.add_task("Reading history", total=None)

        def have_read(done: int, total: int) -> None:
            bars.update(reading, completed=done, total=total)

        # The collector would walk through millions of records again and again, and free none.
        gc.disable()
        try:
            recording = asyncio.run(read_history(url, wanted, have_read))
            cores = base.settings.cores or asyncio.run(survey(url, base.policy)).cores
        except FAILURES as failure:
            raise ConfigError(f"can't read the history: {cause_of(failure)}") from None
        history = self.history = recording.history
        self.server = Server(cores, recording.parallel_workers)
        measured = recover(history.records, cores)
        gc.freeze()
        gc.enable()

        began = wanted.since.replace(tzinfo=UTC) + timedelta(seconds=history.records[0].arrived_at)
        self.facts: Json = {
            "from": began.isoformat(timespec="seconds"),
            "seconds": history.seconds,
            "statements": len(history.records),
            "skipped": history.skipped,
            "lost": history.lost,
            "served_elsewhere": recording.served_elsewhere,
            "cpu_measured": measured,
            "closed_loop": sum(history.closed_loop),
            "cores": cores,
        }

    def counter(self, description: str, total: int | None) -> simulator.Progress:
        task = self.bars.add_task(description, total=total)
        return lambda done: self.bars.advance(task, done)

    def compare(self, candidates: list[Candidate]) -> Json:
        """For each queue of each policy, how its statements fare under every one of them."""
        history = self.history
        replays = {RECORDED: simulator.as_recorded(history)}
        for name, settings, policy in candidates:
            progress = self.counter(f"Replaying {name}", len(history.records))
            replays[name] = simulator.simulate(history, self.server, policy, settings, progress)
        policies = [
            {
                "name": name,
                "notes": [
                    *policy.warnings,
                    *comparison.blind_spots(policy, settings, history),
                    *_text_notes(policy),
                ],
                "queues": [
                    _queue(queue, members, replays[name], replays)
                    for queue, members in comparison.by_queue(replays[name], policy).items()
                ],
            }
            for name, settings, policy in candidates
        ]
        return {"history": self.facts, "policies": policies}


def _text_notes(policy: Policy) -> list[str]:
    if not any(each.statement_text for queue in policy.queues for each in queue.selectors):
        return []
    return [
        "statement_text is matched against the stored SQL, which has constants and comments only"
        ' if it was recorded with history_text = "full"'
    ]


def _queue(
    name: str, members: list[int], routing: simulator.Replay, replays: dict[str, simulator.Replay]
) -> Json:
    under: Json = {}
    for column, replay in replays.items() if members else ():
        under[column] = comparison.figures(replay, members)._asdict()
        under[column]["rule_hits"] = [
            {"rule": rule, "action": action, "count": count}
            for (rule, action), count in sorted(comparison.rule_hits(replay, routing, name).items())
        ]
    return {"name": name, "statements": len(members), "under": under}
