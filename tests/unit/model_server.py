"""Enough of PostgreSQL to be an oracle: the protocol, transactions, settings and a little SQL.

A table is a list of numbers. `many` always has five, `bump('t', 1)` is a function that inserts,
the planner itself calls `folded('t', 1)`, and column `bad` does not exist. Nothing happens except
in `Backend.step`, so a test decides what overtakes what.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pgwlm.sql.statement import CACHEABLE, EFFECT_FREE, USER_FUNCTION
from tests.harness.wire import Message, message

DEFAULTS = {
    "role": "none",
    "search_path": "public",
    "application_name": "",
    "client_encoding": "UTF8",
    "session_authorization": "u",
    "timezone": "UTC",
    "jit": "on",
    "client_min_messages": "notice",
    "work_mem": "4MB",
    "temp_tablespaces": "",
    "max_parallel_workers": "8",
    "lock_timeout": "0",
    "statement_timeout": "0",
    "default_transaction_isolation": "read committed",
    "transaction_isolation": "read committed",
    "transaction_read_only": "off",
}
REPORTED = ("application_name", "client_encoding", "session_authorization")
SCAN = {"Node Type": "Seq Scan", "Schema": "public", "Relation Name": "t"}
_TAKES_SNAPSHOT = ("SELECT", "INSERT", "WITH", "EXPLAIN", "DECLARE", "COPY")
_WAITING = "waiting"


class SqlError(Exception):
    """Its arguments are the SQLSTATE, and perhaps a message."""


def split_messages(buffer):
    """Takes the whole messages off the front of a bytearray."""
    while len(buffer) >= 5 and len(buffer) > (length := int.from_bytes(buffer[1:5])):
        if length < 4:
            raise EOFError("an impossible length")
        whole = Message(chr(buffer[0]), bytes(buffer[5 : length + 1]))
        del buffer[: length + 1]
        yield whole


def purity_of(question):
    if "$bump$" in question:
        return USER_FUNCTION
    return EFFECT_FREE if "$random$" in question else CACHEABLE


class Server:
    def __init__(self, primary=None):
        self.commits = primary.commits if primary else []  # (table, number), in order
        self.replayed = None  # how many of those a lagging replica has
        self.writes = []  # also those that were rolled back
        self.backends = {}
        self.identifier = "7"
        self.column = "n"
        self.abilities = 0  # of its functions
        self.may_signal = ["u"]
        self.listed = []  # the pids that a query of pg_stat_activity finds
        self.defaults = ["10", "5", "{}"]  # the role, the database, and their settings
        self.plan = {**SCAN, "Startup Cost": 0.0, "Total Cost": 1e6, "Plan Rows": 1000}
        self.blocked = []  # a pid, and those that block it
        self.catalog = []  # the answer to who owns the names of system tables
        self.holds = {"slow"}  # a statement with one of these words runs until that is taken out
        self.faults = {"bad": "42703"}  # and with one of these it fails

    def rows(self, table="t"):
        return [number for name, number in self.commits[: self.replayed] if name == table]


@dataclass(frozen=True)
class Work:
    """What a rollback restores."""

    settings: dict
    lasting: dict  # the settings without SET LOCAL's
    written: tuple = ()


@dataclass
class Portal:
    sql: str
    values: list = field(default_factory=list)
    rows: list | None = None  # still to send, once it has run
    with_hold: bool = False
    committed: bool = False


class Backend:
    def __init__(self, server, pid):
        server.backends[pid] = self
        self.server = server
        self.input, self.output = bytearray(), bytearray()
        self.status = "I"
        self.log = []  # each statement that it began
        self.ran = []  # the same, without the proxy's own
        self.statements, self.portals = {}, {}
        self.work = self._committed = Work(DEFAULTS, DEFAULTS)
        self.running = None
        self.traps_cancels = self.at_eof = self.exited = False
        self._cancelled = False
        self.custom = set()  # no rollback forgets a custom parameter's name
        self._reported = DEFAULTS
        self._savepoints, self._planned = [], []
        self._snapshot = None
        self._unflushed = bytearray()
        self._life = self._serve()

    def step(self):
        """Does a little. Returns whether it could."""
        return next(self._life, _WAITING) != _WAITING

    def cancel(self):
        self._cancelled = self.running is not None and not self.traps_cancels

    def exit(self, sqlstate=None):
        if sqlstate and not self.exited:
            self._report("FATAL", sqlstate)
        self.exited, self.running, self._life = True, None, iter(())

    # The protocol.

    def _serve(self):
        skipping = False
        with suppress(EOFError):
            while (received := (yield from self._read())).tag != "X":
                tag, body = received
                skipping = skipping and tag != "S"
                try:
                    if not skipping:
                        yield from self._obey(tag, body)
                except (SqlError, ValueError) as error:
                    self._report("ERROR", *error.args if type(error) is SqlError else ["08P01"])
                    self._abort()
                    skipping = tag not in "QFS"
                self.running, self._cancelled = None, False
                if tag in "QFS" and not skipping:
                    self._ready()
                yield
        self.exit()

    def _read(self):
        while (received := next(split_messages(self.input), None)) is None:
            if self.at_eof:
                raise EOFError
            yield _WAITING
        return received

    def _obey(self, tag, body):
        name, _, rest = body.decode("latin-1").partition("\0")
        if tag == "Q":
            yield from self._query(name)
        elif tag == "P":
            sql = rest.partition("\0")[0].strip()
            self._analyse(sql)
            if name and name in self.statements:
                raise SqlError("42P05")
            self.statements.pop(name, None)
            self._send("1")
            self.statements[name] = sql
        elif tag == "B":
            statement, _, values = rest.partition("\0")
            sql = _find(self.statements, statement, "26000")
            self._analyse(sql)
            self._send("2")
            self.portals[name] = Portal(sql, _values(values.encode("latin-1")))
        elif tag == "D" and name[:1] == "S":
            sql = _find(self.statements, name[1:], "26000")
            self._send("t", sql.count("$").to_bytes(2) + b"\0\0\0\x19" * sql.count("$"))
            self._describe(sql)
        elif tag == "D":
            self._describe(_find(self.portals, name[1:], "34000").sql)
        elif tag == "E":
            portal = _find(self.portals, name, "34000")
            limit = int.from_bytes(body[-4:])
            self._send(*(yield from self._run(portal, limit, name == "_pgwlm")))
        elif tag == "C":
            self._send("3")
            (self.statements if name[:1] == "S" else self.portals).pop(name[1:], None)
        elif tag == "F":
            self._send("V", b"\0\0\0\0")
        elif tag == "H":
            self._flush()
        elif tag not in "Sdcf":
            raise EOFError
        if tag in "SF" and self.status == "I":
            yield from self._commit()

    def _query(self, text):
        self.statements.pop("", None)
        self.portals.pop("", None)
        statements = [each.strip() for each in _STATEMENT.findall(text) if each.strip()] or [""]
        for count, sql in enumerate(statements, 1):
            self._analyse(sql)
            if _returns_rows(sql):
                self._describe(sql)
            completion = yield from self._run(Portal(sql), 0, "RESET wlm.q_group;" in text)
            if count == len(statements) and self.status == "I":
                yield from self._commit()
            self._send(*completion)

    def _describe(self, sql):
        column = sql.removeprefix("SHOW ") if _verb(sql) == "SHOW" else self.server.column
        described = b"\0\1" + column.encode("latin-1") + bytes(19)
        self._send(*(("T", described) if _returns_rows(sql) else ("n", b"")))

    def _send(self, tag, body=b""):
        self._unflushed += message(tag, body)
        if tag in "EGNZ" or len(self._unflushed) > 8192:
            self._flush()

    def _flush(self):
        self.output += self._unflushed
        self._unflushed.clear()

    def _report(self, severity, sqlstate, text="from the server"):
        self._send("E", f"V{severity}\0C{sqlstate}\0M{text}\0\0".encode())

    def _ready(self):
        for name in REPORTED:
            if self.work.settings[name] != self._reported[name]:
                self._send("S", f"{name}\0{self.work.settings[name]}\0".encode())
        self._reported = self.work.settings
        self._send("Z", self.status.encode())

    # Running a statement.

    def _analyse(self, sql):
        if sql.startswith("pgwlm "):
            raise SqlError("42601")
        if self.status == "E" and _verb(sql) not in ("COMMIT", "ROLLBACK"):
            raise SqlError("25P02")
        if "missing" in sql.split():
            raise SqlError("42P01")
        if _verb(sql) in _TAKES_SNAPSHOT and self._snapshot is None:
            self._snapshot = self.server.commits[: self.server.replayed]

    def _run(self, portal, limit, is_proxys):
        sql = portal.sql
        self._analyse(sql)
        self.log.append(sql)
        self.ran += [] if is_proxys else [sql]
        if _verb(sql) not in ("BEGIN", "COMMIT", "ROLLBACK"):
            yield from self._take_time("purity" if "$n$" in sql else sql)
        if "'wlm.prepare', CASE" in sql:
            self._planned, portal.rows = portal.values[2:], [1]
        elif sql.startswith("DO $$DECLARE line"):
            yield from self._take_time(self._planned[1])
            portal.rows = self._plan(*self._planned)
        elif portal.rows is None:
            for number, value in enumerate(portal.values, 1):
                sql = sql.replace(f"${number}", f"'{value}'")
            portal.rows = yield from self._execute(sql)
        sent = portal.rows[: limit or None]
        portal.rows = portal.rows[len(sent) :]
        for row in sent:
            values = [str(each).encode("latin-1") for each in (row if type(row) is list else [row])]
            cells = b"".join(len(value).to_bytes(4) + value for value in values)
            self._send("D", len(values).to_bytes(2) + cells)
            if sql.startswith("SELECT trickle"):
                self._flush()
                yield from self._take_time("slow")
        return ("s", b"") if limit and len(sent) == limit else ("C", b"DONE\0")

    def _take_time(self, sql):
        """The only place where a cancel has an effect."""
        self.running = sql
        yield
        while not self._cancelled and any(word in sql for word in self.server.holds):
            if self.at_eof:  # client_connection_check_interval
                raise EOFError
            yield _WAITING
        if self._cancelled:
            raise SqlError("57014")
        for word, sqlstate in self.server.faults.items():
            if word in sql:
                raise SqlError(sqlstate)

    def _execute(self, sql):
        verb, last = _verb(sql), (sql.split() or [""])[-1]
        if verb == "COMMIT" and self.status != "E":
            self.status = "I"
            yield from self._commit()
        elif verb in ("BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE"):
            self._control(verb, sql, last)
        elif verb in ("SET", "RESET", "SHOW"):
            return self._configure(verb, sql)
        elif found := re.match(r"COPY (\w+) FROM STDIN", sql):
            yield from self._copy_in(found[1])
        elif found := re.match(r"DECLARE (\w+) CURSOR (WITH HOLD )?FOR (.*)", sql):
            if found[1] in self.portals:
                raise SqlError("42P03")
            self.portals[found[1]] = Portal(found[3], [], self._select(found[3]), bool(found[2]))
        elif verb == "FETCH":
            cursor = _find(self.portals, last, "34000")
            fetched, cursor.rows = (cursor.rows or [])[:1], (cursor.rows or [])[1:]
            return fetched
        elif sql == "DISCARD ALL":
            self.statements, self.portals, self.work = {}, {}, Work(DEFAULTS, DEFAULTS)
        elif verb in ("CLOSE", "DEALLOCATE"):
            named = self.portals if verb == "CLOSE" else self.statements
            for name in [each for each in named if each and last in ("ALL", each)]:
                del named[name]
        else:
            answer = self._answer_proxy(sql)
            return self._select(sql) if answer is None else answer
        return []

    def _select(self, sql):
        for name, value, local in re.findall(r"set_config\('([\w.]+)', '(\w*)', (\w+)\)", sql):
            self._set(name, value, local == "true")
        written = re.findall(r"(?:INSERT INTO |bump\('|folded\(')(\w+)\D+(\d+)", sql)
        for table, number in written:
            self._write(table, int(number))
        if not _returns_rows(sql):
            return []
        if "many" in sql:
            return [1, 2, 3, 4, 5]
        if found := re.search(r"current_setting\('([\w.]+)'\)", sql):
            return [self._show(found[1])]
        if found := re.search(r"FROM (t\d*)\b", sql):
            fixed = self.work.settings["transaction_isolation"] != "read committed"
            seen = self._snapshot if fixed else self.server.commits[: self.server.replayed]
            return [number for table, number in [*seen, *self.work.written] if table == found[1]]
        return ["x" * (1 << 16)] * 20 if "wide" in sql else [1]

    def _write(self, table, number):
        if self.work.settings["transaction_read_only"] == "on":
            raise SqlError("25006")
        self.server.writes.append((table, number))
        self.work = replace(self.work, written=(*self.work.written, (table, number)))

    def _copy_in(self, table):
        self._send("G", b"\0\0\0")
        while (received := (yield from self._read())).tag != "c":
            if received.tag not in "dHS":
                raise SqlError("57014" if received.tag == "f" else "08P01")
            if received.tag == "d":
                yield from self._take_time(received.body.decode("latin-1"))
                self._write(table, int(received.body))

    def _plan(self, planned, asked):
        self.log.append(asked)
        line = "Seq Scan  (cost=0.00..1000000.00 rows=1000)"
        if "pg_prepared_statements" in asked:
            line = "25 pg_catalog.text\n" * planned.count("$")
        elif "JSON" in asked:
            line = json.dumps([{"Plan": self.server.plan}])
        try:
            self._analyse(planned)
            self._select(planned if "folded" in planned else "")
        except SqlError:
            line = ""
        self._set("wlm.query", line, True)
        return []

    def _answer_proxy(self, sql):
        server, settings = self.server, self.work.settings
        if "$n$" in sql:
            return [purity_of(sql)]
        if sql.startswith("SELECT WHERE pg_catalog.concat("):
            for name, is_copied, value in _LOCAL_SETTING.findall(sql):
                self._set(name, self._show(value) if is_copied else value, True)
            return []
        if "prosqlbody" in sql or "pg_get_function_sqlbody" in sql:
            return [[str(server.abilities), ""]]
        if "pg_db_role_setting" in sql:
            return [server.defaults]
        if "pg_postmaster_start_time" in sql:
            return [server.defaults[0]]
        if "pg_show_all_settings" in sql and "'session'" in sql:
            changed = {
                name: value for name, value in settings.items() if DEFAULTS.get(name, "") != value
            }
            return [[json.dumps({"role": settings["role"], **changed}).encode().hex(), "f"]]
        if "pg_listening_channels" in sql:
            return [
                "a held cursor" if any(each.committed for each in self.portals.values()) else ""
            ]
        if "pg_blocking_pids" in sql:
            return list(server.blocked)
        if "reltuples" in sql:
            return ["[[0, 1000, 10, 81920, []]]"]
        if "pg_auth_members" in sql:
            return ["u", "staff"]
        if "'pg_last_query_id'" in sql:
            return []
        if "'installed'" in sql:
            return list(server.catalog)
        if "pg_my_temp_schema" in sql:
            own = {name: settings[name] for name in DEFAULTS if name != "role"}
            state = [settings["session_authorization"], settings["role"], 0, own]
            return [json.dumps(state).encode().hex()]
        if "_lsn()" in sql:
            return [[f"0/{len(server.commits[: server.replayed]):X}", server.identifier]]
        if found := re.search(r"decode\('(\w+)', 'hex'\)", sql):
            for name, value in json.loads(bytes.fromhex(found[1])).items():
                self._set(name, value, False)
            return [1]
        if "pg_signal_backend" in sql:
            return list(server.may_signal)
        if found := re.search(r"'([ct]):', pg_catalog.int4pl\(0, pid", sql):
            return [self._signal(found[1], str(pid)) for pid in server.listed]
        if found := re.search(r"'([ct]):', pg_catalog.int4pl\(0, (\d+)", sql):
            answer = self._signal(found[1], found[2])
            return self._finish_cancel(answer) if sql.startswith("DO") else [answer]
        return None

    def _finish_cancel(self, answer):
        self._send("N", b"Mpgwlm runs CANCEL\0\0")
        if answer == "f":
            raise SqlError("42704")
        self._send("N", f"Mpgwlm signalled{self._show('wlm.signalled')}\0\0".encode())
        self._set("wlm.signalled", "", False)
        return []

    def _signal(self, kind, pid):
        self._set("wlm.signalled", f"{self._show('wlm.signalled')} 0.0{kind}:{pid}", False)
        reserved = (
            json.loads(self._show("wlm.reserved") or "{}") if "wlm.reserved" in self.custom else {}
        )
        target = self.server.backends.get(int(pid))
        if reserved.get(pid, "t") != "t":
            raise SqlError("22P02", reserved[pid])
        if target and pid not in reserved:
            target.cancel() if kind == "c" else target.exit("57P01")
        return "t" if target or pid in reserved else "f"

    # Transactions and settings.

    def _control(self, verb, sql, name):
        names = [each for each, _ in self._savepoints]
        if verb == "BEGIN":
            self.status = "T"
            if "ISOLATION" in sql:
                self._configure("SET", sql)
        elif verb == "COMMIT" or sql == "ROLLBACK":
            self.status = "I"
            self._abort()
        elif self.status == "I":
            raise SqlError("25P01")
        elif verb == "SAVEPOINT":
            self._savepoints.append((name, self.work))
        elif name not in names:
            raise SqlError("3B001")
        else:
            at = len(names) - 1 - names[::-1].index(name)
            if verb == "ROLLBACK":
                self.status, self.work = "T", self._savepoints[at][1]
            del self._savepoints[at + (verb == "ROLLBACK") :]

    def _commit(self):
        if self.work.written:
            yield from self._take_time("deferred triggers")
        self.server.commits += self.work.written
        self._committed = Work(self.work.lasting, self.work.lasting)
        for portal in self.portals.values():
            portal.committed = portal.with_hold
        self._abort()

    def _abort(self):
        if self.status != "I":
            self.status = "E"
            return
        self.work, self._savepoints, self._snapshot = self._committed, [], None
        self.portals = {name: each for name, each in self.portals.items() if each.committed}

    def _configure(self, verb, sql):
        if "ISOLATION LEVEL" in sql:
            if self._snapshot is not None:
                raise SqlError("25001")
            self._set("transaction_isolation", sql.partition("LEVEL ")[2].lower(), True)
            return []
        parts = _SETTING.search(sql if "wlm.reserved" in sql else sql.replace('"', ""))
        name = parts["name"].lower()
        if verb == "SHOW":
            return [self._show(name)]
        for each in self.work.settings if name == "all" else [name]:
            value = parts["value"].replace("'", "") if verb == "SET" else DEFAULTS.get(each, "")
            self._set(each, value, bool(parts["local"]))
        return []

    def _show(self, name):
        if name not in DEFAULTS and name not in self.custom:
            raise SqlError("42704")
        return self.work.settings.get(name, "")

    def _set(self, name, value, local):
        if "." in name:
            self.custom.add(name)
        elif name not in DEFAULTS or value == "invalid":
            raise SqlError("22023" if name in DEFAULTS else "42704")
        lasting = self.work.lasting if local else {**self.work.lasting, name: value}
        self.work = Work({**self.work.settings, name: value}, lasting, self.work.written)


_STATEMENT = re.compile(r"(?:\$pgwlm\$.*?\$pgwlm\$|[^;])+")
_LOCAL_SETTING = re.compile(r"set_config\('([\w.]+)', (pg_catalog.current_setting\()?'([\w.]*)'")
_SETTING = re.compile(r"(?:SET|SHOW) ?(?P<local>LOCAL )?(?P<name>[\w.]*)[ =]*(?P<value>.*)", re.S)


def _verb(sql):
    return re.match(r"(?:/\*.*?\*/ )?(\w*)", sql)[1]


def _returns_rows(sql):
    return _verb(sql) in ("SELECT", "WITH", "SHOW", "FETCH", "EXPLAIN") or "RETURNING" in sql


def _find(named, name, sqlstate):
    if name not in named:
        raise SqlError(sqlstate)
    return named[name]


def _values(bind):
    at = 2 + 2 * int.from_bytes(bind[:2])
    values, count, at = [], int.from_bytes(bind[at : at + 2]), at + 2
    while len(values) < count and at < len(bind):
        end = at + 4 + int.from_bytes(bind[at : at + 4])
        values.append(bind[at + 4 : end].decode("latin-1"))
        at = end
    return values
