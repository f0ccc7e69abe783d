"""libpq's options on pgwlm's own connections."""

import os

import pytest
import uvloop

from pgwlm.control import verified_login
from pgwlm.control.connect import FAILURES, connect
from pgwlm.relay.credentials import scram_verifier
from pgwlm.sql.quoting import literal
from tests.harness import CONTROL_ROLE, PASSWORD, wait_until
from tests.integration.tls_site import running_site

IS_TLS = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def site():
    with running_site() as site:
        yield site


def ask(url, sql=IS_TLS):
    async def run():
        connection = await connect(url, "test")
        try:
            return await connection.fetchval(sql)
        finally:
            await connection.close()

    return uvloop.run(run())


def as_user(site, user, **parameters):
    return site.upstream(**parameters).replace(CONTROL_ROLE, user)


def test_tls_options(site, monkeypatch):
    assert ask(site.upstream(connect_timeout=3, keepalives_idle=5, gssencmode="disable")) is True
    assert ask(as_user(site, "never_tls")) is False
    assert ask(as_user(site, "only_tls", sslmode="allow")) is True
    assert ask(site.upstream(options="--work_mem=77kB"), "SHOW work_mem") == "77kB"
    own = site.issue("client", "certified", common_name="certified")
    assert ask(as_user(site, "certified", sslcert=own)) is True

    with pytest.raises(ConnectionError, match="certificate verify failed"):
        ask(site.upstream(sslrootcert="system"))
    monkeypatch.setenv("SSL_CERT_FILE", str(site.roots))
    assert ask(site.upstream(sslrootcert="system")) is True
    with pytest.raises(ConnectionError, match="mismatch"):
        ask(site.upstream(sslrootcert="system", host="db.invalid", hostaddr="127.0.0.1"))
    assert ask(site.upstream(host="db.invalid", hostaddr="127.0.0.1")) is True


def test_channel_binding_and_require_auth_are_met_or_the_login_fails(site, monkeypatch):
    bound = site.upstream(sslmode="require", channel_binding="require")
    assert ask(bound) is True
    assert ask(site.upstream(require_auth="scram-sha-256")) is True
    assert ask(as_user(site, "hashed", require_auth="!password,!none")) is True
    for user, options in [
        (CONTROL_ROLE, {"channel_binding": "require", "sslmode": "disable"}),
        ("trusted", {"channel_binding": "require"}),
        ("clear", {"require_auth": "scram-sha-256"}),
        ("clear", {"require_auth": "!password"}),
    ]:
        with pytest.raises(ConnectionError, match=next(iter(options))):
            ask(as_user(site, user, **options))

    async def that_of_another_server(*_):
        return site.authority.issue_cert("127.0.0.1").cert_chain_pems[0].bytes().decode()

    monkeypatch.setattr(verified_login, "verified_certificate", that_of_another_server)
    with pytest.raises(ConnectionError, match="certificate verify failed"):
        ask(bound)


@pytest.mark.parametrize("password", ["tab\there", "\U0001f600\u00a0", "a\u05d0", "\u2168"])
def test_a_verifier_is_the_servers_own_whatever_saslprep_says(site, password):
    verifier = scram_verifier(os.fsencode(password))
    site.db.execute(f"ALTER ROLE alice PASSWORD {literal(verifier)}")
    site.db.connect("alice", password=password).close()
    url = site.db.url("alice", password=password)
    assert ask(url, "SELECT current_user") == "alice"
    with pytest.raises(FAILURES, match="password authentication failed"):
        ask(site.db.url("alice", password="wrong"))


def test_a_password_that_expires_is_read_again(db, proxy, tmp_path):
    (token := tmp_path / "token").write_text(PASSWORD + "\n")
    url = f"postgresql://{CONTROL_ROLE}@127.0.0.1:{db.port}/{db.name}"
    p = proxy("", "--upstream", url, env={"PGWLM_PASSWORD_FILE": str(token)})
    db.execute(f"ALTER ROLE {CONTROL_ROLE} PASSWORD 'renewed'")
    db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [CONTROL_ROLE]
    )
    wait_until(lambda: "that password_file gives its password" in p.log())
    token.unlink()
    p.wait_for_log("no control connection: password_file .* can't be read")
    assert p.get("/readyz")[0] == 200
    token.write_text("renewed\n")
    wait_until(lambda: p.metric("pgwlm_control_connection_up"), "the control connection")
    assert "renewed" not in p.log()
