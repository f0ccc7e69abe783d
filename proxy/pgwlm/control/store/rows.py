"""Turns queries and rule actions into rows of the tables in `sql/migrations`.

Every kept statement passes through `Encoder.finished`, so that writes COPY's binary format
directly, and reuses the bytes of whatever statements have in common.
"""

import json
import math
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from itertools import islice
from struct import Struct, pack
from typing import Final

from pgwlm.sql.masking import display_tag
from pgwlm.sql.redaction import HIDDEN, kept_message, kept_tags, kept_text
from pgwlm.sql.statement import USE_CACHE, Statement
from pgwlm.wlm.journal import MAX_KEPT_TEXT, RuleEvent
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import OUTCOMES, Client, Query
from pgwlm.wlm.queues.client_settings import problem_with
from pgwlm.wlm.queues.priority import parse_priority, priority_name
from pgwlm.wlm.ticket import WAITING

# In the order in which they are encoded.
QUERY_COLUMNS: Final = (
    *("query", "arrived_at", "entered_at", "ended_at", "queue_time", "exec_time"),
    *("returned_rows", "returned_bytes", "memory", "xid", "started_at"),
    *("metrics", "estimates", "error", "source_query", "scanned_table"),
    *("proxy", "pid", "userid", "superuser", "user_name", "database", "client_address"),
    *("application_name", "role_set", "query_group", "settings"),
    *("service_class", "slot_count", "hops", "would_wait", "priority", "priority_name"),
    *("queue_name", "reason", "served_by", "outcome"),
    *("fingerprint", "is_light", "is_read", "is_write", "is_spared", "kind", "tags", "querytxt"),
)
HOP_COLUMNS: Final = (
    *("query", "entered_at", "started_at", "left_at", "userid", "hop", "service_class"),
    *("slot_count", "restarted", "queue_name", "priority_name", "xid"),
)
RULE_COLUMNS: Final = (
    *("query", "fired_at", "userid", "service_class", "observed", "queue_name", "rule", "action"),
    *("action_value", "note", "metrics"),
)

COPY_HEADER: Final = b"PGCOPY\n\xff\r\n\0" + bytes(8)
COPY_TRAILER: Final = b"\xff\xff"

_TEXT_LENGTH: Final = 4000
_LABEL_LENGTH: Final = 320
_MAX_TAGS: Final = 32
_LARGEST_METRIC: Final = 1e18  # a plan's estimate can be past the range of bigint
_SERVER_EPOCH: Final = 946_684_800  # 2000-01-01

# A row is its number of fields, then each field's length and bytes.
_NULL: Final = b"\xff\xff\xff\xff"
_NOTHING_NOTED: Final = _NULL * 5
_JSONB: Final = "\x01"  # the version of its format, which the text follows
_pack_head: Final = Struct(">h" + "iq" * 10).pack
_pack_bigint: Final = Struct(">iq").pack
_pack_length: Final = Struct(">i").pack


def _field(value: bytes) -> bytes:
    return _pack_length(len(value)) + value


def _fixed(formats: str, *values: object) -> bytes:
    return b"".join(_field(pack(">" + f, value)) for f, value in zip(formats, values, strict=True))


class Encoder:
    """Serves one batch, so what it remembers is neither stale nor large."""

    def __init__(
        self,
        manager: WorkloadManager,
        proxy: int,
        user_ids: Mapping[str, int],
        role_set: Callable[[int, frozenset[str]], int],
        codec: str,
    ) -> None:
        self._manager = manager
        self._proxy = proxy
        self.user_ids = user_ids
        self._role_set = role_set
        self._codec = codec
        self._mode: str = manager.settings.history_text
        self._selecting_tags = {
            name for q in manager.policy.queues for each in q.selectors for name in each.tags
        }
        self._epoch = time.time() - time.monotonic() - _SERVER_EPOCH
        self._encoded_at = datetime.now(UTC).replace(tzinfo=None).isoformat()
        self._senders: dict[tuple[Client, str, str, int], tuple[bytes, object]] = {}
        self._placements: dict[tuple[object, ...], bytes] = {}
        self._statements: dict[Statement, bytes] = {}
        self._sql: dict[tuple[bytes, str], bytes] = {}

    def finished(self, query: Query) -> bytes:
        return self._row(
            query, OUTCOMES[query.outcome], query.since, query.waited, query.run.seconds
        )

    def live(self, query: Query) -> bytes:
        now = time.monotonic()
        return self._row(
            query, _state(query), now, query.queue_time(now), query.execution_time(now)
        )

    def standing(self, query: Query) -> tuple[object, ...]:
        """Changes whenever `live` does, in a column that `progress` doesn't give."""
        placement = self._placement(query, _state(query))
        times = (query.run.entered_at, query.run.started_at)
        return (placement, times, query.run.memory, bool(query.estimated), self._mode)

    def progress(self, query: Query, position: int | None) -> bytes:
        """A member of the object in `live_progress`, and a comma."""
        now = time.monotonic()
        columns = {
            "ended_at": self._encoded_at,
            "queue_time": int(query.queue_time(now) * 1e6),
            "exec_time": int(query.execution_time(now) * 1e6),
            "returned_rows": query.run.rows,
            "returned_bytes": query.run.bytes,
            "metrics": _finite(_metrics(query, now)) or None,
            "position": position if query.state == WAITING else None,
            "blocked_by": query.run.blocked_by,
        }
        return f'"{query.id}": {json.dumps(columns)},'.encode()

    def hops(self, query: Query) -> bytes:
        return b"".join(
            pack(">h", len(HOP_COLUMNS))
            + _fixed("q", query.id)
            + self._times(stay.entered_at, stay.started_at, stay.left_at)
            + _fixed("iii", self.user_ids[query.user], hop, stay.service_class)
            + _fixed("i?", stay.slot_count, stay.restarted)
            + self._texts(stay.queue_name, priority_name(stay.priority).title())
            + _fixed("q", self._xid(query))
            for hop, stay in enumerate(query.stays or ())
        )

    def rule(self, event: RuleEvent, query_id: int) -> bytes:
        user_id = self.user_ids[event.query.user]
        return (
            pack(">h", len(RULE_COLUMNS))
            + _fixed("q", query_id)
            + self._times(event.at)
            + _fixed("ii?", user_id, event.service_class, event.observed)
            + self._texts(event.queue_name, event.rule, event.action)
            + self._texts(event.action_value, kept_message(event.note, self._mode))
            + _numbers(event.values)
        )

    def _row(self, query: Query, outcome: str, ended: float, waited: float, ran: float) -> bytes:
        epoch = self._epoch
        head = _pack_head(
            len(QUERY_COLUMNS),
            8, query.id,
            8, int((epoch + query.arrived_at) * 1e6),
            8, int((epoch + query.run.entered_at) * 1e6),
            8, int((epoch + ended) * 1e6),
            8, int(waited * 1e6),
            8, int(ran * 1e6),
            8, query.run.rows,
            8, query.run.bytes,
            8, query.run.memory,
            8, self._xid(query),
        )  # fmt: skip
        started_at = query.run.started_at
        started = _pack_bigint(8, int((epoch + started_at) * 1e6)) if started_at else _NULL
        noted = query.run.peaks or query.estimated or query.verdict or query.run.source_id
        notes = self._notes(query, ended) if noted else _NOTHING_NOTED
        statement = self._statements.get(query.statement) or self._statement(query)
        sender, placement = self._sender(query), self._placement(query, outcome)
        return b"".join((head, started, notes, sender, placement, statement, self._sql_of(query)))

    def _xid(self, query: Query) -> int:
        first = query.run.first_of_transaction
        return query.id if first is None else self._manager.journal.number(first)

    def _sql_of(self, query: Query) -> bytes:
        key = (query.text[:MAX_KEPT_TEXT], query.encoding)
        field = self._sql.get(key)
        if field is None:
            field = self._sql[key] = self._text(kept_text(key[0], key[1], _TEXT_LENGTH, self._mode))
        return field

    def _notes(self, query: Query, ended: float) -> bytes:
        verdict, error = query.verdict, _NULL
        table = "" if self._mode == "none" else query.run.scanned_table
        if verdict is not None and verdict.outcome == query.outcome:
            message = kept_message(verdict.message, self._mode)
            error = self._texts(f"{message} {verdict.detail}".strip()[:_TEXT_LENGTH])
        return (
            (_numbers(_metrics(query, ended)) if query.run.peaks else _NULL)
            + (_numbers(query.estimated) if query.estimated else _NULL)
            + error
            + (_pack_bigint(8, query.run.source_id) if query.run.source_id else _NULL)
            + (self._text(table) if table else _NULL)
        )

    def _sender(self, query: Query) -> bytes:
        client = query.client
        key = (client, query.user, query.application_name, id(query.settings))
        known = self._senders.get(key)
        if known is None:
            settings = self._settings(query)
            query_group = settings.pop("query_group", "")[:_LABEL_LENGTH]
            user_id = self.user_ids[query.user]
            fields = (
                _fixed("qii?", self._proxy, client.told_pid, user_id, client.superuser)
                + self._texts(query.user, client.database, client.address, query.application_name)
                + _fixed("q", self._role_set(user_id, self._manager.routing.roles_of(client)))
                + self._texts(query_group)
                + self._labels(settings)
            )
            # Holding the settings keeps their id() from being used again.
            known = self._senders[key] = (fields, query.settings)
        return known[0]

    def _settings(self, query: Query) -> dict[str, str]:
        """An invalid value is no label, and could be anything."""
        settings = dict(query.settings)
        if settings and self._mode != "full":
            for name, value in settings.items():
                if not self._is_label(query, name, value):
                    settings[name] = HIDDEN
        return settings

    def _is_label(self, query: Query, setting: str, value: str) -> bool:
        if setting == "query_group":
            return True
        if setting == "serviceclass":  # it may name a queue of a policy that is yet to be tried
            is_put_aside = setting in query.statement.tags and setting not in self._tags(query)
            return not is_put_aside or value.lower() == query.queue_name.lower()
        if setting == USE_CACHE:
            return not problem_with(setting, value)
        try:  # the others take a number, or the name of a priority
            return parse_priority(value) > 0
        except ValueError:
            return False

    def _tags(self, query: Query) -> dict[str, str]:
        text = query.text[:MAX_KEPT_TEXT]
        is_whole = len(text) < MAX_KEPT_TEXT
        return kept_tags(query.statement.tags, text, is_whole, self._selecting_tags, self._mode)

    def _placement(self, query: Query, outcome: str) -> bytes:
        hops = len(query.stays) if query.stays else 0
        key = (
            query.service_class, query.slot_count, hops, query.would_wait, query.priority,
            query.queue_name, query.route.reason, query.run.served_by, outcome,
        )  # fmt: skip
        fields = self._placements.get(key)
        if fields is None:
            fields = self._placements[key] = (
                _fixed("iii?d", *key[:5])
                + self._texts(
                    priority_name(query.priority).title(), query.queue_name, query.route.reason
                )
                + (self._text(query.run.served_by) if query.run.served_by else _NULL)
                + self._text(outcome)
            )
        return fields

    def _statement(self, query: Query) -> bytes:
        statement = query.statement
        flags = (statement.light, statement.read, statement.writes, statement.spared)
        fields = self._statements[statement] = (
            _fixed("q????", statement.fingerprint, *flags)
            + self._text(statement.kind)
            + self._labels(self._tags(query))
        )
        return fields

    def _times(self, *moments: float) -> bytes:
        return b"".join(
            _pack_bigint(8, int((self._epoch + at) * 1e6)) if at else _NULL for at in moments
        )

    def _text(self, text: str) -> bytes:
        """One character that the database can't hold would fail the whole batch."""
        data = text.encode() if text.isascii() else storable(text, self._codec).encode()
        return _pack_length(len(data)) + data

    def _texts(self, *texts: str) -> bytes:
        return b"".join(self._text(text.replace("\0", "")) for text in texts)

    def _labels(self, labels: Mapping[str, str]) -> bytes:
        if not labels:
            return _NULL
        kept = {
            _label(name): display_tag(name, _label(value))
            for name, value in islice(labels.items(), _MAX_TAGS)
        }
        return self._text(_JSONB + json.dumps(kept, ensure_ascii=False))


def storable(text: str, codec: str) -> str:
    return text.encode(codec, "replace").decode(codec)


def _label(text: str) -> str:
    return text[:_LABEL_LENGTH].replace("\0", "")


def _state(query: Query) -> str:
    if query.state == WAITING:
        return "QueuedWaiting"
    return "Evicting" if query.stopping else "Returning" if query.run.rows else "Running"


def _metrics(query: Query, until: float) -> dict[str, float]:
    return (
        {**query.run.peaks, "unsampled_time": until - query.run.measured_at}
        if query.run.peaks
        else {}
    )


def _finite(values: Mapping[str, float]) -> dict[str, float]:
    return {
        name: float(f"{min(value, _LARGEST_METRIC):.9g}")
        for name, value in values.items()
        if not math.isnan(value)
    }


def _numbers(values: Mapping[str, float]) -> bytes:
    return _field((_JSONB + json.dumps(_finite(values))).encode())
