"""What a client has on its backend: finding out whether that can be carried, and carrying it."""

import json
import random
import re
from typing import Final

from pgwlm.session.request import Effects, Prepared, Request
from pgwlm.session.server_connection import Contents
from pgwlm.session.steps import functions, labels, purity
from pgwlm.session.steps.asking import (
    COMMIT,
    END,
    Context,
    ask,
    bounded,
    end_own_transaction,
    guarded,
    restoring,
    rolled_back,
    statement,
)
from pgwlm.session.waiting import Step
from pgwlm.sql.quoting import literal
from pgwlm.sql.statement import (
    ANY_SETTING,
    BINDS_BACKEND,
    EFFECT_FREE,
    IMPURE,
    MARKS_BACKEND,
    MAY_LINGER,
    UNRESOLVED,
    WLM_SETTINGS,
)
from pgwlm.wire import messages
from pgwlm.wire.messages import IDLE

_MAX_UNJUDGED_BYTES: Final = 64 << 10
_MAX_OPENING_BYTES: Final = 4 << 10
_MAX_NAMES: Final = 200
_DOTTED_NAME: Final = re.compile(rb"[a-z_][a-z0-9_$]{0,62}(?:\.[a-z_][a-z0-9_$]{0,62}){1,3}")
# The first three change how a statement is read, and the server does not report them.
_UNMOVABLE: Final = frozenset(
    {"array_nulls", "transform_null_equals", "backslash_quote", "seed", "temp_buffers"}
)
# A client that set these under another role may be unable even to see them afterwards.
_HIDDEN: Final = frozenset(
    {"dynamic_library_path", "extension_control_path", "session_preload_libraries"}
)
_IDLE_TIMEOUT: Final = "idle_session_timeout"
_DML: Final = ("insert", "update", "delete", "merge")
_COMPUTED_NAME: Final = re.compile(rb"set_config\W*?\((?!\s*('[\w.$]+'|\$\d+)[\s:a-z_.]*,)")
_BLOCK_MAY_MARK: Final = re.compile(rb"set_config|\bset\s+(\w+\s+)?\S+\.|dblink|plp[ey]")
_WROTE: Final = 1  # with nothing in its own words that could outlast the transaction
_RAN_ANYTHING: Final = 2

_LEFT_BEHIND: Final = statement(b"""
SELECT CASE
    WHEN pg_catalog.pg_my_temp_schema() OPERATOR(pg_catalog.<>) 0 AND EXISTS (
        SELECT FROM pg_catalog.pg_depend WHERE refclassid OPERATOR(pg_catalog.=) 2615
        AND refobjid OPERATOR(pg_catalog.=) pg_catalog.pg_my_temp_schema()) THEN 'temporary objects'
    WHEN EXISTS (SELECT FROM pg_catalog.pg_listening_channels()) THEN 'LISTEN'
    WHEN EXISTS (SELECT FROM pg_catalog.pg_cursor() WHERE is_holdable) THEN 'a held cursor'
    WHEN EXISTS (SELECT FROM pg_catalog.pg_prepared_statement() WHERE from_sql) THEN 'PREPARE'
    WHEN EXISTS (SELECT FROM pg_catalog.pg_lock_status() WHERE locktype OPERATOR(pg_catalog.=)
        'advisory' AND pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid())
        THEN 'an advisory lock'
END""")
# In hex, so that the client's encoding has no part in it. pg_settings lacks the named ones.
_SETTINGS: Final = b"""
SELECT pg_catalog.encode(pg_catalog.convert_to(pg_catalog.json_object_agg(name,
    pg_catalog.current_setting(name, true))::pg_catalog.text, 'UTF8'), 'hex'),
    pg_catalog.bool_or(context OPERATOR(pg_catalog.<>) 'user')
FROM (SELECT name, context FROM pg_catalog.pg_show_all_settings()
    WHERE source OPERATOR(pg_catalog.=) 'session'
        AND NOT pg_catalog.starts_with(name, 'transaction_')
    UNION ALL SELECT pg_catalog.json_array_elements_text(
        pg_catalog.convert_from(pg_catalog.decode('%b', 'hex'), 'UTF8')::pg_catalog.json),
        'user') named"""
_RESEED: Final = b"SELECT pg_catalog.setseed(%.17f)"
_RESET: Final = (
    b"RESET ROLE;RESET ALL;DISCARD SEQUENCES;SELECT pg_catalog.pg_advisory_unlock_all();"
)
_AS_AT_LOGIN: Final = statement(b"RESET ROLE") + statement(b"RESET ALL")


class Belongings:
    def __init__(self, context: Context) -> None:
        self.settings: dict[str, str] = {}  # those that it has set, as last read
        self.mode = context.shared.pools.mode  # a reload leaves it the promise that it came under
        is_fixed = self.mode == "session"
        self.bound_by = "session mode" if is_fixed else ""  # why it can never leave its backend
        self.left_behind = ""  # why it could not, when the server was last asked
        self.has_parsed = False  # in a transaction that has otherwise only begun
        self._context = context
        self.application_name = context.state.client.application_name  # at login
        self._role = ""  # at login
        self._has_used = False  # it has run more than reads on its present backend
        self._traces = object()  # its latest; any that it left earlier are out of date
        self._names: set[str] = set()  # of settings that pg_settings does not show
        self._unjudged: dict[int, Prepared] = {}  # reads that it has run, by fingerprint
        self._unjudged_bytes = 0
        self._unweighed = 0  # or _WROTE, or _RAN_ANYTHING: the database's functions decide the rest
        self._has_marked = is_fixed  # its backend can't be made fit for another client
        self._must_ask = False  # it may have left something on the backend
        self._settings_read_at = 0  # the state's count of changes then
        self._opening = b""  # messages that bring a backend to where its transaction is
        self._has_only_begun = False

    def logged_in(self) -> None:
        self._role = self._context.state.role
        self._settings_read_at = self._context.state.changes

    def is_known(self) -> bool:
        """Whether nothing has to be asked before it could move."""
        for prepared in list(self._unjudged.values()) if self._unjudged else []:
            self._judged(prepared, purity.known_anywhere(self._context, prepared.statement))
        if self._unweighed and not self.bound_by:
            self._weigh(functions.known(self._context))
        if self.bound_by:
            return True
        state = self._context.state
        changed = self._settings_read_at != state.changes and not self.left_behind
        is_open = self._unjudged or self._unweighed or self._must_ask or changed
        return not (is_open or state.prepared.undescribed())

    def pinned_by(self) -> str:
        state = self._context.state
        if state.client.user != state.login:
            return "SET SESSION AUTHORIZATION"
        return self.bound_by or self.left_behind or state.prepared.unportable()

    def is_in_transaction(self) -> bool:
        """Other than one that has only begun."""
        return self._context.backend.status != IDLE and not self._has_only_begun

    def may_time_out(self) -> bool:
        """Whether the server may end its backend for being idle, and would not end the others."""
        return self._has_only_begun or _IDLE_TIMEOUT in self.settings

    def names_after(self, request: Request | None) -> frozenset[str]:
        """The custom parameters that exist for it, once the request has run."""
        effects = None if request is None else request.batch.effects
        names = [*self.settings, *(() if effects is None else effects.sets)]
        return frozenset([name for name in names if "." in name and not name.startswith("wlm.")])

    def forwarded(self, request: Request) -> None:
        self.has_parsed = self._has_only_begun and _only_prepares(request)
        self._has_only_begun = self.has_parsed
        if request.work is not None and not request.resumes:
            self._runs(request.work)
        for prepared in request.more_work or ():
            self._runs(prepared)
        effects = request.batch.effects
        if effects is None:
            return
        if effects.keeps >= BINDS_BACKEND or not _UNMOVABLE.isdisjoint(effects.sets):
            self.bound_by = "a statement about its own backend"
            self._has_marked |= effects.keeps == MARKS_BACKEND
        if not _HIDDEN.isdisjoint(effects.sets):
            self.bound_by = "settings that could not be read"
        self._must_ask |= effects.keeps == MAY_LINGER or bool(self.left_behind)
        if not self._has_marked:
            self._note_names(request, effects)
        if effects.opening is not None and request.batch.closed and request.batch.statements == 1:
            is_first = self._context.backend.status == IDLE
            self._has_only_begun = is_first or 0 < len(self._opening) < _MAX_OPENING_BYTES
            self._opening = (b"" if is_first else self._opening) + statement(effects.opening)

    def _note_names(self, request: Request, effects: Effects) -> None:
        is_lost = any(len(name) > messages.MAX_NAME or not name.isascii() for name in effects.sets)
        is_lost |= ANY_SETTING in effects.sets and b'u&"' in request.data().lower()
        self._has_used |= ANY_SETTING in effects.sets
        self._names.update(
            [
                WLM_SETTINGS.get(name, name)
                for name in effects.sets
                if "." in name or name in WLM_SETTINGS
            ]
        )
        if ANY_SETTING in effects.sets and request.work is not None:  # the name may be a value
            text = request.data()[:_MAX_UNJUDGED_BYTES].lower()
            found: list[bytes] = _DOTTED_NAME.findall(text)
            self._names.update([name.decode() for name in found[:_MAX_NAMES]])
            is_lost |= _COMPUTED_NAME.search(request.work.text.lower()) is not None
        if is_lost or len(self._names) > 4 * _MAX_NAMES:
            self.bound_by, self._has_marked = "settings whose names are not known", True

    def batch_ended(self, status: int) -> None:
        if not self._has_only_begun or status != messages.IN_TRANSACTION:
            self._opening, self._has_only_begun, self.has_parsed = b"", False, False

    def would_pin(self, work: Prepared) -> Step[bool]:
        if work.statement.light:
            return False
        return (yield from purity.anywhere(self._context, work)) < EFFECT_FREE

    def find_out(self) -> Step[None]:
        """Outside a transaction. Afterwards `is_known` holds."""
        context, state = self._context, self._context.state
        for prepared in list(self._unjudged.values()):
            if not self.bound_by:
                self._judged(prepared, (yield from purity.anywhere(context, prepared)))
        if self._unweighed and not self.bound_by:
            self._weigh((yield from functions.ask(context)))
        if self.bound_by:
            return
        if state.labels_are_stale or self._must_ask:
            state.settings_changed({ANY_SETTING} if self._must_ask else set())
        if self._settings_read_at != state.changes:
            yield from self._read_settings()
        yield from self._describe()

    def begin_again(self) -> Step[None]:
        """For a transaction that has only begun. This frees the locks that a Parse has taken."""
        backend, self.has_parsed = self._context.backend, False
        yield from end_own_transaction(backend, COMMIT)
        yield from self.find_out()
        yield from end_own_transaction(backend, self._opening, messages.IN_TRANSACTION)

    def discard(self) -> Step[None]:
        """For a client that has left: clear away what pins it, where that leaves no trace."""
        context = self._context
        if context.backend.status != IDLE:
            yield from ask(context.backend, messages.query(b"ROLLBACK"))
            context.state.settings_changed({ANY_SETTING})
        if not self.is_known():
            yield from self.find_out()
        if _IDLE_TIMEOUT in self.settings:
            yield from ask(context.backend, messages.query(f"RESET {_IDLE_TIMEOUT}".encode()))
        if not self.pinned_by() or self._has_marked:
            return
        is_auto = self.mode == "auto"
        lasting = functions.KEEP_STATE | (functions.DEFINE_SETTINGS if is_auto else 0)
        answer = yield from ask(context.backend, messages.query(b"DISCARD ALL"))
        if answer.error is not None or (yield from functions.ask(context)) & lasting:
            self.bound_by = "what its last client left"
            return
        yield from ask(context.backend, statement(_RESEED % random.uniform(-1, 1)) + END)
        context.state.prepared.discard_all()
        self.bound_by, self._unweighed, self._unjudged, self._must_ask = "", 0, {}, True
        yield from self.find_out()

    def leave_on(self, contents: Contents) -> None:
        contents.settings, contents.parameters = self.settings, self._context.state.parameters
        contents.statements = self._context.state.prepared.on_backend()
        contents.has_begun = self._has_only_begun
        if self._has_used:
            self._traces = object()
        # What the catalog said of its reads may be seconds old, and `auto` takes no chance.
        if self._has_used or self.mode == "auto":
            contents.traces, self._has_used = self._traces, False

    def restore(self, contents: Contents) -> Step[str] | None:
        """The step that makes a backend this client's own. It returns why that failed."""
        state, name = self._context.state, self._context.state.client.application_name
        wanted = self.settings
        there = contents.application_name
        if (wanted.get("application_name", there) if wanted else there) != name:
            wanted = {**wanted, "application_name": name}
        self.settings = wanted
        closing = state.prepared.adopt(contents.statements)
        sql = b"COMMIT;" if contents.has_begun else b""
        is_foreign = contents.traces is not None and contents.traces is not self._traces
        if is_foreign or wanted != contents.settings:
            contents.traces = None
            sql += _RESET + (restoring(wanted) if wanted else b"")
        if not (closing or sql or self._opening):
            return None
        # A Query is the cheapest way. The unnamed statement that it drops is another client's.
        requests = [closing + messages.query(sql)] if closing or sql else []
        return self._send([*requests, self._opening + END] if self._opening else requests)

    def hold_back_parameter(self, contents: Contents, body: bytes) -> None:
        """During `restore`, since most of these only undo another client's settings."""
        name, _, value = self._context.decode(body[:-1]).partition("\0")
        contents.parameters = {**contents.parameters, name: value}

    def catch_up(self, contents: Contents) -> None:
        """After `restore`. The server reports a reload or a promotion once, to whoever is there."""
        state = self._context.state
        if contents.parameters is not state.parameters and contents.parameters != state.parameters:
            for name, value in contents.parameters.items():
                if value != state.parameters.get(name):
                    body = f"{name}\0{value}\0".encode(state.encoding, "replace")
                    state.parameter_changed(body)
                    self._context.frontend.outbox.say(messages.message(b"S", body))

    def restore_application_name(self, contents: Contents) -> Step[None] | None:
        """After a RESET, which brings back the name of the client that opened the backend."""
        name = self._context.state.client.application_name
        if name != contents.application_name or name == self.application_name:
            return None
        return self._rename()

    def _rename(self) -> Step[None]:
        sql = f"SET application_name = {literal(self.application_name)}"
        yield from guarded(self._context.backend, statement(sql.encode()))

    def _send(self, requests: list[bytes]) -> Step[str]:
        for request in requests:
            answer = yield from ask(self._context.backend, request)
            if answer.error is not None:
                return self._context.decode(answer.error.get("M", b"")) or "an error"
        return ""

    def _runs(self, work: Prepared) -> None:
        kind = work.statement.kind
        if kind == "unknown" or (kind == "call" and _BLOCK_MAY_MARK.search(work.text.lower())):
            self._has_marked |= self.mode == "auto"
        if self.bound_by:
            return
        if work.statement.writes:
            self._judged(work, IMPURE)
        elif work.statement.fingerprint not in self._unjudged:
            self._unjudged[work.statement.fingerprint] = work
            self._unjudged_bytes += len(work.text) + 200
            if self._unjudged_bytes > _MAX_UNJUDGED_BYTES and len(self._unjudged) > 1:
                self._unjudged, self._unjudged_bytes = {}, 0
                self._ran("too many different statements", False)

    def _judged(self, work: Prepared, level: int) -> None:
        if level == UNRESOLVED:
            return
        known = work.statement
        if self._unjudged.pop(known.fingerprint, None) is not None:
            self._unjudged_bytes -= len(work.text) + 200
        if level >= EFFECT_FREE:
            return
        # The server can report all that a cheap built-in leaves, but for a setting's name.
        hides_name = ANY_SETTING in known.sets and b"set_config" in work.text.lower()
        hides_name = hides_name and not work.sets_bound_names()
        if known.light and level == IMPURE and not (known.writes or hides_name):
            self._must_ask = self._has_used = True
        else:
            is_plain = known.kind in _DML and known.count == 1
            is_plain = is_plain and b"advisory" not in work.text.lower()
            self._ran("a write" if known.writes else "a function", is_plain)

    def _weigh(self, abilities: int) -> None:
        if abilities == functions.UNKNOWN:
            return
        if abilities & functions.KEEP_STATE:
            self.bound_by = "functions that may keep state"
        if abilities & functions.DEFINE_SETTINGS:
            self._names.update(functions.setting_names(self._context))
        may_have_left = self._unweighed == _RAN_ANYTHING or abilities & functions.LEAVE_OBJECTS > 0
        self._must_ask, self._unweighed = self._must_ask or may_have_left, 0

    def _ran(self, what: str, is_plain_write: bool) -> None:
        self._has_used = True
        self._unweighed = max(self._unweighed, _WROTE if is_plain_write else _RAN_ANYTHING)
        if self.mode != "transaction":
            self.bound_by, self._unjudged = what, {}

    def _read_settings(self) -> Step[None]:
        """Not by `question`, whose bounds would show among the settings."""
        context, state = self._context, self._context.state
        names = json.dumps(sorted({"role", *self._names, *state.own_names})).encode().hex()
        asking = statement(_SETTINGS % names.encode()) + (_LEFT_BEHIND if self._must_ask else b"")
        answer = yield from ask(context.backend, asking + labels.READ_BACK + END)
        if answer.error is not None:
            self.bound_by = "settings that could not be read"
            return
        found: dict[str, str | None] = json.loads(bytes.fromhex(answer.rows[0][0].decode()))
        self.settings = {name: value for name, value in found.items() if value is not None}
        if self.settings["role"] == self._role:
            del self.settings["role"]
        if self._must_ask:
            self.left_behind = answer.rows[1][0].decode()
        if not self.left_behind:  # or else a PREPARE may yet set one
            self._names.intersection_update(self.settings)
        state.load_labels(answer.rows[1 + int(self._must_ask) :])
        self._must_ask, self._settings_read_at = False, state.changes
        if answer.rows[0][1] == b"t" and not self.left_behind:  # perhaps set with borrowed rights
            again = _AS_AT_LOGIN + statement(restoring(self.settings))
            if (yield from rolled_back(context.backend, again)).error is not None:
                self.left_behind = "a setting that its login may not make"

    def _describe(self) -> Step[None]:
        """Its types and columns are what a statement must have again on another backend."""
        statements = self._context.state.prepared
        for name in statements.undescribed():
            answer = yield from bounded(self._context.backend, messages.describe_statement(name))
            statements.described(name, answer.description, answer.error is None)


def _only_prepares(request: Request) -> bool:
    return request.size < _MAX_UNJUDGED_BYTES and not (request.runs or request.batch.simple)
