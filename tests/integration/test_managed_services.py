"""Stand-ins for what managed services do differently."""

import time

import pytest

from pgwlm.cli.sandbox.cluster import connection_url
from pgwlm.relay.backend import GATEWAY_CANCEL_SECONDS
from tests.harness import CONTROL_ROLE, PASSWORD, background, run_pgwlm, wait_until, wire
from tests.harness.gateway import Gateway

MAIN = '[[queue]]\nname = "main"\nquery_concurrency = 1\n'


@pytest.fixture
def gateway(db, cleanup):
    made = Gateway(db.port)
    cleanup.callback(made.close)
    return made


@pytest.mark.parametrize(
    ("function", "said"),
    [
        ("pg_last_wal_replay_lsn", "it reports"),
        ("pg_current_wal_insert_lsn", "the upstream reports"),
    ],
)
def test_a_replica_that_is_useless_without_wal_positions_is_pointed_out(
    new_db, new_replica, proxy, function, said
):
    db = new_db()
    db.execute(f"REVOKE EXECUTE ON FUNCTION {function} FROM PUBLIC")
    replica = new_replica(db)
    p = proxy("", "--replica", f"postgresql://127.0.0.1:{replica.port}", db=db)
    p.wait_for_log(f"replica 127.0.0.1:{replica.port} will take no statements, because {said} no")


def test_a_named_administrator_gets_past_a_full_queue_and_nobody_else_does(db, proxy, gate):
    db.role("admin", "rds_superuser")
    p = proxy(
        'superuser_queue_roles = "rds_superuser"\n[[queue]]\nname = "main"\nquery_concurrency = 1'
    )
    gate.hold(p.connect())
    admin, other = p.connect("admin"), p.connect()
    for connection in (admin, other):
        connection.execute("SET query_group = 'superuser'")
    waiter = background(other.execute, gate.sql)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="main")
    gate.hold(admin)
    assert p.running("superuser") == 1
    gate.open()
    waiter.result(20)


def test_behind_a_gateway_backends_are_known_by_their_real_pids(db, proxy, gateway, gate):
    rule = 'rule_name = "blocked"\npredicate = "query_blocked_time > 0.1"\naction = "abort"\n'
    p = proxy(f"{MAIN}[[queue.rules]]\n{rule}", via=gateway, control="postgres")
    for client in (p.wire(), p.wire()):
        assert client.query("SELECT pg_backend_pid()").rows == [(str(client.pid),)]
        assert '"blocked"' in client.query(gate.sql).error["M"]
    unsized = proxy(via=gateway, control="postgres", env={"PGWLM_CORES": ""})
    assert "read from the server's /proc" in unsized.log()


def test_behind_a_gateway_no_cancel_hits_the_next_statement(db, proxy, gateway, gate):
    p = proxy(MAIN, via=gateway)
    client, later = p.wire(), db.gate()
    client.send(wire.query(gate.sql))
    gate.wait()
    gateway.passes_cancels.clear()
    client.cancel()
    gate.open()
    client.read_until()
    client.send(wire.query(later.sql))
    later.wait()
    gateway.pass_cancels_on()
    later.open()
    assert client.read_until().error is None


def test_a_cancel_that_only_the_gateway_can_deliver_holds_the_next_statement_until_it_lands(
    proxy, gateway, gate
):
    client = proxy(MAIN, via=gateway).wire("postgres")  # the control role may not signal it
    client.send(wire.query(gate.sql), wire.query("SELECT 1"))
    gate.wait()
    began = time.monotonic()
    background(client.cancel)
    assert client.read_until().sqlstate == "57014"
    assert client.read_until().rows == [("1",)]
    assert time.monotonic() - began < GATEWAY_CANCEL_SECONDS

    client.send(wire.query(gate.sql), wire.query("SELECT 1"))
    gate.wait()
    gateway.passes_cancels.clear()
    began = time.monotonic()
    background(client.cancel)
    wait_until(lambda: len(gateway.cancels) == 2)
    gate.open()
    assert client.read_until().error is None
    assert client.read_until().rows == [("1",)]
    assert time.monotonic() - began > GATEWAY_CANCEL_SECONDS / 2


@pytest.mark.parametrize("ends_by_itself", [False, True])
def test_a_rules_cancel_that_the_gateway_is_slow_with_hits_nothing_else(
    proxy, gateway, gate, ends_by_itself
):
    gateway.cancel_delay = GATEWAY_CANCEL_SECONDS + 0.5
    limited = (
        '[[queue]]\nname = "limited"\nquery_group = ["limited"]\nmax_execution_time = "100ms"\n'
    )
    p = proxy(f"{limited}query_concurrency = 1\n{MAIN}", via=gateway)
    client = p.wire("postgres", options="-c query_group=limited")
    innocent = ("SET query_group = 'other'", "SELECT pg_sleep(1)")
    client.send(*map(wire.query, (gate.sql, *innocent)))
    wait_until(lambda: gateway.cancels)
    if ends_by_itself:
        gate.open()
    assert (client.read_until().error is None) == ends_by_itself
    assert [client.read_until().error for _ in innocent] == [None, None]
    assert len(gateway.cancels) == 1


def test_behind_a_gateway_no_users_function_stands_in_for_a_built_in_one(db, proxy, gateway):
    db.connect().execute(
        "CREATE FUNCTION pg_is_in_recovery() RETURNS bool LANGUAGE sql AS 'SELECT true'"
    )
    db.execute("ALTER DATABASE test SET search_path = public, pg_catalog")
    assert "is a standby" not in proxy(via=gateway).settled_log()


def test_an_ordinary_server_is_asked_for_a_pid_once_and_may_refuse(db, proxy):
    db.execute("ALTER ROLE alice SET log_statement = 'all'")
    db.execute("REVOKE EXECUTE ON FUNCTION pg_backend_pid FROM PUBLIC")
    db.execute(f"GRANT EXECUTE ON FUNCTION pg_backend_pid TO {CONTROL_ROLE}")
    p, start = proxy(), len(db.cluster.log())
    assert p.wire().query("SELECT 1").rows == [("1",)]
    db.execute("GRANT EXECUTE ON FUNCTION pg_backend_pid TO PUBLIC")
    for _ in range(3):
        p.wire()
    asked = "statement: SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT"
    assert db.cluster.log()[start:].count(asked) == 2


@pytest.mark.parametrize("only_plain", [True, False])
def test_install_sends_the_password_itself_only_where_it_must(db, gateway, only_plain):
    gateway.refuses_verifiers = only_plain
    db.execute("ALTER DATABASE test SET log_statement = 'ddl'")
    url = connection_url(gateway.port, "postgres", db.name, PASSWORD)
    secret, start = "it's a \\secret", len(db.cluster.log())
    done = run_pgwlm(
        *("install", "--upstream", url, "--control-role", "fresh"),
        env={"PGWLM_CONTROL_PASSWORD": secret},
        check=True,
    )
    db.connect("fresh", password=secret).execute("TABLE wlm.proxies")
    assert (b"secret" in gateway.heard) == ("no hashed passwords" in done.stderr) == only_plain
    assert "secret" not in db.cluster.log()[start:]


def test_whoever_created_a_role_is_not_routed_as_its_member(db, proxy, gate):
    db.role("admin", options="LOGIN CREATEROLE")
    db.connect("admin").execute("CREATE ROLE loaders")  # from 16 on, this grants it to admin
    policy = '[[queue]]\nname = "loads"\nuser_group = ["loaders"]\nquery_concurrency = 2\n' + MAIN
    watched, unwatched = proxy(policy), proxy(policy, control="nobody", ready=False)
    for p in (watched, unwatched):  # the second asks for a client's roles at its login
        gate.hold(p.connect("admin"))
        assert (p.running("loads"), p.running("main")) == (0, 1)
