"""A database and roles that last for one test."""

import itertools
import os
import socket
from contextlib import suppress
from urllib.parse import urlencode

import psycopg
from psycopg import sql

from pgwlm.cli.sandbox.cluster import SUPERUSER, connection_url
from pgwlm.cli.sandbox.host import LOOPBACK
from pgwlm.cli.sandbox.proxy import CONTROL_ROLE, install
from tests.harness.programs import run
from tests.harness.waiting import PATIENCE, background, wait_until
from tests.harness.wire import PASSWORD, WireClient

DEFAULT_USER = "alice"
DATABASE = "test"


class Endpoint:
    """Something that clients connect to: the server itself, or a proxy in front of it."""

    host = LOOPBACK

    def __init__(self, cluster):
        self.cluster = cluster
        self._connections = []
        self._wires = []

    def url(self, user=DEFAULT_USER, dbname=DATABASE, password=PASSWORD, **parameters):
        query = "?" + urlencode(parameters).replace("+", "%20") if parameters else ""
        return connection_url(self.port, user, dbname, password) + query

    def connect(self, user=DEFAULT_USER, *, autocommit=True, **options):
        """A psycopg connection, closed when the test ends."""
        options = {"connect_timeout": int(PATIENCE), **options}
        connection = psycopg.connect(self.url(user), autocommit=autocommit, **options)
        self._connections.append(connection)
        return connection

    def wire(self, user=DEFAULT_USER, *, login=True, **parameters):
        """A raw protocol client, closed when the test ends."""
        client = WireClient(self.port)
        self._wires.append(client)
        if login:
            client.login(user, **{"database": DATABASE, **parameters})
        return client

    def psql(self, *arguments, user=DEFAULT_USER, **options):
        return run(self.cluster.bin / "psql", "-XAt", *arguments, self.url(user), **options)

    def pgbench(self, *arguments, user=DEFAULT_USER, **options):
        return run(self.cluster.bin / "pgbench", *arguments, self.url(user), **options)

    def disconnect_all(self):
        while self._wires:
            self._wires.pop().close()
        while self._connections:
            _close(self._connections.pop())


def _close(connection):
    # Freeing a connection under a thread that waits on it would crash libpq: wake it first.
    if connection.lock.locked():
        with (
            suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
        ):
            duplicate.shutdown(socket.SHUT_RDWR)
    if connection.lock.acquire(timeout=PATIENCE):
        connection.lock.release()
        connection.close()


class Database(Endpoint):
    """Database `test`, the ordinary login `alice`, and the control role."""

    name = DATABASE

    def __init__(self, cluster):
        super().__init__(cluster)
        self.port = cluster.port
        self._admin = None
        with psycopg.connect(cluster.url(), autocommit=True) as server:
            _empty(server)
            server.execute(f"CREATE DATABASE {DATABASE}")
        self.execute(
            f"GRANT ALL ON SCHEMA public TO PUBLIC; GRANT ALL ON DATABASE {DATABASE} TO PUBLIC"
        )
        self.execute("ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO PUBLIC")
        self.execute("ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON SEQUENCES TO PUBLIC")
        self.role(DEFAULT_USER)
        self.role(CONTROL_ROLE, "pg_monitor", "pg_signal_backend")

    @property
    def admin(self):
        """The superuser's direct connection. It is made again once it has been seen to break."""
        if self._admin is None or self._admin.closed:
            self._admin = self.connect(SUPERUSER, application_name="harness")
        return self._admin

    def execute(self, statement, parameters=None):
        return self.admin.execute(statement, parameters, prepare=False)

    def rows(self, statement, parameters=None):
        return self.execute(statement, parameters).fetchall()

    def value(self, statement, parameters=None):
        return self.execute(statement, parameters).fetchone()[0]

    def role(self, name, *member_of, options="LOGIN"):
        """Creates a role with the common password, and any of its groups that are missing."""
        role = sql.Identifier(name)
        create = sql.SQL("CREATE ROLE {} {} PASSWORD {}")
        self.execute(create.format(role, sql.SQL(options), PASSWORD))
        for group in member_of:
            if not self.rows("SELECT 1 FROM pg_roles WHERE rolname = %s", [group]):
                self.execute(sql.SQL("CREATE ROLE {}").format(sql.Identifier(group)))
            self.execute(sql.SQL("GRANT {} TO {}").format(sql.Identifier(group), role))
        return name

    def install(self):
        """Creates schema wlm here, so that one connection reaches it and the test's tables."""
        install(self.cluster, self.name)

    def active(self, containing=""):
        """The pids of the other backends that are running a statement with this text in it.

        A waiter whose plan the proxy is asking for does not count. The proxy's other queries
        quote a statement's names, so give more than a name.
        """
        found = self.rows(
            "SELECT pid FROM pg_stat_activity WHERE state = 'active' AND pid <> pg_backend_pid()"
            " AND backend_type = 'client backend' AND usename <> %s AND strpos(query, %s) > 0"
            " AND NOT starts_with(query, 'EXPLAIN ')",
            [CONTROL_ROLE, containing],
        )
        return [pid for (pid,) in found]

    def gate(self):
        return Gate(self)

    def open_gates(self):
        with suppress(psycopg.Error):  # the test may have stopped the server
            if self._admin is not None:
                self._admin.execute("SELECT pg_advisory_unlock_all()")


def _empty(server):
    """Removes what the cluster's last test left."""
    server.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    leftovers = server.execute(
        "SELECT format('DROP DATABASE %I WITH (FORCE)', datname) FROM pg_database"
        " WHERE NOT datistemplate AND datname <> 'postgres'"
        " UNION ALL SELECT format('DROP OWNED BY %1$I CASCADE; DROP ROLE %1$I', rolname)"
        " FROM pg_roles WHERE oid >= 16384"
    )
    for (statement,) in leftovers.fetchall():
        server.execute(statement)


class Gate:
    """Holds statements running on the server, behind an advisory lock, until it is opened."""

    _keys = itertools.count(7_000_001)

    def __init__(self, database):
        self._database = database
        self.key = next(self._keys)
        self.call = f"pg_advisory_xact_lock_shared({self.key})"
        self.sql = f"SELECT {self.call}"
        database.execute("SELECT pg_advisory_lock(%s)", [self.key])

    def held(self):
        """The pids of the backends that wait here."""
        waiting = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        return [pid for (pid,) in self._database.rows(f"{waiting} AND objid = {self.key}")]

    def wait(self, count=1):
        wait_until(lambda: len(self.held()) == count, f"{count} statements at the gate")

    def hold(self, connection, statement=None):
        """Starts a statement, and returns its Future once it is running on the server."""
        before = set(self.held())
        future = background(connection.execute, statement or self.sql)
        wait_until(lambda: future.done() or set(self.held()) - before, "a statement at the gate")
        return future

    def open(self):
        self._database.execute("SELECT pg_advisory_unlock(%s)", [self.key])
