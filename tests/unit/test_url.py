"""Connection URLs, with libpq as the oracle."""

import os
import select

import pytest
from psycopg.conninfo import conninfo_to_dict

from pgwlm.control.password import find_password
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.load import load
from pgwlm.policy.url import check_url, format_url, parse_url, place, servers


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://",
        "postgres://u:p%40s:s#+@h:6432/d%2Fb?sslmode=require&channel_binding=require",
        "postgresql://a:1,b,[::1]:3/x?target_session_attrs=read-write&connect_timeout=3",
        "postgresql://[::1],[::2]",
        "postgresql://h:1/d?host=other&dbname=e&user=a@b&password=a+b",
        "postgresql://%2Frun%2Fpg/x?options=-c%20jit%3Doff&",
        "postgresql://:5/?ssl=true",
        "postgresql://ü:%C3%BC@h/ü",
    ],
)
def test_a_url_means_what_it_means_to_libpq(url):
    check_url(url)
    options = parse_url(url)
    expected = {name: value for name, value in conninfo_to_dict(url).items() if value != ","}
    assert options == expected
    assert parse_url(format_url(options)) == options == conninfo_to_dict(format_url(options))


def test_the_url_beats_its_service_which_beats_the_variables(tmp_path):
    (file := tmp_path / "services").write_bytes(
        b"\xef\xbb\xbf# ours\r\n[main]\r\nhost=a,b\r\nport=7\r\nuser=service\r\npassword=5%\r\n"
    )
    environ = {"PGSERVICEFILE": str(file), "PGPORT": "8", "PGSSLMODE": "REQUIRE"}
    first, second = servers("postgresql://me@/?service=main", environ)
    assert (first["host"], second["host"], second["port"]) == ("a", "b", "7")
    assert (first["user"], first["password"], first["sslmode"]) == ("me", "5%", "require")
    assert first["target_session_attrs"] == "primary"


def test_a_service_may_be_indented_and_its_first_mention_counts(tmp_path):
    (file := tmp_path / "services").write_text("[a]\nhost=h\n  port=7\nport=8\n[a]\nhost=other\n")
    (server,) = servers("postgresql:///?service=a", {"PGSERVICEFILE": str(file)})
    assert (server["host"], server["port"]) == ("h", "7")


@pytest.mark.parametrize(
    ("rest", "named"),
    [
        ("h/d?sslmod=require", "did you mean 'sslmode'"),
        ("h/d?gssencmode=require", "gssencmode"),
        ("h/d?connect_timeout=soon", "whole number"),
        ("h/d?require_auth=md5,!password", "require_auth"),
        ("h/d?password_command=true", "unknown option"),
        ("u:1?hunter2=x@h/d", "percent-encode"),
        ("u:p@hunter2@h/d", "percent-encode"),
        ("a,b/d?port=1,2,3", "each of the 2 hosts"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rest, named):
    with pytest.raises(ConfigError, match=named) as caught:
        check_url(f"postgresql://{rest}")
        servers(f"postgresql://{rest}", {})
    assert "hunter2" not in str(caught.value)


def password(url="postgresql://u@h/d", **variables):
    settings, _ = load(None, {"upstream": url}, variables)
    return find_password(servers(settings.upstream, variables)[0])


def test_where_the_password_comes_from(tmp_path):
    (file := tmp_path / "secret").write_bytes(b"\xef\xbb\xbf from file \r\n")
    assert password(PGWLM_PASSWORD_FILE=str(file), PGPASSWORD="x") == " from file "
    assert password("postgresql://u:own@h/d", PGWLM_PASSWORD_FILE=str(file)) == "own"
    assert password(PGWLM_PASSWORD_COMMAND="echo $PGUSER@$PGHOST:$PGPORT") == "u@h:5432"
    with pytest.raises(ConfigError, match="status 3: expired"):
        password(PGWLM_PASSWORD_COMMAND="echo hunter2; echo expired >&2; exit 3")
    with pytest.raises(ConfigError, match="not both"):
        password(PGWLM_PASSWORD_COMMAND="true", PGWLM_PASSWORD_FILE=str(file))

    file.write_text("other:*:*:*:no\nh:5432:*:u:a\\:b\\\\\n")
    file.chmod(0o600)
    assert password(PGPASSFILE=str(file)) == "a:b\\"
    file.chmod(0o644)
    assert password(PGPASSFILE=str(file)) == ""


def test_hosts_that_share_a_name_have_places_of_their_own():
    found = servers("postgresql://db,db,/x?hostaddr=10.0.0.1,10.0.0.2,::1", {})
    assert list(map(place, found)) == ["db:5432 (10.0.0.1)", "db:5432 (10.0.0.2)", "[::1]:5432"]


def test_a_password_command_that_hangs_is_killed_with_its_children(monkeypatch, tmp_path):
    monkeypatch.setattr("pgwlm.control.password.COMMAND_SECONDS", 0.5)
    os.mkfifo(pipe := tmp_path / "pipe")
    (server,) = servers("postgresql://u@h/d", {})
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with pytest.raises(ConfigError, match="took more than"):
            find_password(server | {"password_command": f"sleep 20 > {pipe} | cat"})
        assert select.select([reader], [], [], 5)[0], "the child still has the pipe open"
