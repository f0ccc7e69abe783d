"""Making `pg_cancel_backend` and `pg_terminate_backend` reach the client that they mean.

A waiting statement's backend is idle and drops a cancel, and a backend that has changed hands is
somebody else's. So each call is rewritten to note its argument in a setting, and to signal no pid
that the proxy has reserved. The notes are read once the caller's batch has ended. Anyone can write
to that setting, so the server is asked whom the caller may signal.
"""

import json
import re
from typing import Final

from pgwlm.session.request import Batch
from pgwlm.session.server_connection import Tenant
from pgwlm.session.steps.asking import Context, guarded, question, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.quoting import literal
from pgwlm.sql.signal_calls import REPORT_PREFIX
from pgwlm.sql.statement import RESERVED_PIDS, SIGNALLED_PIDS
from pgwlm.wire.messages import (
    COMMAND_COMPLETE,
    ERROR,
    FAILED_TRANSACTION,
    NOTICE,
    QUERY_CANCELED,
    error_response,
)
from pgwlm.wlm.query import CANCELLED, FAILED, Verdict

USER_CANCEL: Final = Verdict(CANCELLED, QUERY_CANCELED, "canceling statement due to user request")

_TAKE: Final = statement(f"SHOW {SIGNALLED_PIDS}".encode()) + b"".join(
    [statement(f"RESET {name}".encode()) for name in (SIGNALLED_PIDS, RESERVED_PIDS)]
)
_CALL: Final = re.compile(rb" (\d{1,9}\.\d{1,9})([ct]):(\d{1,10})")  # seconds into the batch
_REFUSAL: Final = re.compile(rb"pgwlm (\w{5}): ([\w ;,]+)")  # quoted in the error of a failed cast
_DENIED: Final = "pgwlm 42501: permission denied to signal the process of another role"
_NOT_NOW: Final = Verdict(
    FAILED,
    "55000",
    "pgwlm cannot tell whose backend a pid is at this point of a pipeline or transaction",
    hint="Send the call by itself.",
)
# A call counts if any role that the caller could have taken on may make it.
_MAY_SIGNAL: Final = """
SELECT rolname FROM pg_catalog.pg_roles them WHERE rolname OPERATOR(pg_catalog.=) ANY ({})
AND EXISTS (
    SELECT FROM pg_catalog.pg_roles me WHERE pg_catalog.pg_has_role(SESSION_USER, me.oid, '{}')
    AND pg_catalog.has_function_privilege(me.oid, 'pg_catalog.pg_cancel_backend(int)', 'EXECUTE')
    AND (me.rolsuper OR NOT them.rolsuper AND (pg_catalog.pg_has_role(me.oid, them.oid, 'USAGE')
        OR pg_catalog.pg_has_role(me.oid, 'pg_signal_backend', 'USAGE'))))"""


class Signals:
    """For one session."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reserved: dict[int, Tenant] | None = None  # None while every pid means what it did
        self._allowed: set[str] | None = None  # logins whose backends the caller may signal
        self._hides_reply = False

    def prepare(self, batch: Batch) -> Step[Verdict | None]:
        """Before a batch that makes such a call."""
        context, pools = self._context, self._context.shared.pools
        if self._allowed is None:
            self._allowed = yield from self._ask_permission(batch)
        if self._reserved is not None or not (pools.is_mixed or pools.size >= pools.limit):
            return None
        if not context.backend.can_ask():
            return _NOT_NOW if context.backend.status != FAILED_TRANSACTION else None
        meant = {each.pid: each.holder for each in pools.connections()}
        answers = dict.fromkeys(meant, "t")
        for tenant in pools.tenants():
            pid = tenant.client.told_pid
            other = meant.get(pid)
            if (
                other is None
                or other is tenant
                or (other.can_move() and other.client.told_pid != pid)
            ):
                meant[pid], answers[pid] = tenant, "t"
            else:
                answers[pid] = self._ambiguity(pid, tenant, other)
        self._reserved = {pid: each for pid, each in meant.items() if each is not None}
        for pid, tenant in self._reserved.items():
            if self._allowed is not None and tenant.login not in self._allowed:
                answers[pid] = _DENIED
        context.state.own_setting(RESERVED_PIDS)
        assignment = f"SET {RESERVED_PIDS} = {literal(json.dumps(answers))}"
        answer = yield from guarded(context.backend, statement(assignment.encode()))
        return None if answer.error is None else _NOT_NOW

    def reply(self, tag: int, message: bytes, sent_at: float) -> bytes | None:
        """What the client gets in place of a reply to such a batch, if not the reply itself."""
        if tag == NOTICE and REPORT_PREFIX.encode() in message:
            self._hides_reply = True
            self._deliver(message, sent_at)
            return b""
        if tag == COMMAND_COMPLETE and self._hides_reply:
            self._hides_reply = False
            return b""
        found = _REFUSAL.search(message) if tag == ERROR else None
        return None if found is None else error_response(found[1].decode(), found[2].decode())

    def follow_up(self, sent_at: float) -> Step[None]:
        backend = self._context.backend
        answer = (yield from guarded(backend, _TAKE)) if backend.can_ask() else None
        if answer is not None and answer.rows and answer.rows[0][0]:
            if self._allowed is None:
                self._allowed = yield from self._ask_permission(Batch())
            self._deliver(answer.rows[0][0], sent_at)
        self._reserved = self._allowed = None
        self._hides_reply = False

    def _deliver(self, notes: bytes, sent_at: float) -> None:
        targets = self._reserved
        if targets is None:
            targets = {each.client.told_pid: each for each in self._context.shared.pools.tenants()}
        calls: list[tuple[bytes, bytes, bytes]] = _CALL.findall(notes)
        for seconds, kind, pid in calls:
            target = targets.get(int(pid))
            if target is not None and target.login in (self._allowed or ()):
                at = sent_at + float(seconds)
                target.client.owner.signalled(kind == b"t", at, self._reserved is None)

    def _ask_permission(self, batch: Batch) -> Step[set[str] | None]:
        context = self._context
        logins = sorted({each.login for each in context.shared.pools.tenants()})
        names = literal(
            "{" + ",".join([json.dumps(each, ensure_ascii=False) for each in logins]) + "}"
        )
        version = context.state.parameters.get("server_version", "")
        sql = _MAY_SIGNAL.format(names, "MEMBER" if version.startswith(("14", "15")) else "SET")
        rows = yield from question(
            context, batch, statement(sql.encode(context.state.encoding, "replace"))
        )
        return None if rows is None else {context.decode(row[0]) for row in rows}

    def _ambiguity(self, pid: int, told: Tenant, holder: Tenant) -> str:
        journal = self._context.manager.journal
        queries = [each.client.query for each in (told, holder)]
        names = [
            "a new client" if each is None else f"query {journal.number(each)}" for each in queries
        ]
        return (
            f"pgwlm 55000: pid {pid} could mean {names[0]}, whose client was told that pid, or"
            f" {names[1]}, which has that backend now; cancel it by its query id in the console"
        )
