import asyncio
from ipaddress import ip_network
from types import SimpleNamespace

import pytest
import trustme

from pgwlm.policy.errors import ConfigError
from pgwlm.policy.settings import Address, Settings
from pgwlm.relay.access import Visitor, check_settings
from pgwlm.relay.certificate import load_certificate
from pgwlm.relay.refusal import Refusal
from pgwlm.relay.room import Room
from pgwlm.relay.upstream import Upstream
from pgwlm.session.pools import Pools

OFFICE = (ip_network("10.1.0.0/16"),)
EVERYWHERE = Address("0.0.0.0", 5439)


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        ("127.0.0.1", True),
        ("::1", True),
        ("10.1.2.3", True),
        ("::ffff:10.1.2.3", True),
        ("10.2.0.1", False),
        ("127.0.0.6", False),
        ("fe80::1%eth0", False),
    ],
)
def test_allow_from(host, allowed):
    assert Visitor.at(host, Settings(allow_from=OFFICE)).allowed == allowed


@pytest.mark.parametrize(
    ("client", "server"),
    [("10.1.2.3", "127.0.0.1"), ("127.0.0.1", "10.9.9.9"), ("127.0.0.1", None)],
)
def test_a_login_without_a_password_needs_loopback_on_both_legs_or_a_listing(client, server):
    Visitor.at("::1", Settings()).check_passwordless("127.0.0.1")
    with pytest.raises(Refusal, match="allow_passwordless_from"):
        Visitor.at(client, Settings(allow_from=OFFICE)).check_passwordless(server)
    listed = Settings(allow_passwordless_from=(ip_network(client),))
    Visitor.at(client, listed).check_passwordless(server)


def test_settings_that_let_nobody_in_name_the_fix():
    with pytest.raises(ConfigError, match="--allow-from"):
        check_settings(Settings(listen=EVERYWHERE), upstream_requires_tls=False)
    open_to_office = Settings(listen=EVERYWHERE, allow_from=OFFICE)
    check_settings(open_to_office, upstream_requires_tls=False)
    with pytest.raises(ConfigError, match="--tls-cert"):
        check_settings(open_to_office, upstream_requires_tls=True)
    check_settings(Settings(listen=Address("localhost", 1)), upstream_requires_tls=True)


@pytest.mark.parametrize(
    ("own", "server", "limit"),
    [(None, 97, 92), (10, 97, 10), (500, 97, 92), (3, None, 3), (None, 2, 1)],
)
def test_the_lower_connection_limit_holds(own, server, limit):
    settings = Settings(max_connections=own, pool_mode="session")
    room = Room(settings, SimpleNamespace(connection_room=server), Pools(float))
    room.backends = limit - 1
    room.check(limit - 1)
    room.backends = limit
    with pytest.raises(Refusal, match=f"allows {limit}\\."):
        room.check(limit)


def test_logins_take_a_proxy_past_its_share_of_the_server_only_if_its_clients_are_pinned():
    async def lets_in(room):
        entering = asyncio.create_task(room.enter(object()))
        await asyncio.sleep(0)
        return not entering.cancel()

    pools = Pools(float)
    room = Room(Settings(), SimpleNamespace(connection_room=105), pools)
    room.see_others([0], [], False)
    room.backends, pools.size = 49, pools.limit
    assert [asyncio.run(lets_in(room)) for _ in range(2)] == [True, False]
    room.backends = pools.size = 70
    assert asyncio.run(lets_in(room))


@pytest.mark.parametrize(
    ("crowd", "patience", "order"),
    [(6, 2, [0, 1, 2, 3, 4, 5]), (40, 2, [0, 1, 5, 4, 3, 2]), (40, -1, [0, 1, 5, 2, 4, 3])],
)
def test_only_in_a_crowd_too_large_for_the_server_do_newcomers_log_in_first(
    monkeypatch, crowd, patience, order
):
    monkeypatch.setattr("pgwlm.relay.room._PASSED_SECONDS", patience)
    monkeypatch.setattr("pgwlm.relay.room.time", SimpleNamespace(monotonic=float))
    room, entered = Room(Settings(), SimpleNamespace(connection_room=25), Pools(float)), []

    async def log_in(number):
        await room.enter(number, crowd - number)
        entered.append(number)
        await asyncio.sleep(0)
        room.leave(number)

    async def all_log_in():
        await asyncio.gather(*map(log_in, range(6)))

    asyncio.run(all_log_in())
    assert entered == order


@pytest.mark.parametrize(
    ("others", "of_a_restart", "limit"), [([20], True, 10), ([3], True, 17), ([20], False, 20)]
)
def test_the_processes_of_a_restart_share_one_pool_size(others, of_a_restart, limit):
    pools = Pools(float)
    room = Room(Settings(pool_size=20), SimpleNamespace(connection_room=100), pools)
    room.see_others(others, [], of_a_restart)
    assert pools.limit == limit


def test_backends_over_an_even_share_are_kept_until_another_process_needs_the_room():
    pools = Pools(float)
    room = Room(Settings(), SimpleNamespace(connection_room=105), pools)
    pools.size = 70
    room.see_others([0], [], True)
    assert pools.limit == 70
    room.see_others([40], [], True)
    assert pools.limit == 58


@pytest.mark.parametrize(
    ("others", "retired", "limit"), [([70], [70], 48), ([10], [10], 87), ([10, 5], [10], 43)]
)
def test_the_room_that_an_old_process_does_not_use_is_for_those_that_take_logins(
    others, retired, limit
):
    pools = Pools(float)
    room = Room(Settings(), SimpleNamespace(connection_room=105), pools)
    room.see_others(others, retired, False)
    assert pools.limit == limit


def test_room_is_left_for_every_process_s_own_connections_and_for_a_successor_s():
    room = Room(Settings(), SimpleNamespace(connection_room=100), Pools(float))
    room.control_connections = 4
    room.see_others([0, 0, 0], [], False, 12)
    assert "allows 79." in str(room.refusal())


def test_the_pools_are_kept_smaller_for_a_while_after_the_server_was_full(monkeypatch):
    monkeypatch.setattr("pgwlm.relay.room._SQUEEZED_SECONDS", 0)
    pools = Pools(float)
    room = Room(Settings(), SimpleNamespace(connection_room=105), pools)
    usual, pools.size = pools.limit, 60

    async def be_refused():
        room.give_way()
        room.check(60)
        assert pools.limit == 59
        while pools.limit != usual:  # noqa: ASYNC110
            await asyncio.sleep(0)

    asyncio.run(asyncio.wait_for(be_refused(), 5))


def test_a_certificate_with_another_ones_key_is_refused(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("a.example").cert_chain_pems[0].write_to_path(tmp_path / "cert")
    authority.issue_cert("b.example").private_key_pem.write_to_path(tmp_path / "key")
    for key in ("key", "missing"):
        with pytest.raises(ConfigError, match="must match"):
            load_certificate(Settings(tls_cert=tmp_path / "cert", tls_key=tmp_path / key))


@pytest.mark.parametrize(
    ("url", "environ", "host", "port"),
    [
        ("postgresql://u:p%40ss@db.example:6432/x", {"PGHOST": "other"}, "db.example", 6432),
        ("postgres://[::1]/x", {"PGPORT": "7"}, "::1", 7),
        ("postgresql://u@[::1]:9", {}, "::1", 9),
        ("postgresql://u@%2Frun%2FPg/x", {}, "/run/Pg", 5432),
        ("postgresql:///x?host=/run/pg&port=6", {}, "/run/pg", 6),
        ("postgresql:///x", {"PGHOST": "db.example"}, "db.example", 5432),
    ],
)
def test_the_upstream_address_is_read_as_libpq_reads_it(url, environ, host, port):
    upstream = Upstream.from_url(url, environ)
    assert (upstream.host, upstream.port) == (host, port)


def test_sslmode_in_the_url_beats_the_variable():
    assert Upstream.from_url("postgresql://h", {"PGSSLMODE": "require"}).requires_tls
    assert not Upstream.from_url(
        "postgresql://h?sslmode=allow", {"PGSSLMODE": "require"}
    ).requires_tls
    assert Upstream.from_url("postgresql://h?sslrootcert=system", {}).context.check_hostname


@pytest.mark.parametrize(
    ("rest", "named"),
    [
        ("a:1,b:2/x", "several hosts"),
        ("a,b/x", "several hosts"),
        ("a:port/x", "port"),
        ("a:70000/x", "port"),
        ("[a/x", "must be a URL"),
        ("a/x?sslmode=on", "verify-full"),
        ("a/x?sslmode=verify-ca&sslrootcert=missing.pem", "missing.pem"),
        ("a/x?sslnegotiation=direct", "sslmode=require"),
        ("a/x?service=no_such_one", "no_such_one"),
    ],
)
def test_a_bad_upstream_is_named_without_its_password(rest, named):
    with pytest.raises(ConfigError, match=named) as caught:
        Upstream.from_url(f"postgresql://role:hunter2@{rest}", {})
    assert "hunter2" not in str(caught.value)
