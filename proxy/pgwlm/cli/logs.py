"""Logs on standard error, one line each, as text or JSON."""

import json
import logging
import os
import stat
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache

from pgwlm.cli.log_writer import LogWriter
from pgwlm.policy.settings import Settings
from pgwlm.sql.redaction import kept_message, kept_text
from pgwlm.wlm.journal import Journal, RuleEvent

_SQL_CHARACTERS = 200

_rules = logging.getLogger("pgwlm.rules")
_marks: dict[str, object] = {}  # fields of every line


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = dict(getattr(record, "fields", {}))
        fields |= _marks
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            head = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
            return json.dumps(head | fields | ({"exception": trace} if trace else {}))
        pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
        line = " ".join([time, record.levelname, record.getMessage(), *pairs])
        # Users' text must not start a line of its own, or drive the terminal.
        line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
        return f"{line}\n{trace}" if trace else line


@cache
def _handler() -> logging.Handler:
    # A file has no reader to wait for, and a line that is written at once survives a crash.
    is_file = stat.S_ISREG(os.fstat(sys.stderr.fileno()).st_mode)
    handler = logging.StreamHandler() if is_file else LogWriter(sys.stderr.fileno())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    return handler


def configure(settings: Settings) -> None:
    _handler().setFormatter(_Formatter(settings.log_format == "json"))
    logging.getLogger("pgwlm").setLevel(settings.log_level.upper())


def mark_as_old() -> None:
    """Tells this process's lines from those of the one that has taken over."""
    _marks["old_process"] = os.getpid()


def dropped_lines() -> int:
    handler = _handler()
    return handler.dropped if isinstance(handler, LogWriter) else 0


def log_let_through(journal: Journal) -> None:
    for (queue, what), count in journal.take_let_through().items():
        _rules.warning("observed: %s", what, extra={"fields": {"queue": queue, "count": count}})


def log_rule(event: RuleEvent, sources: Mapping[str, str], history_text: str) -> None:
    query = event.query
    used = dict.fromkeys(sources[name] for name in event.values if name in sources)
    fields: dict[str, object] = {
        "rule": event.rule,
        "action": event.action,
        "queue": event.queue_name,
        "query": query.id,
        "user": query.user,
        "pid": query.client.told_pid,
        "fingerprint": str(query.statement.fingerprint),
        "measured": event.measurements(),
        "source": "; ".join(used),
        "priority": event.action_value,
        "note": kept_message(event.note, history_text),
        "sql": kept_text(query.text, query.encoding, _SQL_CHARACTERS, history_text),
    }
    _rules.warning(
        "rule would have acted" if event.observed else "rule fired",
        extra={"fields": {key: value for key, value in fields.items() if value}},
    )
