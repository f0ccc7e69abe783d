"""Logging in through the proxy: encryption, passwords, protocol versions and who is kept out."""

import asyncio
import socket
import struct
import sys
from contextlib import suppress

import asyncpg
import psycopg
import pytest
import trustme

from pgwlm.relay.upstream import Upstream
from tests.harness import wait_until, wire
from tests.harness.programs import run
from tests.harness.waiting import cancel_once
from tests.integration.tls_site import ELSEWHERE, running_site, trusting_context

SERVER_LEG_IS_TLS = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
needs_libpq_18 = pytest.mark.skipif(psycopg.pq.version() < 180000, reason="needs libpq 18")


@pytest.fixture(scope="module")
def shared_site():
    with running_site() as site:
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.proxy.disconnect_all()


def value(connection, sql):
    return connection.execute(sql).fetchone()[0]


def requests(reply):
    return [int.from_bytes(each.body[:4]) for each in reply if each.tag == "R"]


# Passwords and TLS.


@pytest.mark.parametrize("server_tls", [False, True])
def test_default_psql_logs_in_with_every_password_method_and_tls_on_either_leg(site, server_tls):
    proxy = site.configured(upstream=site.upstream(sslmode="require" if server_tls else "disable"))
    for sslmode in ("disable", "require"):
        for user in ("alice", "hashed", "clear"):
            done = proxy.psql("-c", SERVER_LEG_IS_TLS, user=user, env={"PGSSLMODE": sslmode})
            assert (done.stdout, done.stderr) == ("t\n" if server_tls else "f\n", "")
            with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
                proxy.connect(user, password="wrong", sslmode=sslmode)


def test_the_password_is_asked_for_only_where_scram_cannot_be_relayed(site):
    def exchange(tls):
        return requests(site.client(tls=tls).login("alice", database="test"))

    site.configured()
    assert exchange(tls=True) == [3, 0]
    assert exchange(tls=False) == [10, 11, 12, 0]
    site.configured(upstream=site.upstream(sslmode="disable"))
    assert exchange(tls=True) == [10, 11, 12, 0]
    site.configured(certificate=site.server_pem)
    assert exchange(tls=True) == [10, 11, 12, 0]


def test_channel_binding_needs_the_servers_own_certificate(site):
    proxy = site.configured(certificate=site.server_pem)
    assert value(proxy.connect(channel_binding="require"), SERVER_LEG_IS_TLS)
    site.configured()
    assert value(proxy.connect(channel_binding="disable"), SERVER_LEG_IS_TLS)
    with pytest.raises(psycopg.OperationalError, match="channel binding"):
        proxy.connect(channel_binding="require")
    proxy.wait_for_log("give pgwlm the server's own certificate")


def test_with_a_replica_tls_clients_give_their_password_and_others_do_not(site):
    site.configured(upstream=site.upstream(sslmode="disable"), replica=[site.upstream()])
    for user in ("alice", "hashed", "clear"):
        assert requests(site.client(tls=True).login(user, database="test")) == [3, 0]
    assert requests(site.client().login("alice", database="test")) == [10, 11, 12, 0]


@pytest.mark.parametrize("password", ["pässwörd", "\u2168 \u00ad", "tab\there", "\u00ad", "a,b=c"])
def test_a_password_that_works_directly_works_inside_tls(site, password):
    proxy = site.configured()
    site.db.role("unusual")
    try:
        site.db.admin.pgconn.change_password(b"unusual", password.encode())
        site.db.connect("unusual", password=password).close()
        proxy.connect("unusual", password=password, sslmode="require").close()
    finally:
        site.db.execute("DROP ROLE unusual")
    assert password not in proxy.log()


def test_the_servers_certificate_is_checked_as_sslmode_says(site, tmp_path):
    strangers = tmp_path / "strangers.pem"
    trustme.CA().cert_pem.write_to_path(strangers)

    def upstream(host, **parameters):
        return site.upstream(**parameters).replace("127.0.0.1", host)

    for host, mode, roots, works in [
        ("127.0.0.1", "verify-full", site.roots, True),
        ("localhost", "verify-full", site.roots, False),
        ("localhost", "verify-ca", site.roots, True),
        ("127.0.0.1", "verify-ca", strangers, False),
        ("127.0.0.1", "require", strangers, False),
    ]:
        url = upstream(host, sslmode=mode, sslrootcert=roots)
        if works:
            site.configured(upstream=url)
            assert site.login().query(SERVER_LEG_IS_TLS).rows == [("t",)]
        else:
            with pytest.raises(OSError, match="certificate verify failed"):
                asyncio.run(Upstream.from_url(url).connect(tls=True))  # as a client's login does
            assert not site.proxy.reload(f'upstream = "{url}"\n')
    site.configured(upstream=site.upstream(sslmode="prefer", sslrootcert=strangers))
    assert site.login().query(SERVER_LEG_IS_TLS).rows == [("f",)]


def test_prefer_and_allow_try_the_other_way_when_pg_hba_refuses_one(site):
    site.configured(upstream=site.upstream(sslmode="prefer"))
    assert site.login("never_tls").query(SERVER_LEG_IS_TLS).rows == [("f",)]
    site.configured(upstream=site.upstream(sslmode="allow"))
    assert site.login("only_tls").query(SERVER_LEG_IS_TLS).rows == [("t",)]
    assert site.login("alice").query(SERVER_LEG_IS_TLS).rows == [("f",)]
    site.configured(upstream=site.upstream(sslmode="require"))
    assert "pg_hba.conf rejects" in site.refusal("never_tls")["M"]


def test_the_control_roles_certificate_logs_no_client_in(site):
    pem = site.issue("certified", "certified.example", common_name="certified")
    site.db.connect("certified", sslcert=str(pem), sslkey=str(pem), password="unused").close()
    site.configured(upstream=site.upstream(sslmode="require", sslcert=pem, sslkey=pem))
    assert "client certificate" in site.refusal("certified", tls=True)["M"]


def test_a_reload_swaps_the_certificate_and_a_bad_one_changes_nothing(site):
    def presented():
        return site.client(tls=True).socket.getpeercert(binary_form=True)

    pem = site.issue("rotating")
    site.configured(certificate=pem)
    old, before = site.login(tls=True), presented()
    site.issue("rotating")
    assert site.proxy.reload()
    after = presented()
    assert after != before
    pem.write_text("not a certificate")
    assert not site.proxy.reload()
    assert presented() == after
    assert old.query("SELECT 1").rows == [("1",)]


def test_without_a_certificate_tls_is_declined(site):
    proxy = site.configured(tls_cert=None, tls_key=None)
    assert not proxy.connect(sslmode="prefer").pgconn.ssl_in_use
    with pytest.raises(psycopg.OperationalError, match="does not support SSL"):
        proxy.connect(sslmode="require")


@needs_libpq_18
def test_direct_tls(site):
    connection = site.configured().connect(sslmode="require", sslnegotiation="direct")
    assert value(connection, "SELECT 1") == 1


def test_direct_tls_needs_alpn(site):
    site.configured()
    for alpn, admitted in ((["postgresql"], True), ([], False), (["http/1.1"], False)):
        client = site.client()
        client.socket = trusting_context(alpn).wrap_socket(client.socket)
        if admitted:
            assert client.login("alice", database="test").status == "I"
        else:
            assert "ALPN" in client.read_to_end().error["M"]


def test_plaintext_sent_along_with_an_ssl_request_is_refused(site):
    site.configured()
    client = site.client()
    client.send(wire.SSL_REQUEST + wire.startup(user="trusted", database="test"))
    reply = client.read_to_end()
    assert (reply.tags, reply.sqlstate) == ("E", "08P01")


def test_gss_encryption_is_declined_and_the_login_goes_on(site):
    site.configured()
    client = site.client()
    client.send(wire.GSSENC_REQUEST)
    assert client.read_bytes(1) == b"N"
    assert client.login("alice", database="test").status == "I"


def test_large_data_crosses_two_tls_legs_intact_to_a_client_that_has_said_goodbye(site):
    site.configured()
    client = site.login(tls=True)
    text = "0123456789" * 300_000
    sql = f"SELECT '{text}' FROM generate_series(1, 5)"
    client.send(wire.query(sql), wire.TERMINATE)
    assert client.read_to_end().rows == [(text,)] * 5


def test_a_unix_socket_upstream(site):
    site.configured(upstream=site.upstream(host=site.cluster.directory))
    assert site.login().query("SELECT inet_client_addr() IS NULL").rows == [("t",)]
    assert site.login(tls=True).query("SELECT 1").rows == [("1",)]
    # A `local` line would judge the proxy's operating-system account, not the client's.
    assert "allow_passwordless_from" in site.refusal("trusted")["H"]


# Who is kept out.


def test_other_addresses_need_allow_from(site):
    site.configured()
    refusal = site.refusal(source=ELSEWHERE, tls=True)
    assert (refusal["C"], ELSEWHERE in refusal["M"]) == ("28000", True)
    assert "allow_from" in refusal["H"]
    site.configured(allow_from=[f"{ELSEWHERE}/32"])
    assert site.login(source=ELSEWHERE, tls=True).query("SELECT 1").rows == [("1",)]
    assert site.refusal(source="127.0.0.3", tls=True)["C"] == "28000"


def test_a_trust_line_for_the_proxy_admits_no_remote_client(site):
    site.db.execute("CREATE TABLE intrusions (n int)")
    site.configured(allow_from=[ELSEWHERE])
    assert site.login("trusted").query("SELECT 1").rows == [("1",)]
    client = site.client(ELSEWHERE, tls=True)
    insert = wire.query("INSERT INTO intrusions VALUES (1)")
    client.send(wire.startup(user="trusted", database="test"), insert)
    reply = client.read_to_end()
    assert (reply.tags, "allow_passwordless_from" in reply.error["H"]) == ("E", True)
    assert site.db.value("SELECT count(*) FROM intrusions") == 0
    site.configured(allow_from=[ELSEWHERE], allow_passwordless_from=[ELSEWHERE])
    assert site.login("trusted", ELSEWHERE, tls=True).query("SELECT 1").rows == [("1",)]


def test_a_remote_superuser_needs_its_own_setting_whatever_role_it_starts_in(site):
    site.db.role("masked", options="LOGIN SUPERUSER")
    site.db.execute("ALTER ROLE masked SET role = alice")
    site.configured(allow_from=[ELSEWHERE])
    for user, startup in [
        ("postgres", {}),
        ("postgres", {"options": "-c role=alice"}),
        ("postgres", {"session_authorization": "alice"}),
        ("postgres", {"replication": "true"}),
        ("postgres", {"replication": "true", "role": "alice"}),
        ("postgres", {"replication": "true", "options": r"-\crole=alice"}),
        ("postgres", {"replication": "database", "role": "alice"}),
        ("masked", {}),
    ]:
        assert "allow_superuser_from" in site.refusal(user, ELSEWHERE, True, **startup)["H"]
    assert site.login("postgres").query("SHOW is_superuser").rows == [("on",)]
    site.configured(allow_from=[ELSEWHERE], allow_superuser_from=[ELSEWHERE])
    assert site.login("postgres", ELSEWHERE, True).query("SHOW is_superuser").rows == [("on",)]


def test_remote_roles_with_unusual_names_are_not_taken_for_superusers(site):
    site.configured(allow_from=[ELSEWHERE])
    for name in ("o'brien\\", "zoë", "x" * 63):
        site.db.role(name)
        typed = name + "cut off" if len(name) == 63 else name
        client = site.login(typed, ELSEWHERE, tls=True, client_encoding="LATIN1")
        assert client.query("SELECT 1").rows == [("1",)]


def test_a_remote_client_needs_tls_where_the_server_leg_has_it(site):
    for sslmode in ("prefer", "require"):
        site.configured(allow_from=[ELSEWHERE], upstream=site.upstream(sslmode=sslmode))
        client = site.client(ELSEWHERE)
        client.send(wire.startup(user="clear", database="test"))
        reply = client.read_to_end()
        assert (reply.tags, "allow_plaintext_from" in reply.error["H"]) == ("E", True)
    site.configured(allow_from=[ELSEWHERE], allow_plaintext_from=[ELSEWHERE])
    assert site.login(source=ELSEWHERE).query(SERVER_LEG_IS_TLS).rows == [("t",)]
    site.configured(allow_from=[ELSEWHERE], upstream=site.upstream(sslmode="disable"))
    assert site.login(source=ELSEWHERE).query(SERVER_LEG_IS_TLS).rows == [("f",)]


# The startup packet.


def test_the_client_sees_the_greeting_and_the_errors_of_a_direct_connection(site):
    def greeting(endpoint):
        reply = endpoint.wire(login=False).login("alice", database="test", application_name="x")
        return reply.tags, [each.body for each in reply if each.tag in "SZ"]

    def error(endpoint, **startup):
        with pytest.raises(ConnectionRefusedError) as caught:
            endpoint.wire(**startup)
        return caught.value.args

    proxy = site.configured()
    assert greeting(proxy) == greeting(site.db)
    for startup in ({"database": "missing"}, {"user": ""}, {"work_mem": "much"}):
        assert error(proxy, **startup) == error(site.db, **startup)
    connection = proxy.connect()
    assert connection.info.backend_pid == value(connection, "SELECT pg_backend_pid()")


def test_wlm_settings_work_as_startup_options_in_every_form(site):
    site.configured()
    for startup in [
        {"query_group": "night etl"},
        {"Query_Group": "night etl"},
        {"options": r"-c query_group=night\ etl"},
        {"options": r"-c work_mem=5MB -cQUERY_GROUP=night\ etl"},
        {"options": r"--query-group=night\ etl --wlm_query_slot_count=2"},
    ]:
        assert site.login(**startup).query("SHOW query_group").rows == [("night etl",)]


def test_backends_watch_for_a_dead_proxy_unless_the_client_or_observe_says_otherwise(site):
    def interval(**startup):
        return site.login(**startup).query("SHOW client_connection_check_interval").rows[0][0]

    site.configured()
    assert interval() == "250ms"
    assert interval(options="-c client_connection_check_interval=7s") == "7s"
    site.configured(observe=True)
    assert interval() == "0"


def test_replication_connections_pass(site):
    site.configured()
    system = str(site.db.value("SELECT system_identifier FROM pg_control_system()"))
    for mode in ("true", "database"):
        client = site.login("postgres", replication=mode)
        assert client.query("IDENTIFY_SYSTEM").rows[0][0] == system


@needs_libpq_18
def test_protocol_3_2(site):
    connection = site.configured().connect(max_protocol_version="3.2")
    expected = 30002 if site.cluster.version >= 18 else 30000
    assert connection.pgconn.full_protocol_version == expected
    assert value(connection, "SELECT 1") == 1


def test_a_newer_protocol_is_negotiated_once_even_if_the_server_is_tried_twice(site):
    site.configured()
    newer = {"version": 3 << 16 | 99, "_pq_.unknown": "on", "database": "test"}
    direct = site.db.wire(login=False).login("alice", **newer)
    for user, tls in (("alice", False), ("alice", True), ("never_tls", False)):
        reply = site.client(tls=tls).login(user, **newer)
        assert reply[0] == direct[0]
        assert (reply.tags[0], reply.tags.count("v"), reply.status) == ("v", 1, "I")


def test_a_startup_packet_may_be_large_or_come_in_pieces(site):
    site.configured()
    client = site.client()
    client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in wire.startup(user="trusted", database="test"):
        assert client.is_silent(0.001)
        client.send(bytes([byte]))
    assert client.read_until().status == "I"
    room = 10_004 - len(wire.startup(user="alice", database="test", **{"my.note": ""}))
    client = site.login(**{"my.note": "x" * room})
    assert client.query("SHOW my.note").rows == [("x" * room,)]


def test_a_query_sent_along_with_the_startup_packet_runs(site):
    site.configured()
    client = site.client()
    client.send(wire.startup(user="trusted", database="test"), wire.query("SELECT 7"))
    client.read_until()
    assert client.read_until().rows == [("7",)]


def test_a_malformed_client_loses_only_its_own_connection(site):
    site.configured()
    bystander = site.login()
    hello = wire.startup(user="alice", database="test")
    for sent, sqlstate in [
        (struct.pack("!I", 3), "08P01"),
        (struct.pack("!I", 2**31 - 1), "08P01"),
        (b"GET / HTTP/1.1\r\n\r\n", "08P01"),
        (wire.startup(version=2 << 16, user="alice"), "0A000"),
        (wire.message("", b"\0\3\0\0user\0alice"), "08P01"),
        (wire.cancel_request(b"\0\0\0\1"), "08P01"),
        (hello + wire.query("SELECT 1"), "08P01"),
        (hello + b"p\x7f\xff\xff\xff", "08P01"),
        (hello + wire.message("p", b"nonsense"), "08P01"),
        (b"\x16\3\1\0\5hello", None),
    ]:
        client = site.client()
        client.send(sent)
        if sqlstate:
            assert client.read_to_end().sqlstate == sqlstate, sent
        else:
            with suppress(ConnectionResetError):
                while client.socket.recv(4096):
                    pass
    assert bystander.query("SELECT 1").rows == [("1",)]


def test_a_login_that_stalls_at_any_step_is_closed(site):
    site.configured(login_timeout="1s")
    silent = site.client()
    (half := site.client()).send(wire.startup(user="alice")[:9])
    (before_tls := site.client()).send(wire.SSL_REQUEST)
    (before_password := site.client()).send(wire.startup(user="alice", database="test"))
    for client in (silent, half, before_password):
        assert "login_timeout" in client.read_to_end().error["M"]
    assert before_tls.read_bytes(1) == b"S"
    assert before_tls.read_to_end() == []


# Limits, and the cancel requests that pass them.


def logs_in(site):
    with suppress(ConnectionRefusedError):
        return site.login()


def test_at_the_connection_limit_logins_are_refused_and_cancels_still_work(site):
    site.configured(max_connections=2)
    gate = site.db.gate()
    running, leaving = wait_until(lambda: logs_in(site)), wait_until(lambda: logs_in(site))
    assert site.refusal()["C"] == "53300"
    running.send(wire.query(gate.sql))
    gate.wait()
    running.cancel()
    assert running.read_until().sqlstate == "57014"
    leaving.close()
    wait_until(lambda: logs_in(site), "room for another client")


def test_a_login_in_progress_counts_until_its_client_leaves(site):
    site.configured(max_connections=1)
    wait_until(lambda: logs_in(site)).close()

    def asked_for_password():
        client = site.client()
        client.send(wire.startup(user="alice", database="test"))
        return client.read().tag == "R" and client

    hesitant = wait_until(asked_for_password)
    assert site.refusal()["C"] == "53300"
    hesitant.close()
    wait_until(lambda: logs_in(site), "room for another client")


def test_the_proxy_leaves_the_server_room_for_an_administrator(site):
    room = site.db.value(
        "SELECT current_setting('max_connections')::int"
        " - current_setting('superuser_reserved_connections')::int"
    )
    site.configured(reserved_connections=room - 2, pool_mode="session").wait_ready()
    for _ in range(2):
        wait_until(lambda: logs_in(site))
    assert "pgwlm allows 2" in site.refusal()["M"]


def test_a_cancel_works_inside_tls_and_outside_it_where_logins_need_tls(site):
    proxy = site.configured(allow_from=[ELSEWHERE], upstream=site.upstream(sslmode="require"))
    gate = site.db.gate()
    client = site.login(source=ELSEWHERE, tls=True)
    for tls in (True, False):
        client.send(wire.query(gate.sql))
        gate.wait()
        site.client(ELSEWHERE, tls).send(wire.cancel_request(client.key))
        assert client.read_until().sqlstate == "57014"

    async def give_up():
        connection = await asyncpg.connect(proxy.url(), ssl="require")
        await cancel_once(gate.held, connection.fetch(gate.sql))
        assert await connection.fetchval("SELECT 1", timeout=20) == 1
        await connection.close()

    asyncio.run(give_up())


def test_a_cancel_with_a_wrong_key_or_from_a_stranger_does_nothing(site):
    site.configured()
    gate = site.db.gate()
    client = site.login()
    client.send(wire.query(gate.sql))
    gate.wait()
    wrong = client.key[:-1] + bytes([client.key[-1] ^ 1])
    for source, key in (
        ("127.0.0.1", wrong),
        ("127.0.0.1", client.key + b"\0"),
        (ELSEWHERE, client.key),
    ):
        side = site.client(source)
        side.send(wire.cancel_request(key))
        side.read_to_end()
    gate.open()
    assert client.read_until().error is None


def test_silent_sockets_cannot_keep_a_client_out(site):
    proxy = site.configured()
    # Another process holds them, so that this one stays within its limit on open files.
    first = site.client()
    flood = (
        "import resource, socket, sys;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000));"
        f"held = [socket.create_connection(('127.0.0.1', {proxy.port})) for _ in range(1100)];"
        "held[50].settimeout(20); held[50].recv(1);"
        f"import psycopg; print(psycopg.connect('{proxy.url()}').execute('SELECT 1').fetchone())"
    )
    assert run(sys.executable, "-c", flood, check=True).stdout == "(1,)\n"
    assert first.read_to_end() == []
