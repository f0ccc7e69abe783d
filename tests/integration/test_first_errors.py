"""The mistakes that a new user makes first: each message names the place, the cause and the fix."""

import shlex
import socket

import pytest

from tests.harness import CONTROL_ROLE, PASSWORD, run_pgwlm


@pytest.fixture
def held_port():
    """A socket that has a port, and does not listen yet."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def error_of(*arguments, **options):
    done = run_pgwlm(*arguments, **options)
    assert done.returncode == 1
    assert "Errno" not in done.stderr and "Traceback" not in done.stderr
    return done.stderr


def test_a_wrong_port(held_port):
    address = f"127.0.0.1:{held_port.getsockname()[1]}"
    said = error_of("install", "--upstream", f"postgresql://postgres@{address}/pgwlm")
    assert f"PostgreSQL at {address} (connection refused). Check that the server is running" in said


@pytest.mark.parametrize(
    ("password", "database", "cause", "fix"),
    [
        ("", "test", "password authentication failed", "put its password in PGPASSWORD"),
        ("wrong", "test", "password authentication failed", "password in the URL or PGPASSWORD"),
        (PASSWORD, "nowhere", 'database "nowhere" does not exist', "`pgwlm install`"),
    ],
)
def test_a_refused_login(db, tmp_path, password, database, cause, fix):
    env = {"PGPASSWORD": password, "HOME": str(tmp_path)}
    said = error_of("report", "--upstream", db.url(CONTROL_ROLE, database, None), env=env)
    assert f"PostgreSQL at 127.0.0.1:{db.port} refused the login: {cause}" in said
    assert fix in said


def test_no_server_is_named():
    assert "no PostgreSQL server is named. Give --upstream" in error_of("serve")


def test_a_port_that_is_in_use(db, held_port):
    held_port.listen()
    port = held_port.getsockname()[1]
    flags = ("--listen", port, "--http", 0, "--no-cpu-priority")
    said = error_of("serve", "--upstream", db.url(CONTROL_ROLE), *flags)
    assert f"cannot listen on 127.0.0.1:{port}: address already in use. Choose another" in said


def test_the_command_that_the_log_gives_installs_the_missing_schema(db, proxy):
    p = proxy()
    command = p.wait_for_log("schema wlm is missing .* run: pgwlm (.*)\n")[1]
    arguments = shlex.split(command.replace("ADMIN", "postgres"))
    run_pgwlm(*arguments, env={"PGPASSWORD": PASSWORD}, check=True)
    p.wait_for_log("history is being stored")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("name = adhoc", "line 2, column 8). Words, and numbers with a unit, need quotes"),
        ("max_queue_time = 5s", "need quotes"),
        ("slots = 2", "query_concurrency"),
    ],
)
def test_a_slip_in_the_file(tmp_path, line, fix):
    (file := tmp_path / "policy.toml").write_text(f"[[queue]]\n{line}\n")
    said = error_of("check", file)
    assert said.startswith(f"error: {file}: ") and fix in said
