"""Clients behind a load balancer."""

import socket

import pytest

from tests.harness import wait_until, wire
from tests.integration.tls_site import ELSEWHERE, running_site, start_tls

V2 = b"\r\n\r\n\0\r\nQUIT\n"


def v1(source):
    kind, destination = ("TCP6", "::1") if ":" in source else ("TCP4", "10.0.0.1")
    return f"PROXY {kind} {source} {destination} 40000 5439\r\n".encode()


def v2(source):
    family, code = (socket.AF_INET6, b"\x21") if ":" in source else (socket.AF_INET, b"\x11")
    address = socket.inet_pton(family, source)
    body = address + bytes(len(address) + 4) + b"\x04\0\2\0\0"  # it ends with a no-op extension
    return V2 + b"\x21" + code + len(body).to_bytes(2) + body


@pytest.fixture(scope="module")
def site():
    with running_site() as site:
        site.db.install()
        allowed = ["192.0.2.0/24", "2001:db8::/32"]
        site.configured(proxy_protocol_from=[ELSEWHERE], allow_from=allowed)
        yield site


def log_in(site, header, source=ELSEWHERE):
    client = site.client(source)
    for byte in header:
        client.send(bytes([byte]))
    start_tls(client)
    client.login("alice", database="test")
    return client


def refusal(site, header, source=ELSEWHERE):
    client = site.client(source)
    client.send(header)
    with pytest.raises(ConnectionRefusedError) as caught:
        client.login("alice", database="test")
    return caught.value.args[0]["M"]


@pytest.mark.parametrize("header", [v1, v2])
def test_access_and_history_go_by_the_real_client(site, header):
    stored = "SELECT FROM wlm.svv_wlm_query_history h WHERE strpos(h::text, %s) > 0"
    for address in (f"192.0.2.{len(header('::1'))}", f"2001:db8::{len(header('::1'))}"):
        log_in(site, header(address)).query("SELECT count(*) FROM generate_series(1, 3)")
        wait_until(lambda address=address: site.db.rows(stored, [address]), address)
    log_in(site, header("::ffff:192.0.2.1"))
    for outsider in ("198.51.100.7", "127.0.0.1", "::1"):
        assert refusal(site, header(outsider)).endswith(f"connections from {outsider}")


def test_a_cancel_arrives_through_the_balancer(site):
    gate, client = site.db.gate(), log_in(site, v2("192.0.2.1"))
    client.send(wire.query(gate.sql))
    gate.wait()
    site.client(ELSEWHERE).send(v2("192.0.2.1") + wire.cancel_request(client.key))
    assert client.read_until().sqlstate == "57014"


def test_only_a_listed_address_may_send_a_header_and_it_must(site):
    for header in (v1("192.0.2.1"), v2("192.0.2.1")):
        assert "only from the networks" in refusal(site, header, source="127.0.0.3")
    assert "expects a PROXY protocol header" in refusal(site, b"")
    for nameless in (b"PROXY UNKNOWN\r\n", V2 + b"\x20\0\0\0"):
        assert refusal(site, nameless).endswith(f"connections from {ELSEWHERE}")
    for bad in (
        v1("192.0.2.999"),
        b"PROXY " + b"1" * 200,
        V2 + b"\x21\x11\0\1x",
        V2 + b"\x31\0\0\0",
    ):
        assert refusal(site, bad) == "invalid PROXY protocol header"
    assert site.login().query("SELECT 1").rows == [("1",)]


def test_a_client_that_asks_for_tls_is_told_of_a_missing_or_unwanted_header(site):
    with pytest.raises(ConnectionRefusedError, match="expects a PROXY protocol header"):
        log_in(site, b"")
    with pytest.raises(ConnectionRefusedError, match="only from the networks"):
        log_in(site, v2("192.0.2.1"), source="127.0.0.3")
