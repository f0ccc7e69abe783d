"""A period's report and a statement's story, as lines of text. Times are local."""

import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from pgwlm.policy.durations import duration
from pgwlm.web.findings import Json

_WIDTH: Final = 100
_SQL_WIDTH: Final = 60
_MOMENT: Final = "%Y-%m-%d %H:%M:%S"


def report_lines(found: Json) -> list[str]:
    title = f"From {_at(found['since'])} to {_at(found['until'], _MOMENT + ' %Z')}"
    lines = [title, *(f"note: {note}" for note in found["notes"])]
    if not found["queues"]:
        return [*lines, "No statement ended in this period. Set --since and --until."]
    for section in (_queues, _spells, _costs, _slowest, _rules, _savings):
        lines += section(found)
    return [_printable(line) for line in lines]


def story_lines(found: Json) -> list[str]:
    title = f"Query {found['id']}, {_at(found['time'], _MOMENT + ' %Z')}"
    sql = [f"    {line}" for line in found["sql"].expandtabs(4).splitlines()]
    told = [line for sentence in found["story"] for line in _wrap(sentence, "")]
    lines = [f"{title}, fingerprint {found['fingerprint']}", *sql, "", *told]
    return [_printable(line) for line in lines]


def _queues(found: Json) -> Iterator[str]:
    figures = [(of, which) for of in ("wait", "run") for which in ("p50", "p95", "longest")]
    yield from _table(
        "Queues",
        ("queue", ">statements", ">failed", *(f">{of} {which}" for of, which in figures)),
        (
            (
                q["name"],
                q["statements"],
                q["failed"],
                *(_time(q[of][which]) for of, which in figures),
            )
            for q in found["queues"]
        ),
    )


def _spells(found: Json) -> Iterator[str]:
    yield from ("", "Slow spells" if found["spells"] else "No queue had a slow spell.")
    for spell in found["spells"]:
        length = duration(spell["until"] - spell["since"])
        yield f"  {_at(spell['since'])}, for {length}, in {spell['queue']}: {spell['effect']}"
        yield from _wrap(spell["cause"], "    ")
        if spell["example"]:
            yield f"    For one of them: pgwlm why {spell['example']}"


def _costs(found: Json) -> Iterator[str]:
    def figures(row: Json) -> tuple[object, ...]:
        times = (row["run_time"], row["queue_time"], row["blocked_time"])
        return row["statements"], *map(_time, times)

    headings = (">statements", ">ran", ">waited", ">blocked")
    yield from _table(
        "Costliest fingerprints",
        (">fingerprint", *headings, "mostly by", "statement"),
        ((r["fingerprint"] or "-", *figures(r), r["user"], _sql(r)) for r in found["fingerprints"]),
    )
    rows = ((row["user"], *figures(row)) for row in found["users"])
    yield from _table("Costliest users", ("user", *headings), rows)


def _slowest(found: Json) -> Iterator[str]:
    yield from _table(
        "Slowest statements",
        (">id", "sent", "user", "queue", ">waited", ">ran", "outcome", "statement"),
        (
            (
                *(str(r["id"]), _at(r["time"], "%m-%d %H:%M:%S"), r["user"], r["queue"]),
                *(_time(r["queue_time"]), _time(r["execution_time"]), r["outcome"], _sql(r)),
            )
            for r in found["statements"]
        ),
    )


def _rules(found: Json) -> Iterator[str]:
    if not found["rule_actions"]:
        yield from ("", "No rule fired.")
        return
    yield from _table(
        "Rule actions",
        ("queue", "rule", "action", ">times", "last at", ">last id"),
        (
            (
                *(r["queue"], r["rule"], ("would " if r["observed"] else "") + r["action"]),
                *(r["count"], _at(r["last_time"]), str(r["last_id"])),
            )
            for r in found["rule_actions"]
        ),
    )


def _savings(found: Json) -> Iterator[str]:
    savings = found["savings"]
    if savings is None:
        return
    figures = [(under, which) for which in ("mean", "p95") for under in ("recorded", "no_proxy")]
    yield from _table(
        "What the policy saved: response times, against a simulation with no proxy",
        ("queue", ">statements", ">mean", ">with no proxy", ">p95", ">with no proxy"),
        (
            (q["name"], q["statements"], *(_time(q[under][which]) for under, which in figures))
            for q in savings["queues"]
        ),
    )
    skipped = f" {savings['skipped']:,} quick ones were not kept." if savings["skipped"] else ""
    yield from _wrap(
        f"From {savings['statements']:,} statements in the"
        f" {duration(savings['until'] - savings['since'])} from {_at(savings['since'])},"
        f" on {savings['cores']} cores.{skipped}",
        "  ",
    )


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """A heading that starts with > is set right."""
    lines = [[heading.removeprefix(">") for heading in headings]]
    lines += [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    yield from ("", title)
    for line in lines:
        cells = [
            cell.rjust(width) if heading.startswith(">") else cell.ljust(width)
            for cell, width, heading in zip(line, widths, headings, strict=True)
        ]
        yield f"  {'  '.join(cells)}".rstrip()


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent + "  ")


def _sql(row: Json) -> str:
    sql = " ".join(row["sql"].split())
    return sql if len(sql) <= _SQL_WIDTH else f"{sql[: _SQL_WIDTH - 1]}…"


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)


def _at(moment: float, form: str = _MOMENT) -> str:
    return time.strftime(form, time.localtime(moment))


def _printable(line: str) -> str:
    """Clients' text must not drive the terminal."""
    return "".join(char if char.isprintable() else "?" for char in line)
