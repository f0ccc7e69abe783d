"""Putting a queue's settings in force on a backend, and giving the client's own back afterwards.

Outside a transaction they are set for the session. Inside one they are set with SET LOCAL, since a
plain SET there would outlive a client's SET LOCAL. The client's own value is kept in a marker, a
custom parameter that is set in the same way, so the server undoes both together. Before a client
sets or captures a setting itself, it gets its own value back.
"""

import logging
import re
from typing import Final

from pgwlm.policy.server_settings import TEMP_FILE_LIMIT
from pgwlm.session.backend import Answer
from pgwlm.session.request import Request
from pgwlm.session.state import NO_SETTINGS
from pgwlm.session.steps.asking import Context, guarded, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.quoting import identifier, literal
from pgwlm.sql.statement import ANY_SETTING
from pgwlm.wire.messages import IDLE, QUERY_CANCELED
from pgwlm.wlm.auto.capacity import WORKER_LIMIT
from pgwlm.wlm.query import Query

log: Final = logging.getLogger(__name__)

_UNDEFINED: Final = b"42704"
_LISTS: Final = ("temp_tablespaces",)  # where SET takes one literal for each item
_ITEM: Final = re.compile(r'"((?:[^"]|"")+)"|([^\s,"]+)')
_SESSION: Final = "session"
_LOCAL: Final = "local"


class Own:
    """The client's own value of a setting, and how far a queue's value in its place reaches."""

    def __init__(self, value: str, reach: str) -> None:
        self.value = value
        self.reach = reach  # _SESSION, _LOCAL, or empty


class QueueSettings:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lasting = NO_SETTINGS  # those of the last statement's queue
        self._withheld_workers = False  # and the session may still be without them
        self._marked: set[str] = set()  # the names that have a marker
        self._shown_as: dict[tuple[str, str], str] = {}  # how the server spells a queue's values
        self._rejected: set[tuple[str, str]] = set()

    def step(self, request: Request, query: Query | None) -> Step[None] | None:
        context, effects = self._context, request.batch.effects
        wanted = self._lasting
        if query is not None:
            home = query.home
            wanted = (
                NO_SETTINGS if home.observe else home.settings_for(query.run.memory) or NO_SETTINGS
            )
            self._lasting = wanted
            # The plan stays the same, and runs as if no worker were spare.
            if query.running is not None and query.running.without_workers:
                self._withheld_workers = True
                wanted = {**wanted, WORKER_LIMIT: "0"}
        freed = self._set_by(request, wanted) if effects is not None and effects.sets else None
        # A client that always opens a transaction first would need them set again in each one.
        opens = effects is not None and effects.begins and context.backend.status == IDLE
        in_force = context.state.queue_settings
        differs = wanted is not in_force and wanted != in_force
        if not (freed or (differs and (query is not None or opens or self._withheld_workers))):
            return None
        if not context.backend.can_ask():
            if freed:
                context.state.put_in_force(None, True)
            return None
        return self._apply(wanted, freed or [])

    def own_values(self) -> Step[dict[str, str]]:
        """What the settings that a queue has changed would be without it."""
        own = yield from self._read(sorted(self._marked))
        return {name: each.value for name, each in (own or {}).items()}

    def _set_by(self, request: Request, wanted: dict[str, str]) -> list[str]:
        assert request.batch.effects is not None
        sets, names = request.batch.effects.sets, {*wanted, *self._marked}
        text = request.data().lower() if names and ANY_SETTING in sets else b""
        return [name for name in names if name in sets or name.encode() in text]

    def _apply(self, wanted: dict[str, str], freed: list[str]) -> Step[None]:
        state, idle = self._context.state, self._context.backend.status == IDLE
        state.put_in_force(None, idle or bool(freed))
        while True:
            rejected = len(self._rejected)
            ours = {name: value for name, value in wanted.items() if name not in freed}
            ours = dict([pair for pair in ours.items() if pair not in self._rejected])
            if (yield from self._assign(ours, freed)):
                state.put_in_force(None if freed else wanted, idle)
                self._withheld_workers = self._withheld_workers and not (
                    idle and wanted is self._lasting
                )
                return
            if len(self._rejected) == rejected:
                return

    def _read(
        self, names: list[str], ours: dict[str, str] = NO_SETTINGS
    ) -> Step[dict[str, Own] | None]:
        if not names:
            return {}
        # A custom parameter exists only once it has been set or reset.
        sql = [f"RESET {_marker(name)}" for name in names if name not in self._marked]
        for name in names:
            sql += [f"SHOW {_setting(name)}", f"SHOW {_marker(name)}"]
        answer = yield from self._run(sql)
        if answer.error is not None:
            name = names[min(len(answer.rows) // 2, len(names) - 1)]
            if answer.error.get("C") == _UNDEFINED and "." in name:
                answer = yield from self._run([f"RESET {_setting(name)}", f"SHOW {_setting(name)}"])
                if answer.error is None:
                    return (yield from self._read(names, ours))
            self._reject(name, ours, answer)
            return None
        self._marked.update(names)
        for name in names:
            self._context.state.own_setting(f"wlm.own.{name}")
            if "." in name:
                self._context.state.own_setting(name)
        values = [self._context.decode(row[0]) for row in answer.rows]
        own: dict[str, Own] = {}
        for name, shown, marker in zip(names, values[::2], values[1::2], strict=True):
            reach, value, saved = [*marker.split("\n", 2), "", ""][:3]
            # A function may have changed the setting since, unseen.
            own[name] = Own(saved if self._shown_as.get((name, value)) == shown else shown, reach)
        return own

    def _assign(self, ours: dict[str, str], freed: list[str]) -> Step[bool]:
        own = yield from self._read(sorted({*ours, *self._marked}), ours)
        if own is None:
            return False
        local = self._context.backend.status != IDLE
        names = [name for name in own if name in ours or own[name].reach]
        sql: list[str] = []
        reset: list[str] = []
        for name in names:
            value, reach = own[name].value, own[name].reach if local else _SESSION
            if name in ours:
                marker = f"{reach or _LOCAL}\n{ours[name]}\n{value}"
                sql += [_set(name, ours[name], local), _set_marker(name, marker, local)]
            elif not local or (name in freed and reach == _SESSION):
                # Where RESET gives the value back, it goes on following the server's configuration.
                reset.append(name)
                sql += [f"RESET {_setting(name)}", _set_marker(name, "", False)]
            else:
                sql.append(_set(name, value, True))
                sql += [_set_marker(name, "", True)] if name in freed else []
            sql.append(f"SHOW {_setting(name)}")
        answer = yield from self._run(sql)
        if answer.error is not None:
            self._reject(names[min(len(answer.rows), len(names) - 1)], ours, answer)
            return False
        shown = {name: self._context.decode(answer.rows[at][0]) for at, name in enumerate(names)}
        self._shown_as.update({(name, value): shown[name] for name, value in ours.items()})
        sql = [
            _set(name, own[name].value, False) for name in reset if own[name].value != shown[name]
        ]
        yield from self._run(sql)
        return True

    def _run(self, sql: list[str]) -> Step[Answer]:
        if not sql:
            return Answer()
        encoding = self._context.state.encoding
        statements = b"".join([statement(each.encode(encoding, "replace")) for each in sql])
        return (yield from guarded(self._context.backend, statements))

    def _reject(self, name: str, ours: dict[str, str], answer: Answer) -> None:
        """Go on without the setting, rather than fail the client's statement."""
        error = answer.error or {}
        if name in ours and error.get("C") != QUERY_CANCELED.encode():
            self._rejected.add((name, ours[name]))
            if name != TEMP_FILE_LIMIT:  # which a rule enforces for those who may not set it
                reason = self._context.decode(error.get("M", b""))
                log.warning(
                    "the server refused queue setting %s: %s. Statements run without it. Correct"
                    " or remove it in the queue's settings, and reload.",
                    *(name, reason),
                )


def _setting(name: str) -> str:
    return ".".join([identifier(part) for part in name.split(".")])


def _marker(name: str) -> str:
    return _setting(f"wlm.own.{name}")


def _set_marker(name: str, value: str, local: bool) -> str:
    return _set(f"wlm.own.{name}", value, local)


def _set(name: str, value: str, local: bool) -> str:
    items = [value]
    if name in _LISTS:
        found: list[tuple[str, str]] = _ITEM.findall(value)
        items = [quoted.replace('""', '"') or bare.lower() for quoted, bare in found] or [""]
    values = ", ".join([literal(item) for item in items])
    return f"SET {'LOCAL ' if local else ''}{_setting(name)} = {values}"
