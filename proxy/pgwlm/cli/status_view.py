"""How `pgwlm status` draws the picture.

Every cell is a `Text`, which rich never reads as markup, and none holds a control character.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from pgwlm.policy.durations import duration
from pgwlm.web.findings import Json, user_name

MOST_ROWS: Final = 10
_SHORTER: Final = ((MOST_ROWS, True), (5, True), (3, True), (5, False), (3, False), (2, False))
_STYLES: Final = {"ok": "green", "info": "bold", "warn": "yellow", "bad": "bold red"}
_OBSERVE: Final = "magenta"


def fitted_picture(state: Json, terminal: Console) -> Group:
    """The fullest picture that the terminal has the height for."""
    for most, detailed in _SHORTER:
        drawn = picture(state, most, detailed)
        if len(terminal.render_lines(drawn)) <= terminal.height:
            return drawn
    return picture(state, 1, False)


def picture(state: Json, most: int = MOST_ROWS, detailed: bool = True) -> Group:
    """A list has up to `most` rows. The details are users' shares, routing reasons and tags."""
    parts = [_heading(state), _queues(state), *_lists(state, most, detailed)]
    if not state["authorized"]:
        parts.append(_text("Set PGWLM_HTTP_TOKEN to see SQL, tags and reasons.", "dim"))
    return Group(*[each for part in parts for each in ("", part)][1:])


def _heading(state: Json) -> RenderableType:
    title = f"pgwlm {state['version']}, {_clock(state['time'])}, clients: {state['connections']}"
    lines = [_text(title, "dim")]
    if state["observe"]:
        notice = "OBSERVE MODE: the policy holds back, cancels and sets nothing."
        lines.append(_text(notice, f"bold {_OBSERVE}"))
    lines += [_text(each["text"], _STYLES[each["level"]]) for each in state["findings"]]
    lines += [_text(f"Changed: {each['text']}", "yellow") for each in state["changes"][:MOST_ROWS]]
    return Group(*lines)


def _queues(state: Json) -> Table:
    def row(queue: Json) -> Sequence[object]:
        recent = queue["last_minute"]
        notes = [note for note in ("auto", "paused", "resized") if queue[note]]
        if queue["observe"]:
            notes.append(f"observed: {queue['would_wait']} would wait")
        elif queue["observed_rules"]:
            notes.append(f"observed: {', '.join(queue['observed_rules'])}")
        return (
            queue["name"],
            f"{queue['running']}/{queue['slots'] or '-'}",
            _text(queue["waiting"], "yellow" if queue["waiting"] else ""),
            _time(queue["oldest_wait"] or None),
            _time(None if queue["observe"] else recent["wait_p95"]),
            _time(recent["run_p95"]),
            _text(", ".join(notes), _OBSERVE if queue["observe"] else "yellow"),
        )

    shown = [
        queue
        for queue in state["queues"]
        if not queue["builtin"] or queue["running"] or queue["waiting"] or queue["paused"]
    ]
    headings = ("Queue", ">Slots", ">Waiting", ">Longest", ">Wait p95", ">Run p95", "")
    return _table("", headings, map(row, shown))


def _lists(state: Json, most: int, detailed: bool) -> Iterator[Table]:
    if state["load"] and detailed:
        yield _table(
            "Who is using the server (last 30 s)",
            ("User", "Queue", ">Share", ">Running", ">CPU", ""),
            map(_load_row, state["load"][:most]),
        )
    for name, clock in (("running", "execution_time"), ("waiting", "queue_time")):
        rows, total = state[name][:most], state[f"{name}_total"]
        if rows:
            yield _table(
                f"{name.title()} ({f'{len(rows)} of ' if len(rows) < total else ''}{total:,})",
                (">Pid", "User", "Queue", ">For", "Statement"),
                (_statement_row(row, clock, detailed) for row in rows),
            )
    if state["rule_actions"]:
        yield _table(
            "Recent rule actions",
            ("At", "User", "Queue", "Rule", "Action"),
            map(_action_row, state["rule_actions"][:most]),
        )


def _load_row(row: Json) -> Sequence[object]:
    return (
        user_name(row),
        ", ".join(row["queues"]),
        f"{row['share']:.0%}",
        row["running"],
        "-" if row["cpu_percent"] is None else f"{row['cpu_percent']}%",
        _text("■" * round(20 * row["share"]), "blue"),
    )


def _statement_row(row: Json, clock: str, detailed: bool) -> Sequence[object]:
    cpu = row["measured"].get("query_cpu_usage_percent")
    holders = row["lock_holders"] or row["blocked_by"]
    flags = (
        (row.get("blocking"), f"blocks {row.get('blocking')}", "red"),
        (row["blocked_by"], f"blocked by {', '.join(map(str, holders))}", "red"),
        (row["would_wait"], "would wait", _OBSERVE),
        (row["stopping"], "stopping", "yellow"),
        (row["moving_to"], f"moving to {row['moving_to']}", "yellow"),
        (row["short_lane"], "short lane", "green"),
        (cpu, f"{cpu or 0:.0f}% CPU", "cyan"),
    )
    first = [_text(f"[{words}]", style) for present, words, style in flags if present]
    line = Text(" ").join([*first, _text(row.get("excerpt", row["kind"]))])
    if detailed and "reason" in row:
        tags = [f"{name}={value}" for name, value in row["tags"].items()]
        about = f"id {row['id']}, fingerprint {row['fingerprint']}"
        line.append_text(Text("\n") + _text("; ".join([about, row["reason"], *tags]), "dim"))
    return row["pid"], row["user"], row["queue"], _time(row[clock]), line


def _action_row(row: Json) -> Sequence[object]:
    words = " ".join(filter(None, (row["action"], row["action_value"], row["note"])))
    if row["observed"]:
        action = _text(f"would {words}", _OBSERVE)
    else:
        action = _text(words, "red" if row["action"] == "abort" else "")
    measured = ", ".join(f"{name} = {round(value, 2):g}" for name, value in row["measured"].items())
    if measured:
        action.append_text(Text(" ") + _text(f"({measured})", "dim"))
    return _clock(row["time"]), row["user"], row["queue"], row["rule"], action


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with > is set right. The last column takes the room that is left."""
    columns = [
        Column(
            heading.removeprefix(">"),
            justify="right" if heading.startswith(">") else "left",
            no_wrap=True,
            max_width=28,
        )
        for heading in headings[:-1]
    ]
    table = Table(
        *columns,
        Column(headings[-1], no_wrap=True, ratio=1),
        title=title,
        title_justify="left",
        title_style="bold",
        header_style="dim",
        box=None,
        pad_edge=False,
        expand=True,
    )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    return table


def _text(value: object, style: str = "") -> Text:
    words = " ".join(str(value).split())
    return Text("".join(char if char.isprintable() else "?" for char in words), style)


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))
