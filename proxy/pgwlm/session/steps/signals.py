"""Making `pg_cancel_backend`, `pg_terminate_backend` and CANCEL reach the client that they mean.

A waiting statement's backend is idle and drops a cancel, and a backend that has changed hands is
somebody else's. So each call is rewritten to note its argument in a setting, and to signal no pid
that the proxy has reserved. The notes are read once the caller's batch has ended. Anyone can write
to that setting, so the server is asked whom the caller may signal. A pid that is not of this
process is passed on to the others.
"""

import json
import re
from typing import Final

from pgwlm.session.pools import Pool
from pgwlm.session.request import Batch, Prepared, Request
from pgwlm.session.server_connection import Tenant
from pgwlm.session.shared import Call, Shared
from pgwlm.session.steps.asking import Context, guarded, question, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.quoting import literal
from pgwlm.sql.signal_calls import CANCEL_BEGINS, REPORT_PREFIX
from pgwlm.sql.statement import RESERVED_PIDS, SIGNALLED_PIDS
from pgwlm.wire.messages import (
    COMMAND_COMPLETE,
    ERROR,
    FAILED_TRANSACTION,
    HEADER,
    NOTICE,
    QUERY_CANCELED,
    error_fields,
    error_response,
    message,
)
from pgwlm.wlm.query import CANCELLED, FAILED, Client, Query, Verdict

USER_CANCEL: Final = Verdict(CANCELLED, QUERY_CANCELED, "canceling statement due to user request")

_TAKE: Final = statement(f"SHOW {SIGNALLED_PIDS}".encode()) + b"".join(
    [statement(f"RESET {name}".encode()) for name in (SIGNALLED_PIDS, RESERVED_PIDS)]
)
_CANCEL_COMPLETE: Final = message(b"C", b"CANCEL\0")
_CALL: Final = re.compile(rb" (\d{1,9}\.\d{1,9})([ct]):(\d{1,10})")  # seconds into the batch
_REFUSAL: Final = re.compile(rb"pgwlm (\w{5}): ([\w ;,]+)")  # quoted in the error of a failed cast
_LISTS_BACKENDS: Final = re.compile(rb"pg_stat_(get_)?activity|pg_locks|pg_blocking_pids")
_GIVES_PID: Final = re.compile(rb"pid\W*?(=\s*(any|[\d$'])|\bin\s*\(\s*[\d$'])|backend\W+\d")
_PICKS_SESSIONS: Final = re.compile(
    rb"\b(application_name|(wait|state|query|xact)(_\w+)?|client_\w+|backend_(start|x\w+)"
    rb"|pg_locks|pg_blocking_pids|limit|fetch)\b"
)
_SELECT_LIST_END: Final = re.compile(rb"\b(from|when)\b")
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


def carry_out(shared: Shared, calls: list[Call], logins: set[str]) -> None:
    """For a client of another process. The server has signalled each pid's backend already."""
    targets = _targets(shared, None, logins)
    holders = {each.pid: each.holder for each in shared.pools.connections()}
    for pid, terminates, at, wording in calls:
        target, holder = targets.get(pid), holders.get(pid)
        if target is None:
            continue
        if holder is not None and holder is not target and holder.client.query is not None:
            continue  # the caller may have meant that one
        owner, query = target.client.owner, target.client.query
        if wording is not None and query is not None and query.arrived_at <= at:
            owner.expect_cancel(query, _cancelled(shared, query, wording))
        owner.signalled(terminates, at, holder is target)


def _targets(
    shared: Shared, meant: dict[int, Tenant] | None, logins: set[str] | None
) -> dict[int, Tenant]:
    """The clients of `logins`, by the pid that each was told, unless `meant` says otherwise."""
    if meant is None:
        meant = {each.client.told_pid: each for each in shared.pools.tenants()}
    return {pid: each for pid, each in meant.items() if each.login in (logins or ())}


def _others_in(pool: Pool, caller: Client) -> tuple[set[int], list[Tenant]]:
    tenants = [each for each in pool.tenants if each.client is not caller]
    pids = {each.pid for each in pool.connections if each.pid != caller.pid}
    return pids if tenants else set(), tenants


def _cancelled(shared: Shared, query: Query, wording: str) -> Verdict:
    number = shared.manager.journal.number(query)
    text = wording or f"Query ({number}) cancelled on user's request"
    return Verdict(CANCELLED, QUERY_CANCELED, text)


class Signals:
    """For one session."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reserved: dict[int, Tenant] | None = None  # None while every pid means what it did
        # For a call that picks by database or role alone: each pool's pids, and its clients.
        self._sweeps: list[tuple[set[int], list[Tenant]]] = []
        self._allowed: set[str] | None = None  # logins whose backends the caller may signal
        self._completion: bytes | None = (
            None  # replaces that of the proxy's DO block, while it runs
        )
        self._notes = b""  # that came before it was known whom the caller may signal
        self._expecting: dict[Tenant, Query] = {}  # told of a CANCEL that has not run yet
        self._wordings: dict[int, str] = {}  # of each CANCEL, by pid
        self._has_listed_backends = False  # so it may know real pids, and not only told ones

    def note_catalog_query(self, work: Prepared) -> None:
        if not self._has_listed_backends:
            self._has_listed_backends = _LISTS_BACKENDS.search(work.text.lower()) is not None

    def prepare(self, request: Request) -> Step[Verdict | None]:
        """Before a batch that makes such a call."""
        context, pools, batch = self._context, self._context.shared.pools, request.batch
        cancels = () if batch.effects is None else batch.effects.cancels
        if cancels:
            context.expect_snapshot(batch)
        if self._allowed is None:
            self._allowed = yield from self._ask_permission(batch)
        refusal: Verdict | None = None
        if self._reserved is None and (pools.is_mixed or pools.size >= pools.limit):
            refusal = yield from self._reserve(request, {pid for pid, _ in cancels})
        targets = _targets(context.shared, self._reserved, self._allowed)
        # The server's own error could reach the target before the caller's note is read.
        for pid, wording in cancels:
            self._wordings[pid] = context.decode(wording)
            target = targets.get(pid)
            query = None if target is None else target.client.query
            if target is not None and query is not None:
                verdict = _cancelled(context.shared, query, self._wordings[pid])
                target.client.owner.expect_cancel(query, verdict)
                self._expecting[target] = query
        return refusal

    def _reserve(self, request: Request, cancelled: set[int]) -> Step[Verdict | None]:
        """A CANCEL is not meant for itself, though it may run on the backend that it names."""
        context, pools = self._context, self._context.shared.pools
        if not context.backend.can_ask():
            return _NOT_NOW if context.backend.status != FAILED_TRANSACTION else None
        meant = {each.pid: each.holder for each in pools.connections()}
        answers = dict.fromkeys(meant, "t")
        text = b"" if request.work is None else request.work.text.lower()
        lists = _LISTS_BACKENDS.search(text) is not None
        are_real = lists and not (request.reads_system_tables or _GIVES_PID.search(text))
        if are_real and not _PICKS_SESSIONS.search(_SELECT_LIST_END.split(text, maxsplit=1)[-1]):
            self._sweeps = [_others_in(pool, context.state.client) for pool in pools.all.values()]
        # An idle client has nothing to cancel, but one who has seen it listed may want it gone.
        may_mean_idle = b"pg_terminate_backend" in text and (lists or self._has_listed_backends)
        for tenant in [] if are_real else pools.tenants():
            pid = tenant.client.told_pid
            other = meant.get(pid)
            is_caller = other is not None and other.client is context.state.client
            is_idle = other is not None and other.can_move() and not may_mean_idle
            is_not_meant = is_idle or (is_caller and pid in cancelled)
            if other is None or other is tenant or (is_not_meant and other.client.told_pid != pid):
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

    def reply(self, tag: int, reply: bytes, sent_at: float) -> bytes | None:
        """What the client gets in place of a reply to such a batch, if not the reply itself."""
        completion = self._completion
        if tag == NOTICE and CANCEL_BEGINS.encode() in reply:
            self._completion = _CANCEL_COMPLETE
            self._context.state.took_snapshot()
            return b""
        if tag == NOTICE and REPORT_PREFIX.encode() in reply:
            self._completion = completion or b""
            self._deliver(reply, sent_at)
            return b""
        if tag == COMMAND_COMPLETE:
            self._completion = None
            return completion
        found = _REFUSAL.search(reply) if tag == ERROR else None
        if found is not None:
            return error_response(found[1].decode(), found[2].decode())
        if completion and tag == ERROR:  # its context would be that of the DO block
            fields, context = error_fields(reply[HEADER:]), self._context
            code, text, detail, hint = [context.decode(fields.get(key, b"")) for key in "CMDH"]
            return error_response(code, text, detail, hint, encoding=context.state.encoding)
        return b"" if completion and tag == NOTICE else None

    def follow_up(self, sent_at: float) -> Step[None]:
        backend = self._context.backend
        answer = (yield from guarded(backend, _TAKE)) if backend.can_ask() else None
        notes = self._notes + (answer.rows[0][0] if answer is not None and answer.rows else b"")
        if notes and self._allowed is None:
            self._allowed = yield from self._ask_permission(Batch())
        self._deliver(notes, sent_at)
        for target, query in self._expecting.items():
            target.client.owner.expect_cancel(query, None)
        self._reserved = self._allowed = self._completion = None
        self._notes, self._expecting, self._wordings, self._sweeps = b"", {}, {}, []

    def _deliver(self, notes: bytes, sent_at: float) -> None:
        if self._allowed is None:
            self._notes += notes
            return
        targets = _targets(self._context.shared, self._reserved, self._allowed)
        calls: list[tuple[bytes, bytes, bytes]] = _CALL.findall(notes)
        for_others: list[Call] = []
        for seconds, kind, digits in calls:
            pid, terminates, at = int(digits), kind == b"t", sent_at + float(seconds)
            target = targets.get(pid)
            if target is None:
                for_others.append((pid, terminates, at, self._wordings.get(pid)))
            else:
                self._expecting.pop(target, None)
                target.client.owner.signalled(terminates, at, self._reserved is None)
        # It also means the clients that have no backend just now, and so are not listed.
        terminated = {int(digits) for _, kind, digits in calls if kind == b"t"}
        for pids, tenants in self._sweeps:
            if pids and pids <= terminated and tenants[0].login in self._allowed:
                for tenant in tenants:
                    tenant.client.owner.signalled(True, sent_at, False)
        elsewhere = self._context.shared.elsewhere
        if for_others and elsewhere is not None:
            elsewhere.signal(for_others, self._allowed)

    def _ask_permission(self, batch: Batch) -> Step[set[str] | None]:
        context = self._context
        here, elsewhere = context.shared.pools.logins(), context.shared.elsewhere
        logins = sorted(here if elsewhere is None else here | elsewhere.logins)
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
