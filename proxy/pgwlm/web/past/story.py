"""One statement's story, in plain sentences."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from pgwlm.policy.durations import duration
from pgwlm.web.findings import OTHER_PROCESS, Json, backend_name, counted
from pgwlm.web.past.source import Source
from pgwlm.wlm.cause import ELSEWHERE, LOCK, LOCK_LINE, PAUSE, SLOT

_EXCERPT: Final = 160
_ENDINGS: Final = {
    "failed": "It failed with an error from PostgreSQL, which the history does not keep.",
    "cancelled": "Its client cancelled it.",
    "disconnected": "Its client left, or the server ended the session, before it was done.",
}
_USAGE: Final = {
    "query_cpu_time": "{:.1f} s of CPU time",
    "query_blocks_read": "{:,.0f} MB read from disk",
    "query_temp_blocks_to_disk": "{:,.0f} MB of temporary files",
    "parallel_workers": "{:.0f} parallel workers",
}


async def story(source: Source, query_id: int) -> Json | None:
    row = (await source.statements([query_id])).get(query_id)
    if row is None:
        return None
    events = await source.events(query_id)
    return statement_facts(row) | {
        "sql": row["querytxt"],
        "causes": [cause_facts(each) for each in events["causes"]],
        "story": list(_sentences(row, events)),
    }


def statement_facts(row: Json) -> Json:
    return {
        "id": row["query"],
        "time": row["arrived_at"],
        "user": row["user_name"],
        "application_name": row["application_name"] or None,
        "queue": row["queue_name"],
        "outcome": row["outcome"],
        "fingerprint": str(row["fingerprint"]),
        "queue_time": row["queue_time"] / 1e6,
        "execution_time": row["exec_time"] / 1e6,
    }


def cause_facts(cause: Json) -> Json:
    names = {"user_name": "user", "query": "id", "querytxt": "sql"}
    return {names.get(name, name): value for name, value in cause.items()}


def describe_holder(cause: Json) -> str:
    """The end of a sentence, and one more for its statement."""
    about = cause_facts(cause)
    return f"{backend_name(about)}.{_ran(cause, 'Its last statement was')}"


def slot_holders(causes: list[Json]) -> str:
    shares: Counter[str] = Counter()
    for cause in causes:
        application = f" ({cause['application_name']})" if cause["application_name"] else ""
        user = OTHER_PROCESS if cause["state"] == ELSEWHERE.state else cause["user_name"]
        shares[user + application] += cause["seconds"]
    top, total = shares.most_common(3), sum(shares.values()) or 1
    names = [name if len(shares) == 1 else f"{name} {seconds / total:.0%}" for name, seconds in top]
    largest = _ran(causes[0], "The largest share went to the likes of")
    return f"The slots were held by {', '.join(names)}.{largest}"


def _ran(cause: Json, lead: str) -> str:
    sql = " ".join(cause["querytxt"].split())
    number = f" query {cause['query']}" if cause["query"] else ""
    cut = "…" if len(sql) > _EXCERPT else ""
    if not sql:
        return f" {lead}{number}." if number else ""
    return f" {lead}{number}: {sql[:_EXCERPT]}{cut}"


def _sentences(row: Json, events: Json) -> Iterator[str]:
    def of(kind: str) -> list[Json]:
        return [cause for cause in events["causes"] if cause["cause"] == kind]

    through = f" through {row['application_name']}" if row["application_name"] else ""
    yield f"{row['user_name']} sent it{through} to database {row['database']}, as pid {row['pid']}."
    queues = [*(hop["queue_name"] for hop in events["hops"]), row["queue_name"]]
    yield f"It went to queue {queues[0]}" + ("." if events["hops"] else f": {row['reason']}.")
    for hop, left, entered in zip(events["hops"], queues, queues[1:], strict=False):
        if left != entered:
            yield f"It moved to queue {entered}{' and started again' if hop['restarted'] else ''}."
        elif hop["restarted"]:
            yield "It was started again, to make room for others."
    if row["would_wait"]:
        yield "Its queue was full but only observed, so it did not have to wait."
    elif row["queue_time"]:
        yield f"It waited {duration(row['queue_time'] / 1e6)} for a slot."
    else:
        yield "It did not wait for a slot."
    if of(PAUSE):
        yield "Its queue was paused."
    if of(SLOT):
        yield slot_holders(of(SLOT))
    metrics = row["metrics"] or {}
    blocked = min(metrics.get("query_blocked_time", 0), row["exec_time"] / 1e6)
    if of(LOCK) and not blocked:
        yield "The statements that held those slots were blocked."
    if row["served_by"] == "cache":
        yield "The result cache answered it."
    elif row["started"]:
        where = " on a replica" if row["served_by"] else ""
        part = f", and was blocked for about {duration(blocked)} of that" if blocked else ""
        yield f"It ran for {duration(row['exec_time'] / 1e6)}{where}{part}."
    for cause in of(LOCK):
        yield f"A lock was held by {describe_holder(cause)}"
    for cause in of(LOCK_LINE)[:1]:
        yield f"Ahead of it in the line for the lock was {describe_holder(cause)}"
    used = [
        text.format(metrics[name]) for name, text in _USAGE.items() if metrics.get(name, 0) >= 0.5
    ]
    if used:
        yield f"Samples saw {', '.join(used)}."
    yield from map(_rule, events["rules"])
    if row["outcome"] == "completed":
        yield f"It completed, and returned {counted(row['returned_rows'], 'row')}."
    elif row["error"]:
        yield f"It was {row['outcome']}: {row['error']}"
    else:
        yield _ENDINGS.get(row["outcome"], f"It was {row['outcome']}.")


def _rule(event: Json) -> str:
    values = ", ".join(f"{name} = {round(value, 3):g}" for name, value in event["metrics"].items())
    action = " ".join(filter(None, (event["action"], event["action_value"])))
    verb = "would have been" if event["observed"] else "was"
    at, note = f" at {values}" if values else "", f" ({event['note']})" if event["note"] else ""
    return f"Rule {event['rule']} held{at}, and its action {verb} {action}{note}."
