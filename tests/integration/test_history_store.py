"""The history store when things go wrong, and when proxies share it."""

import asyncio
import gc
import time

import asyncpg
import pytest
import uvloop

from pgwlm.cli.sandbox.cluster import connection_url
from pgwlm.control.connect import connect
from pgwlm.control.store import backlog, query_ids, schema, writer
from pgwlm.control.store.store import Store
from pgwlm.policy.load import load
from pgwlm.sql.classify import classify
from pgwlm.wlm import journal
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import COMPLETED, Client, Owner, Query
from tests.harness import CONTROL_ROLE, PASSWORD, wait_until

STORED = "SELECT count(*), count(DISTINCT query) FROM wlm.query_log"
GAPS = "SELECT coalesce(sum(skipped), 0), coalesce(sum(lost), 0) FROM wlm.svv_wlm_history_gaps"


class Recorder:
    """A store, with a workload manager that is driven directly."""

    def __init__(self, loop, url):
        settings, policy = load(None, {"upstream": url}, {})
        self.manager = WorkloadManager(policy, settings, time.monotonic())
        self.store = Store(settings, self.manager)
        self.client = Client(Owner(), 42, "alice", "test", "10.0.0.1")
        self._loop = loop

    def run(self, count=1, text=b"SELECT * FROM t", finish=True):
        for _ in range(count):
            query = Query(self.client, classify(text), text, time.monotonic())
            self.manager.submit(query, time.monotonic())
            if finish:
                self.manager.finish(query, COMPLETED, time.monotonic())

    def write(self):
        self._loop.run(self.store.write_round())
        return self.store.available


@pytest.fixture
def loop():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner


@pytest.fixture
def install(db, loop):
    async def run(name):
        connection = await connect(db.url("postgres", name), "test")
        await schema.install(connection, CONTROL_ROLE, None)
        await connection.close()

    return lambda name="test": loop.run(run(name))


@pytest.fixture
def recorder(db, loop):
    made = []

    def make(port=db.port, name="test"):
        made.append(Recorder(loop, connection_url(port, CONTROL_ROLE, name, PASSWORD)))
        return made[-1]

    yield make
    for each in made:
        loop.run(each.store.close())


def test_a_round_that_has_had_its_time_rests_no_more(db, install, recorder, loop, monkeypatch):
    install()
    monkeypatch.setattr("pgwlm.control.store.store.WRITE_INTERVAL", 0.0)
    monkeypatch.setattr(writer, "_REST_SECONDS", 3600.0)
    proxy = recorder()
    proxy.run(200)
    loop.run(asyncio.wait_for(proxy.store.write_round(), 30))
    assert db.rows(STORED) == [(200, 200)]


def test_a_change_of_server_during_a_round_lets_it_finish(install, recorder, monkeypatch):
    install()
    r = recorder()
    write_totals = writer.Writer.write_totals

    async def interrupted(self):
        r.store.reconnect()
        await write_totals(self)

    monkeypatch.setattr(writer.Writer, "write_totals", interrupted)
    assert r.write()


def test_history_keeps_what_a_replay_needs(db, install, recorder):
    install()
    r = recorder()
    r.manager.routing.roles = {"alice": frozenset({"alice", "bi"})}
    r.client.application_name = "tool"
    r.client.settings = {"query_group": "etl", "priority": "low"}
    text = "SELECT \"é\t\\\", 7 FROM t /* controller='a%00b' */".encode()
    r.run(text=text)
    assert r.write()
    assert db.rows(
        "SELECT user_name, roles, database, application_name, client_address, pid, query_group,"
        " settings, tags, kind, is_read, is_light, fingerprint, outcome, would_wait, metrics,"
        " querytxt FROM wlm.svv_wlm_query_history"
    ) == [
        (
            *("alice", ["alice", "bi"], "test", "tool", "10.0.0.1", 42, "etl", {"priority": "low"}),
            *(
                {"tool": "sqlcommenter", "controller": "ab"},
                "select",
                True,
                False,
                classify(text).fingerprint,
            ),
            *("completed", False, None, 'SELECT "é\t\\", $1 FROM t'),
        )
    ]


def test_text_that_the_database_cannot_hold_costs_no_rows(db, install, recorder):
    db.execute("CREATE DATABASE western ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    install("western")
    r = recorder(name="western")
    r.client.application_name = "\udcff"
    r.run(text="/* a='漢' */ SELECT é漢".encode() + b"\xff")
    assert r.write()
    found = db.connect(dbname="western").execute("SELECT querytxt FROM wlm.svv_wlm_query_history")
    assert found.fetchall() == [("SELECT é??",)]


def test_a_commit_whose_reply_was_lost_is_not_stored_twice(db, install, recorder, monkeypatch):
    install()
    r = recorder()
    write_history = writer.Writer.write_history

    async def unanswered(self, batch):
        await write_history(self, batch)
        raise asyncpg.ConnectionDoesNotExistError("connection was closed")

    r.run(3)
    with monkeypatch.context() as patch:
        patch.setattr(writer.Writer, "write_history", unanswered)
        assert not r.write()
    r.run(2)
    assert r.write()
    assert (db.rows(STORED), r.store.lost) == ([(5, 5)], 0)


def test_a_locked_store_keeps_a_bounded_backlog_and_counts_the_rest(
    db, install, recorder, monkeypatch
):
    monkeypatch.setattr(backlog, "BATCH_RECORDS", 10)
    monkeypatch.setattr(backlog, "MAX_RECORDS", 50)
    install()
    r = recorder()
    with db.admin.transaction():
        db.execute("LOCK wlm.query_log")
        r.run(3 * journal.KEPT_PER_SECOND)
        assert not r.write()
    assert r.write()
    [(stored, _)], [(skipped, lost)] = db.rows(STORED), db.rows(GAPS)
    assert 40 < stored <= 50
    assert (skipped, lost) == (r.manager.journal.skipped, r.store.lost)
    assert stored + skipped + lost == 3 * journal.KEPT_PER_SECOND


def test_a_dropped_store_counts_its_losses_and_recovers(db, install, recorder):
    install()
    r = recorder()
    assert r.write()
    db.execute("DROP SCHEMA wlm CASCADE")
    r.run(4)
    assert not r.write()
    assert not r.write()
    install()
    r.run(2)
    assert r.write()
    assert (db.rows(STORED), db.rows(GAPS), r.store.lost) == ([(2, 2)], [(0, 4)], 4)


def test_proxies_never_share_a_query_id(db, install, recorder, monkeypatch):
    monkeypatch.setattr(query_ids, "RANGE", 10)
    install()
    recorders = [recorder(), recorder(), recorder()]
    for count in (3, 1, 25, 4, 4, 4):  # some before the first range, and some past its end
        for r in recorders:
            r.run(count)
            assert r.write()
    assert db.rows(STORED) == [(123, 123)]


def test_ids_never_repeat_after_a_restart_without_the_schema(db, install, recorder, monkeypatch):
    monkeypatch.setattr(query_ids, "RANGE", 10)
    given = []

    def run(r, count):
        for _ in range(count):
            r.run()
            given.append(r.client.query.id)
            r.write()

    for _ in range(2):
        run(recorder(), 3)
    assert max(given) < 2**53
    install()
    stranded = recorder()
    assert stranded.write()
    db.execute(f"REVOKE ALL ON wlm.proxies FROM {CONTROL_ROLE}")
    run(stranded, 15)
    install()
    successor = recorder()
    assert successor.write()
    run(successor, 15)
    assert len(set(given)) == len(given)
    assert db.value("SELECT max(query) FROM wlm.query_log") < 100


def test_a_connection_that_ends_between_two_writes_leaves_no_stray_error(
    db, install, recorder, loop, monkeypatch, caplog
):
    install()
    r = recorder()

    async def rest(_):
        copying = "application_name = 'pgwlm store' AND query LIKE 'COPY%'"
        db.execute(f"SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE {copying}")
        await asyncio.sleep(0.01)

    r.run(300)
    with monkeypatch.context() as patch:
        patch.setattr(writer.Writer, "_rest", rest)
        patch.setattr(writer, "SLICE_SECONDS", 3600.0)
        patch.setattr("pgwlm.control.store.store.WRITE_INTERVAL", 3600.0)
        assert not r.write()
    assert r.write()
    gc.collect()
    assert [each.getMessage() for each in caplog.records if each.levelname == "ERROR"] == []
    assert db.rows(STORED) == [(300, 300)]


def test_a_set_of_roles_is_stored_once_and_outlasts_its_rows(db, install, recorder):
    install()
    r = recorder()
    many = sorted(f"tenant_{n * 7919 % 10007}" for n in range(5000))
    for roles in (many, ["alice"], many):
        r.manager.routing.roles = {"alice": frozenset(roles)}
        r.run(100)
        assert r.write()
    assert db.value("SELECT pg_total_relation_size('wlm.query_log')") < 300 * 1000
    history = "SELECT roles, count(*) FROM wlm.svv_wlm_query_history GROUP BY 1 ORDER BY 2"
    assert db.connect().execute(history).fetchall() == [(["alice"], 100), (many, 200)]
    assert db.connect(db.role("bob")).execute("TABLE wlm.visible_role_sets").fetchall() == []
    for age, left in (("7 days 1 hour", 2), ("8 days", 0)):
        db.execute("UPDATE wlm.role_sets SET used_at = wlm.sysdate() - %s::interval", [age])
        assert recorder().write()
        assert db.value("SELECT count(*) FROM wlm.role_sets") == left


def test_a_live_row_is_written_once_and_yet_stays_current(db, install, recorder, monkeypatch):
    monkeypatch.setattr("pgwlm.control.store.store._SECONDS_PER_LIVE_ROW", 0.0)
    install()
    r = recorder()
    r.run(finish=False)

    def written():
        assert r.write()
        return db.rows(
            "SELECT (SELECT xmin::text FROM wlm.live_queries), exec_time, duration, state"
            " FROM wlm.stv_wlm_query_state, wlm.stv_recents"
        )

    [first], [second] = written(), written()
    assert first[0] == second[0] and first[1] < second[1] and first[2] < second[2]
    r.client.query.run.rows = 1
    assert written()[0][3] == "Returning"
    db.execute("DELETE FROM wlm.live_queries")  # as another proxy does after a long silence
    written()
    assert len(written()) == 1


def test_old_history_is_removed(db, install, recorder, monkeypatch):
    monkeypatch.setattr(writer, "EXPIRY_ROWS", 2)
    install()
    first = recorder()
    first.run(6)
    first.write()
    db.execute(
        "UPDATE wlm.query_log SET arrived_at = arrived_at - (query + 4.5) * interval '1 day'"
    )
    second = recorder()
    for _ in range(3):
        second.write()
    assert db.rows("SELECT query FROM wlm.query_log ORDER BY 1") == [(1,), (2,)]


def test_the_live_rows_of_a_dead_proxy_vanish(db, install, recorder, tcp_relay):
    install()
    relay = tcp_relay(db.port)
    dying, living = recorder(relay.port), recorder()
    for r in (dying, living):
        r.run(finish=False)
        r.write()
    live = "SELECT count(*) FROM wlm.stv_wlm_query_state"
    assert db.value(live) == 2
    relay.cut()
    wait_until(lambda: db.value(live) == 1)
    db.execute("UPDATE wlm.proxies SET seen_at = now() - interval '1 minute'")
    assert db.value(live) == 0


def test_clients_carry_on_while_the_store_is_stuck_and_exit_stores_the_rest(db, proxy, gate):
    db.install()
    db.execute(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0"
        f" AS $$ BEGIN PERFORM {gate.call}; RETURN NULL; END $$;"
        "CREATE TRIGGER stall AFTER INSERT ON wlm.query_intake EXECUTE FUNCTION stall()"
    )
    p = proxy()
    alice = p.connect()
    alice.execute("SELECT 0")
    wait_until(lambda: db.rows("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
    assert [alice.execute(f"SELECT {n}").fetchone()[0] for n in range(50)] == list(range(50))
    assert alice.execute("SELECT count(*) FROM stl_query").fetchone() == (0,)
    gate.open()
    alice.execute("SELECT 'last'")
    assert p.stop() == 0
    assert db.rows(STORED) == [(53, 53)]
