"""A list of hosts as the upstream, and a standby."""

import asyncio
import json
import socket
from contextlib import suppress

import psycopg
import pytest

from pgwlm.control import connect
from tests.harness import CONTROL_ROLE, PASSWORD, background, wait_until, wire

ONE_SLOT = '[[queue]]\nname = "main"\nquery_concurrency = 1\n'


def upstream(*ports, options=""):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return "--upstream", f"postgresql://{CONTROL_ROLE}:{PASSWORD}@{hosts}/test?{options}"


def port_reached(p):
    with suppress(psycopg.OperationalError), p.connect(connect_timeout=2) as connection:
        return connection.execute("SELECT inet_server_port()").fetchone()[0]


@pytest.mark.parametrize("failure", ["stops", "falls silent"])
def test_logins_and_history_follow_a_promotion(new_db, new_replica, proxy, tcp_relay, failure):
    db = new_db()
    db.install()
    db.execute("CREATE TABLE t (n int)")
    standby, network = new_replica(db), tcp_relay(db.port)
    p = proxy(ONE_SLOT, *upstream(standby.port, network.port), db=db)
    assert port_reached(p) == db.port
    stranded = p.wire()
    stranded.send(wire.query("SELECT pg_sleep(600)"))
    p.wait_for_metric("pgwlm_queue_running", 1, queue="main")

    if failure == "stops":
        db.cluster.stop()
        p.wait_for_log(f"cannot ask 127.0.0.1:{network.port}")
    else:
        network.stall()
    assert "failing over" not in p.log()
    standby.sql("SELECT pg_promote()")
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the new primary")
    assert stranded.read_to_end().rows == []
    p.connect().execute("INSERT INTO t VALUES (1)")
    p.wait_ready()
    stored = "SELECT count(*) FROM wlm.svv_wlm_query_history h WHERE h::text LIKE '%INSERT INTO t%'"
    wait_until(lambda: standby.sql(stored, "test") == "1", "history on the new primary")
    assert p.reload()
    assert port_reached(p) == standby.port


def test_a_replaced_primary_that_comes_back_is_not_failed_over_to(new_db, new_replica, proxy):
    db = new_db()
    standby = new_replica(db)
    p = proxy("", *upstream(db.port, standby.port), db=db)
    db.cluster.stop()
    standby.sql("SELECT pg_promote()")
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the new primary")
    db.cluster.start()
    p.wait_for_log(f"127.0.0.1:{db.port} runs as a primary, but")
    assert port_reached(proxy("", *upstream(db.port, standby.port), db=db)) == standby.port

    standby.stop()
    p.wait_for_log(f"cannot ask 127.0.0.1:{standby.port} for its role: cannot connect")
    assert p.reload() and p.reload()  # the proxy chooses its server between the two
    assert port_reached(p) is None
    standby.start()
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the primary again")
    assert p.log().count("failing over") == 1

    standby.stop()
    (standby.data / "standby.signal").touch()  # as in a switchover
    standby.start()
    asked = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgwlm failover'"
    wait_until(lambda: standby.sql(asked) == "2", "both proxies to ask for its role")
    assert p.reload() and p.reload()
    assert port_reached(p) != db.port


def test_readiness_tells_a_refused_control_role_from_a_server_that_is_down(db, proxy):
    url = f"postgresql://{CONTROL_ROLE}:wrong@127.0.0.1:{db.port}/postgres"
    p = proxy("", "--upstream", url, ready=False)
    wait_until(lambda: p.get("/readyz") == (503, "PostgreSQL refuses the control connection\n"))
    assert port_reached(p) == db.port


def test_a_proxy_stays_ready_when_its_control_role_is_locked_out_later(new_db, proxy):
    db = new_db()
    p = proxy("", db=db)
    db.execute(f"ALTER ROLE {CONTROL_ROLE} NOLOGIN")
    db.execute(
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{CONTROL_ROLE}'"
    )
    p.wait_for_log("not permitted to log in")
    wait_until(lambda: p.get("/readyz")[0] == 200, "/readyz")
    assert p.metric("pgwlm_control_connection_up") == 0


def test_a_standby_is_recognised_and_used_only_as_the_url_allows(new_db, new_replica, proxy):
    db = new_db()
    standby = new_replica(db)
    unasked = proxy("", *upstream(standby.port), db=db, ready=False)
    unasked.wait_for_log("the upstream is a standby")
    assert unasked.get("/readyz") == (503, "PostgreSQL is a standby\n")
    assert port_reached(unasked) == standby.port

    strict = upstream(standby.port, options="target_session_attrs=read-write")
    refusing = proxy("", *strict, db=db, ready=False)
    with pytest.raises(ConnectionRefusedError, match=r"57P03.*target_session_attrs=read-write"):
        refusing.wire()
    assert refusing.get("/readyz") == (503, "PostgreSQL does not meet target_session_attrs\n")

    both = upstream(db.port, standby.port, options="target_session_attrs=prefer-standby")
    assert port_reached(proxy("", *both, db=db)) == standby.port

    standby.sql("SELECT pg_promote()")
    unasked.wait_ready()
    assert port_reached(refusing) == standby.port


def test_a_read_only_primary_is_served_for_want_of_a_better_one(new_db, proxy):
    db = new_db()
    db.execute(f"ALTER DATABASE {db.name} SET default_transaction_read_only = on")
    p = proxy("", *upstream(db.port, options="target_session_attrs=read-write"), db=db)
    assert (port_reached(p), p.get("/readyz")[0]) == (db.port, 200)


def test_a_read_only_control_role_does_not_hide_the_host_that_takes_writes(
    new_db, new_replica, proxy
):
    db = new_db()
    db.execute(f"ALTER ROLE {CONTROL_ROLE} SET default_transaction_read_only = on")
    hosts = upstream(new_replica(db).port, db.port, options="target_session_attrs=read-write")
    assert port_reached(proxy("", *hosts, db=db)) == db.port


def test_a_promotion_beside_a_living_primary_is_loud_and_moves_nobody(new_db, new_replica, proxy):
    db = new_db()
    standby = new_replica(db)
    hosts = upstream(db.port, standby.port, options="target_session_attrs=read-write")
    p = proxy("", *hosts, db=db)
    db.execute("CREATE TABLE t ()")
    wait_until(lambda: standby.sql("SELECT to_regclass('t')", "test") == "t", "the standby")
    standby.sql("SELECT pg_promote()")
    for each in (p, proxy("", *hosts, db=db)):
        each.wait_for_log(rf"{standby.port} has been promoted, but \S+{db.port} still .* stop ")
        assert (port_reached(each), each.get("/readyz")[0]) == (db.port, 200)
        assert each.metric("pgwlm_other_primaries") == 1
        (alarm,) = json.loads(each.get("/api/state")[1])["alarms"]
        assert f"{standby.port} has been promoted" in alarm
    assert p.reload() and p.reload()
    assert (port_reached(p), p.log().count("has been promoted")) == (db.port, 1)

    db.cluster.stop()
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the new primary")
    p.wait_for_metric("pgwlm_other_primaries", 0)


def test_a_promoted_host_that_libpq_would_choose_is_moved_to(new_db, new_replica, proxy):
    db = new_db()
    standby = new_replica(db)
    p = proxy("", *upstream(standby.port, db.port), db=db)
    assert port_reached(p) == db.port
    standby.sql("SELECT pg_promote()")
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the new primary", 5)
    p.wait_for_log(f"127.0.0.1:{db.port} runs as a primary, but")
    p.wait_for_metric("pgwlm_other_primaries", 1)


def test_an_address_that_moves_takes_new_logins_and_pgwlm_along(
    new_db, new_replica, proxy, tcp_relay
):
    db = new_db()
    db.install()
    standby, address = new_replica(db), tcp_relay(db.port)
    policy = 'pool_mode = "transaction"\npool_size = 4\n'
    p = proxy(policy, *upstream(address.port), "--fleet", "prod", db=db)
    before = [p.connect() for _ in range(6)]
    standby.sql("SELECT pg_promote()")
    address.target_port = standby.port
    after = [p.connect() for _ in range(3)]
    for _ in range(3):
        ports = [c.execute("SELECT inet_server_port()").fetchone()[0] for c in before + after]
        assert ports == [db.port] * 6 + [standby.port] * 3

    p.wait_for_log(f"127.0.0.1:{address.port} now leads to another server")
    own = f"SELECT count(*) FROM pg_stat_activity WHERE usename = '{CONTROL_ROLE}'"
    wait_until(lambda: (db.value(own), standby.sql(own)) == (0, "3"), "monitor, store and fleet")


def test_an_address_that_moves_off_a_standby_is_followed_with_no_login(
    new_db, new_replica, proxy, tcp_relay
):
    db = new_db()
    address = tcp_relay(new_replica(db).port)
    p = proxy("", *upstream(address.port), db=db, ready=False)
    assert p.get("/readyz")[0] == 503
    address.target_port = db.port
    wait_until(lambda: p.get("/readyz")[0] == 200, "readiness")


def test_work_on_a_former_server_goes_on_and_holds_no_slot_or_connection(new_db, proxy, tcp_relay):
    db, other = new_db({"max_connections": 10}), new_db({"max_connections": 10})
    address, gate = tcp_relay(db.port), db.gate()
    policy = f'pool_mode = "session"\nmax_connections = 2\n{ONE_SLOT}max_connections = 2\n'
    p = proxy(policy, *upstream(address.port), db=db)
    stranded = p.wire()
    stranded.send(wire.query(gate.sql))
    gate.wait()
    address.target_port = other.port
    first = p.wire()
    p.wait_for_log("now leads to another server")
    assert first.query("CREATE TABLE t ()").error is None
    assert p.wire().query("INSERT INTO t DEFAULT VALUES").error is None
    gate.open()
    assert stranded.read_until().error is None


def test_a_restarted_server_is_not_said_to_be_still_running(new_db, proxy):
    db = new_db()
    p = proxy("", db=db)
    db.cluster.restart()
    wait_until(lambda: port_reached(p))
    wait_until(lambda: p.log().count("control connection is up") > 1)
    assert "now leads" not in p.log()


def test_logins_find_the_primary_when_the_control_role_cannot_ask(new_db, new_replica, proxy):
    db = new_db()
    standby = new_replica(db)
    flag, url = upstream(standby.port, db.port)
    p = proxy("", flag, url.replace(f":{PASSWORD}@", ":wrong@"), db=db, ready=False)
    with pytest.raises(ConnectionRefusedError, match=rf"57P03.*:{standby.port} is a standby"):
        p.wire()
    wait_until(lambda: port_reached(p) == db.port, "logins to reach the primary")
    db.cluster.stop()
    standby.sql("SELECT pg_promote()")
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the new primary")


def test_a_smart_shutdown_is_not_held_up_and_counts_as_down(new_db, new_replica, proxy):
    db = new_db()
    db.install()
    standby = new_replica(db)
    p = proxy("", *upstream(db.port, standby.port), "--fleet", "prod", db=db)
    client, pid_file = p.wire(), db.cluster.data / "postmaster.pid"
    db.admin.close()
    stopping = background(lambda: db.cluster.stop("smart"))
    wait_until(lambda: port_reached(p) is None, "a refused login")
    wait_until(lambda: p.get("/readyz") == (503, "PostgreSQL is not reachable\n"))
    assert client.query("SELECT 1").rows == [("1",)]
    standby.sql("SELECT pg_promote()")
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the new primary")
    wait_until(lambda: not pid_file.exists(), "the server to exit")
    stopping.result()


def test_a_reload_tries_a_changed_upstream_out(db, proxy, tcp_relay):
    def naming(port):
        return f'upstream = "{upstream(port)[1]}"\n'

    p = proxy(naming(db.port), env={"PGWLM_UPSTREAM": ""})
    client = p.wire()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = naming(unused.getsockname()[1])
        assert not p.reload(dead)
        assert "the new one does not: cannot connect" in p.log()
        assert not p.reload(naming(db.port).replace(f":{PASSWORD}@", ":wrong@"))
        assert not p.reload(naming(db.port).replace("127.0.0.1", "localhost.."))
        for name in ("keepalives_idle", "keepalives_interval", "keepalives_count"):
            assert not p.reload(naming(db.port).replace("?", f"?{name}=60000"))
            assert f"refuses {name}=60000" in p.log()
        assert p.reload(naming(tcp_relay(db.port).port))  # the same server, by another address
        assert client.query("SELECT 1").rows == [("1",)]

        stranded = proxy(dead, env={"PGWLM_UPSTREAM": ""}, ready=False)
        assert stranded.reload(dead.replace("127.0.0.1", "localhost"))
    assert stranded.reload(naming(db.port))
    stranded.wait_ready()


def test_a_reload_follows_the_hosts_of_a_service_file(new_db, new_replica, proxy, tmp_path):
    db, services = new_db(), tmp_path / "services"
    standby = new_replica(db)
    listing = f"[prod]\nhost=127.0.0.1,127.0.0.1\nport={db.port},{{}}\n"
    services.write_text(listing.format(db.port))
    url = f"postgresql://{CONTROL_ROLE}:{PASSWORD}@/test?service=prod"
    p = proxy("", "--upstream", url, db=db, env={"PGSERVICEFILE": str(services)})
    services.write_text(listing.format(standby.port))
    assert p.reload("")
    db.cluster.stop()
    standby.sql("SELECT pg_promote()")
    wait_until(lambda: port_reached(p) == standby.port)


def test_a_slow_password_command_is_no_silence_of_the_host(db, proxy, tcp_relay):
    first, second = tcp_relay(db.port), tcp_relay(db.port)
    flag, url = upstream(first.port, second.port)
    command = f"test $PGPORT = {first.port} && sleep 2.3; echo {PASSWORD}"
    p = proxy(f"password_command = '{command}'\n", flag, url.replace(f":{PASSWORD}@", "@"))
    assert f"using PostgreSQL at 127.0.0.1:{first.port}" in p.log()
    assert "failing over" not in p.log()


def test_a_former_primary_is_used_once_its_replacement_streams_from_it(
    new_db, new_replica, proxy, tcp_relay
):
    db = new_db()
    promoted, copy = new_replica(db), new_replica(db)
    address = tcp_relay(promoted.port)
    p = proxy("", *upstream(address.port, db.port), db=db)
    promoted.sql("SELECT pg_promote()")
    p.wait_for_log(f"127.0.0.1:{db.port} runs as a primary, but")
    address.target_port = copy.port
    promoted.stop()
    wait_until(lambda: port_reached(p) == db.port, "logins to reach the former primary")


def refuse_control_role(cluster):
    cluster.configure(hba=[f"host all {CONTROL_ROLE} 127.0.0.1/32 reject"])


@pytest.mark.parametrize("other", ["refuses the control role", "will do", "is the same server"])
def test_a_stall_ends_no_session_while_no_other_primary_is_seen(
    new_db, new_replica, proxy, tcp_relay, other
):
    db = new_db()
    standby, network = new_replica(db), tcp_relay(db.port)
    second = db.port if other == "is the same server" else standby.port
    options = "connect_timeout=2" + ("&target_session_attrs=any" if other == "will do" else "")
    if other == "refuses the control role":
        refuse_control_role(standby)
    p = proxy("", *upstream(network.port, second, options=options), db=db)
    idle, working = p.wire(), p.wire()
    working.query("BEGIN")
    network.stall()
    wait_until(lambda: port_reached(p) == second or "failing over" in p.log(), "a failover")
    wait_until(lambda: port_reached(p) == second or other == "refuses the control role")
    network.resume()
    assert working.query("COMMIT").error is None
    for client in (idle, working):
        assert client.query("SELECT inet_server_port()").rows == [(str(db.port),)]


def test_a_reload_during_a_stall_ends_no_session(new_db, new_replica, proxy, tcp_relay):
    def naming(options):
        return f'upstream = "{upstream(network.port, standby.port, options=options)[1]}"\n'

    db = new_db()
    standby, network = new_replica(db), tcp_relay(db.port)
    refuse_control_role(standby)
    p = proxy(naming(""), db=db, env={"PGWLM_UPSTREAM": ""})
    client = p.wire()
    network.stall()
    p.wait_for_metric("pgwlm_control_connection_up", 0)
    assert p.reload(naming("connect_timeout=3"))
    network.resume()
    assert client.query("SELECT 1").rows == [("1",)]


def test_a_login_proves_a_new_primary_that_refuses_the_control_role(
    new_db, new_replica, proxy, tcp_relay
):
    db = new_db()
    standby, network = new_replica(db), tcp_relay(db.port)
    refuse_control_role(standby)
    p = proxy(ONE_SLOT, *upstream(network.port, standby.port, options="connect_timeout=1"), db=db)
    stranded = p.wire()
    network.stall()
    standby.sql("SELECT pg_promote()")
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the new primary")
    assert stranded.read_to_end().rows == []
    network.resume()


def test_a_hanging_password_command_does_not_hold_up_the_start(
    new_db, new_replica, proxy, tmp_path
):
    db = new_db()
    promoted, released = new_replica(db), tmp_path / "released"
    db.cluster.stop()
    promoted.sql("SELECT pg_promote()")
    db.cluster.start()
    flag, url = upstream(db.port, promoted.port)
    command = f"until test -e {released}; do sleep 0.1; done; echo {PASSWORD}"
    policy, url = f"password_command = '{command}'\n", url.replace(f":{PASSWORD}@", "@")
    p = proxy(policy, flag, url, db=db, ready=False)
    assert port_reached(p) == db.port  # as libpq would
    assert "took more than" not in p.log()
    released.touch()
    wait_until(lambda: port_reached(p) == promoted.port, "logins to leave the former primary")


def test_a_ping_finds_a_smart_shutdown_that_no_client_does(new_db, monkeypatch):
    async def stop_under_own_connection():
        own = await connect.connect(db.url(CONTROL_ROLE), "pgwlm test")
        pinging = asyncio.create_task(connect.watch_for_shutdowns())
        try:
            await asyncio.wait_for(asyncio.to_thread(db.cluster.stop, "smart"), 20)
            assert own.is_closed()
        finally:
            pinging.cancel()
            own.terminate()

    monkeypatch.setattr(connect, "_TRIAL_INTERVAL", 0.05)
    db = new_db()
    db.admin.close()
    asyncio.run(stop_under_own_connection())


def test_every_pooled_client_hears_of_a_promotion_and_a_reload(new_db, new_replica, proxy):
    def told(client):
        client.execute("SELECT count(*) FROM generate_series(1, 3)")
        names = ("in_hot_standby", "TimeZone", "application_name")
        return tuple(map(client.info.parameter_status, names))

    db = new_db()
    standby = new_replica(db)
    hosts = upstream(standby.port, options="target_session_attrs=any")
    p = proxy('pool_mode = "transaction"\npool_size = 1\n', *hosts, db=db)
    clients = [p.connect(application_name=name, autocommit=True) for name in "abb"]
    clients[0].execute("SET TimeZone = 'Europe/Oslo'")
    assert [told(each)[0] for each in clients] == ["on"] * 3
    standby.sql("SELECT pg_promote()")
    standby.configure({"TimeZone": "Asia/Tokyo"})
    expected = [("off", "Europe/Oslo", "a"), *[("off", "Asia/Tokyo", "b")] * 2]
    wait_until(lambda: list(map(told, clients)) == expected, "every client to be told")
