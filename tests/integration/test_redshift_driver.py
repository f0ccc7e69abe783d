"""The login of Redshift's Python driver. The driver itself runs under dbt, in a heavy test."""

import pytest

from tests.harness.wire import PASSWORD

OWN = {
    "client_protocol_version": "2",
    "driver_version": "Redshift Python Driver 2.1.17",
    "os_version": "Linux",
    "driver_discovery_version": "1",
}


def greeting(endpoint, **parameters):
    """The SASL mechanisms on offer, and the server's version."""
    reply = endpoint.wire(login=False).login("alice", PASSWORD, database="test", **parameters)
    [version] = [each.body[15:-1] for each in reply if each.body.startswith(b"server_version\0")]
    return reply[0].body[4:], version


def test_only_that_driver_gets_a_login_of_its_own(db, proxy):
    p = proxy()
    mechanisms, version = greeting(db)
    assert greeting(p) == (mechanisms, version)
    assert greeting(p, **OWN) == (b"SCRAM-SHA-256\0", version.split()[0])
    with pytest.raises(ConnectionRefusedError, match="client_protocol_version"):
        greeting(p, **OWN | {"driver_version": "another"})
