"""Totals and causes as JSON, with the names and units of their tables' columns."""

from datetime import UTC, datetime
from typing import Any, Final

from pgwlm.sql.redaction import kept_text
from pgwlm.wlm.cause import Causes
from pgwlm.wlm.queues.histogram import Histogram
from pgwlm.wlm.totals import Delay, QueueTally, Tally, response_time

Row = dict[str, Any]

_HOLDER_TEXT: Final = 500


def tally_row(tally: Tally) -> Row:
    return {
        "fingerprint": tally.fingerprint,
        "user_name": tally.user,
        "queue_name": tally.queue.name,
        "statements": tally.statements,
        "failed": tally.failed,
        "queue_time": _micro(tally.waited),
        "exec_time": _micro(tally.ran),
        "blocked_time": _micro(tally.blocked),
        "cpu_time": _micro(tally.cpu),
        "example": tally.example.id,
        "example_time": _micro(response_time(tally.example)),
    }


def queue_row(queue: QueueTally, mode: str) -> Row:
    return {
        "queue_name": queue.name,
        "statements": queue.statements,
        "failed": queue.failed,
        **_spread("wait", queue.waits),
        **_spread("run", queue.runs),
        "held_up": sum(delay.held_up for delay in queue.delays.values()),
        "held_up_time": _micro(sum(delay.lost for delay in queue.delays.values())),
        "delays": [
            delay_row(culprit, delay) | {"causes": cause_rows(delay.causes, mode)}
            for culprit, delay in queue.delays.items()
        ]
        or None,
    }


def delay_row(culprit: str, delay: Delay) -> Row:
    return {
        "culprit": culprit,
        "held_up": delay.held_up,
        "held_up_time": _micro(delay.lost),
        "since": delay.since,
        "until": delay.until,
        "example": delay.example.id,
    }


def cause_rows(causes: Causes, mode: str) -> list[Row]:
    """`mode` is the setting `history_text`."""
    return [
        {
            "cause": cause.kind,
            "seconds": round(cause.seconds, 3),
            "pid": (holder := cause.holder).pid,
            "user_name": holder.user,
            "application_name": holder.application_name,
            "state": holder.state,
            "direct": holder.direct,
            "query": holder.query_id or None,
            "fingerprint": str(holder.fingerprint) if holder.fingerprint else None,
            "querytxt": kept_text(holder.text, holder.encoding, _HOLDER_TEXT, mode),
        }
        for cause in causes.ranked()
    ]


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).replace(tzinfo=None).isoformat()


def _spread(name: str, histogram: Histogram) -> Row:
    buckets = histogram.buckets()
    return {
        f"{name}_p95": _micro(histogram.quantile(0.95) or 0.0),
        f"{name}_buckets": [at for at, _, _ in buckets],
        f"{name}_counts": [count for _, count, _ in buckets],
        f"{name}_sums": [_micro(seconds) for _, _, seconds in buckets],
    }


def _micro(seconds: float) -> int:
    return round(seconds * 1e6)
