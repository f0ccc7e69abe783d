"""Routing and slots, through a real proxy."""

import time

import psycopg
import pytest

from tests.harness import background, wait_until, wire
from tests.harness.overlap import SPAN, most_at_once

ONE_SLOT = '[[queue]]\nname = "q"\nquery_concurrency = 1\n'
LABELLED = """
[[queue]]
name = "bi"
user_group = ["bi_*"]
user_group_wild_card = true
query_concurrency = 1

[[queue]]
name = "etl"
query_group = ["etl"]
query_concurrency = 3

[[queue]]
name = "rest"
query_concurrency = 1
"""


def queue_of(proxy, run):
    """The one queue whose count of finished queries `run` raises."""

    def counts():
        finished = [each for each in proxy.samples() if each.name == "pgwlm_queries_total"]
        queues = {each.labels["queue"] for each in finished}
        return {
            q: sum(each.value for each in finished if each.labels["queue"] == q) for q in queues
        }

    before = counts()
    run()
    (queue,) = [name for name, count in counts().items() if count > before[name]]
    return queue


def routed(proxy, connection, sql="SELECT 1"):
    return queue_of(proxy, lambda: connection.execute(sql))


def test_the_server_never_runs_more_than_the_slots(proxy):
    p = proxy('[[queue]]\nname = "q"\nquery_concurrency = 3\n')
    clients = [p.connect() for _ in range(50)]
    runs = [background(each.execute, f"SELECT {SPAN} FROM pg_sleep(0.05)") for each in clients]
    assert most_at_once(run.result().fetchone() for run in runs) == 3
    assert p.metric("pgwlm_queries_total", queue="q", outcome="completed") == 50


def test_routing_by_role_label_and_default(db, proxy):
    db.role("bi_team", options="NOLOGIN")
    db.role("analysts", "bi_team", options="NOLOGIN")
    db.role("bob", "analysts")
    p = proxy(LABELLED)
    alice, bob, admin = p.connect(), p.connect("bob"), p.connect("postgres")
    assert [routed(p, each) for each in (alice, bob, admin)] == ["rest", "bi", "rest"]
    for each in (alice, bob):
        each.execute("SET query_group TO 'etl'")
    assert [routed(p, each) for each in (alice, bob)] == ["etl", "bi"]
    for each in (alice, admin):
        each.execute("SET query_group TO 'superuser'")
    assert [routed(p, each) for each in (alice, admin)] == ["rest", "superuser"]

    admin.execute("RESET query_group; SET SESSION AUTHORIZATION bob")
    assert routed(p, admin) == "bi"
    db.role("carol", "bi_team")
    assert routed(p, p.connect("carol")) == "bi"  # at once, though the role is new


def test_query_group_is_a_setting_like_any_other(db, proxy):
    p = proxy(LABELLED)
    client = p.connect()

    def shown():
        cursor = client.execute("SHOW query_group")
        assert cursor.description[0].name == "query_group"
        return cursor.fetchone()[0], routed(p, client)

    assert shown() == ("", "rest")
    client.execute("BEGIN; SET LOCAL query_group = 'etl'")
    assert shown() == ("etl", "etl")
    client.execute("COMMIT")
    assert shown() == ("", "rest")

    client.execute("BEGIN; SET query_group = 'etl'; SAVEPOINT s; RESET query_group")
    assert shown() == ("", "rest")
    client.execute("ROLLBACK TO s")
    assert shown() == ("etl", "etl")
    client.execute("ROLLBACK")
    assert shown() == ("", "rest")

    for undo in ("RESET ALL", "DISCARD ALL", "RESET query_group"):
        client.execute("SELECT set_config('query_group', 'etl', false)")
        assert shown() == ("etl", "etl")
        client.execute(undo)
        assert shown() == ("", "rest")

    assert routed(p, client, "SET query_group = 'etl'; SELECT 1; RESET query_group") == "etl"
    assert routed(p, p.connect(options="-c query_group=etl")) == "etl"
    p.connect("postgres").execute("ALTER ROLE alice SET query_group TO 'etl'")
    assert routed(p, p.connect()) == "etl"


def test_a_comment_labels_the_rest_of_its_transaction(proxy):
    p = proxy(LABELLED)
    client = p.connect()
    assert routed(p, client, "/* query_group='etl' */ SELECT 1") == "etl"
    assert routed(p, client) == "rest"
    with client.transaction():
        assert routed(p, client, "SELECT 1 /* query_group='etl' */") == "etl"
        assert routed(p, client) == "etl"
    assert routed(p, client) == "rest"


def test_routing_by_tool_and_statement(db, proxy):
    db.role("bob")
    p = proxy("""
        [[queue]]
        name = "dbt"
        tags = { app = "dbt" }
        restrict_to = ["alice"]
        [[queue]]
        name = "loads"
        [[queue.match]]
        application_name = "loader"
        statement_kind = "insert"
        [[queue]]
        name = "rest"
    """)
    db.execute("CREATE TABLE t (n int)")
    alice, bob = p.connect(), p.connect("bob")
    tagged = '/* {"app": "dbt", "node_id": "model.a"} */ CREATE TEMP TABLE x AS SELECT 1'
    with alice.transaction():
        assert routed(p, alice, tagged) == "dbt"
        assert routed(p, alice, "INSERT INTO t SELECT * FROM x") == "dbt"
    assert routed(p, bob, tagged) == "rest"
    assert routed(p, bob, "INSERT INTO t VALUES (1)") == "rest"
    bob.execute("SET application_name = 'loader'")
    assert routed(p, bob, "INSERT INTO t VALUES (1)") == "loads"
    assert routed(p, bob, "SELECT * FROM t") == "rest"


def test_slot_count_takes_several_slots(proxy, gate):
    p = proxy(LABELLED)
    client = p.connect(options="-c query_group=etl")
    client.execute("SET wlm_query_slot_count TO 4")
    with pytest.raises(psycopg.errors.InvalidParameterValue, match='3 slots of queue "etl"'):
        client.execute("SELECT 1")
    client.execute("SET wlm_query_slot_count TO 2")
    held = gate.hold(client)
    assert p.running("etl") == 2
    gate.open()
    held.result()


def test_rolling_back_to_a_savepoint_brings_no_other_queues_setting_back(proxy):
    p = proxy(
        '[[queue]]\nname = "big"\nstatement_text = "big"\nquery_concurrency = 1\n'
        f'settings = {{ work_mem = "7MB" }}\n{ONE_SLOT}'
    )
    client = p.wire()
    show = "SELECT current_setting('work_mem')"
    usual = client.query(show).rows
    client.query("BEGIN")
    assert client.query(f"SAVEPOINT a; {show} AS big").rows == [("7MB",)]
    assert client.query(show).rows == usual
    client.query("ROLLBACK TO a")
    assert client.query(show).rows == usual
    client.query("SET LOCAL work_mem = '7MB'; SAVEPOINT b")
    client.query("ROLLBACK TO b")
    assert client.query(show).rows == [("7MB",)]


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_queue_sets_a_custom_parameter_that_the_session_has_never_heard_of(proxy, autocommit):
    p = proxy("""
        [[queue]]
        name = "etl"
        query_group = "etl"
        query_concurrency = 2
        settings = { "app.lane" = "slow" }
    """)
    client = p.connect(autocommit=autocommit)
    sql = "SELECT current_setting('app.lane', true)"
    assert client.execute(f"/* query_group='etl' */ {sql}").fetchone() == ("slow",)
    client.commit()
    assert client.execute(sql).fetchone() == ("",)


def test_queue_settings_come_and_go_without_losing_the_clients_own(proxy):
    p = proxy("""
        memory = "400MB"
        [[queue]]
        name = "etl"
        query_group = "etl"
        query_concurrency = 2
        memory_percent_to_use = 80
        settings = { jit = "off", temp_file_limit = "1GB" }
        [[queue]]
        name = "rest"
        query_concurrency = 5
        memory_percent_to_use = 20
    """)
    client = p.connect()

    def settings(label=""):
        sql = f"{label} SELECT current_setting('work_mem'), current_setting('jit')"
        return client.execute(sql).fetchone()

    etl = "/* query_group='etl' */"
    client.execute("SET jit = on")
    assert settings() == ("4MB", "on")
    assert settings(etl) == ("40MB", "off")
    client.execute("SET work_mem = '1GB'")
    assert settings(etl) == ("40MB", "off")
    assert settings() == ("4MB", "on")
    client.execute("BEGIN")
    client.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SAVEPOINT s")
    assert settings(etl) == ("40MB", "off")
    client.execute("ROLLBACK TO s")
    assert settings(etl) == ("40MB", "off")
    client.execute("COMMIT")
    assert settings() == ("4MB", "on")
    client.execute("DISCARD ALL")
    assert settings(etl) == ("40MB", "off")
    client.execute(f"{etl} VACUUM pg_catalog.pg_am")


def test_a_full_queue_passes_pings_catalog_queries_and_kills(proxy, gate):
    p = proxy(ONE_SLOT)
    holder, waiter, third = p.connect(), p.connect(), p.connect()
    held = gate.hold(holder)
    waiting = background(waiter.execute, "SELECT pg_sleep(0)")
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    for sql in ("", "SELECT 1", "SELECT version()", "BEGIN; SHOW jit; COMMIT", "LISTEN x"):
        third.execute(sql)
    p.psql("-c", r"\dt", "-c", r"\du")
    for victim, run in ((waiter, waiting), (holder, held)):
        third.execute("SELECT pg_terminate_backend(%s)", [victim.info.backend_pid])
        with pytest.raises(psycopg.OperationalError):
            run.result()


def test_a_heavy_catalog_query_cannot_stay_in_the_short_lane(db, proxy, gate):
    p = proxy(ONE_SLOT)
    held = gate.hold(p.connect())
    client = p.connect()
    sql = "SELECT count(*) FROM pg_proc a, pg_proc b, pg_proc c"
    heavy = background(client.execute, sql)
    p.wait_for_metric("pgwlm_queue_running", 1, queue="short query queue")
    p.wait_for_metric("pgwlm_queue_running", 0, queue="short query queue")
    assert p.running("q") + p.waiting("q") == 2
    client.cancel_safe()
    with pytest.raises(psycopg.errors.QueryCanceled):
        heavy.result()
    gate.open()
    held.result()


@pytest.mark.parametrize(
    ("take", "release"),
    [
        ("BEGIN; UPDATE t SET n = 1", "COMMIT"),
        ("SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)"),
    ],
)
@pytest.mark.parametrize("other_queue", ["", "etl"])
def test_a_lock_holder_is_admitted_over_the_limit(db, proxy, take, release, other_queue):
    db.execute("CREATE TABLE t AS SELECT 0 AS n")
    p = proxy("sample_interval = '50ms'\n" + LABELLED.replace("= 3", "= 1"))
    holder, blocked = p.connect(), p.connect()
    holder.execute(take)
    runs = [background(blocked.execute, f"{take}; {release}")]
    if other_queue:  # the cycle passes through a second queue's slot and a second lock
        wait_until(lambda: db.active(take))
        second = p.connect(options=f"-c query_group={other_queue}")
        runs.append(background(second.execute, f"{take}; {release}"))
        holder.execute(f"SET query_group = '{other_queue}'")
    wait_until(lambda: len(db.active(take)) == len(runs))
    holder.execute("SELECT * FROM t")
    holder.execute(release)
    for run in runs:
        run.result()
    assert p.metric("pgwlm_admitted_over_limit_total") >= 1


def test_a_holder_stalled_on_its_client_lends_out_its_slot(db, proxy):
    db.execute("CREATE TABLE t (n int)")
    p = proxy(ONE_SLOT)
    with (
        p.connect().cursor().copy("COPY t FROM STDIN") as target,
        p.connect().cursor().copy("COPY (SELECT generate_series(1, 1000)) TO STDOUT") as source,
    ):
        for chunk in source:
            target.write(chunk)
    assert db.value("SELECT count(*) FROM t") == 1000


def test_a_wait_ends_in_one_notice_and_then_one_error(db, proxy, gate):
    db.execute("CREATE TABLE t (n int)")
    p = proxy(f"wait_notice_after = '50ms'\n{ONE_SLOT}max_queue_time = '1s'")
    client = p.wire()
    client.query("BEGIN; INSERT INTO t VALUES (1)")
    held = gate.hold(p.connect())
    client.send(wire.extended("INSERT INTO t VALUES (2)"))
    reply = client.read_until("E")
    assert reply.tags == "NE"
    assert 'queue "q", position 1' in reply.notices[0]["M"]
    assert reply.sqlstate == "57014"
    assert "max_queue_time" in reply.error["M"]
    client.send(wire.extended("COMMIT"))
    assert client.is_silent()
    reply = client.exchange(wire.SYNC)
    assert (reply.tags, reply.status) == ("Z", "E")
    assert client.query("COMMIT")[0].body == b"ROLLBACK\0"

    # The transaction that a refused batch would have opened fails too, so nothing after it commits.
    assert client.query("BEGIN; INSERT INTO t VALUES (3)").status == "E"
    gate.open()
    held.result()
    assert db.rows("SELECT * FROM t") == []


def test_a_queue_caps_its_waiters_and_connections(proxy, gate):
    p = proxy(f"{ONE_SLOT}max_waiting = 1\nmax_connections = 3")
    holder, waiter, extra = p.connect(), p.connect(), p.connect()
    runs = [gate.hold(holder), background(waiter.execute, gate.sql)]
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    with pytest.raises(psycopg.errors.ConfigurationLimitExceeded, match='queue "q" is full'):
        extra.execute(gate.sql)
    with pytest.raises(psycopg.OperationalError, match='too many connections for queue "q"'):
        p.connect()
    gate.open()
    assert [run.result().rowcount for run in runs] == [1, 1]


def test_the_servers_timeouts_do_not_count_the_wait(db, proxy, gate):
    db.execute("CREATE TABLE t (n int)")
    p = proxy(ONE_SLOT)
    held = gate.hold(p.connect())
    prepared, idle = p.wire(), p.wire()
    prepared.query("SET statement_timeout = 1000")
    prepared.send(wire.parse("SELECT * FROM t"), wire.FLUSH)
    prepared.read_until("1")
    prepared.send(wire.bind(), wire.execute(), wire.SYNC)
    begin = wire.query("SET idle_in_transaction_session_timeout = 1000; BEGIN")
    idle.send(begin, wire.query("SELECT * FROM t"))
    idle.read_until()
    p.wait_for_metric("pgwlm_queue_waiting", 2, queue="q")
    time.sleep(1.2)  # there is nothing to observe: the timeouts must not fire
    gate.open()
    held.result()
    assert prepared.read_until().tags == "2CZ"
    assert idle.read_until().tags == "TCZ"


def test_a_waiting_listener_gets_its_notifications(db, proxy, gate):
    p = proxy(ONE_SLOT)
    listener = p.wire()
    listener.query("LISTEN news")
    db.execute("NOTIFY news")
    assert listener.read().tag == "A"
    held = gate.hold(p.connect())
    listener.send(wire.query("SELECT pg_sleep(0)"))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
    db.execute("NOTIFY news")
    assert listener.read().tag == "A"
    gate.open()
    held.result()
    assert listener.read_until().tags == "TDCZ"


def test_a_reload_grows_shrinks_renames_and_removes_queues(proxy, gate):
    p = proxy(ONE_SLOT)
    idle = p.connect()
    idle.execute("SELECT 1")
    runs = [background(p.connect().execute, gate.sql) for _ in range(4)]
    p.wait_for_metric("pgwlm_queue_waiting", 3, queue="q")

    assert p.reload(ONE_SLOT.replace("= 1", "= 2"))
    gate.wait(2)
    assert not p.reload("[[queue]]\nquery_concurency = 9")
    assert p.reload(ONE_SLOT)
    assert (p.running("q"), p.waiting("q")) == (2, 2)
    assert p.metric("pgwlm_queries_total", queue="q") == 1

    assert p.reload('[[queue]]\nname = "renamed"\nquery_concurrency = 3')
    gate.wait(3)
    runs.append(background(idle.execute, gate.sql))
    p.wait_for_metric("pgwlm_queue_waiting", 2, queue="renamed")
    assert p.running("renamed") == 3
    gate.open()
    assert [run.result().rowcount for run in runs] == [1] * 5


def test_observe_mode_holds_cancels_and_sets_nothing(proxy, gate):
    rule = '[[queue.rules]]\nrule_name = "slow"\npredicate = "query_execution_time > 0"\n'
    p = proxy(f'memory = "1GB"\n{ONE_SLOT}{rule}action = "abort"', "--observe")
    runs = [gate.hold(p.connect()) for _ in range(3)]
    p.wait_for_log('rule would have acted rule="slow" action="abort"')
    assert p.connect().execute("SELECT current_setting('work_mem')").fetchone() == ("4MB",)
    gate.open()
    assert [run.result().rowcount for run in runs] == [1] * 3
