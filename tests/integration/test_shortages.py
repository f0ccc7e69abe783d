"""The proxy when nobody reads its log, and when it runs out of file descriptors."""

import re
import resource
import subprocess

import psutil
import pytest

from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.proxy import PGWLM
from tests.harness import CONTROL_ROLE, WireClient, wire

CHATTY = """
[[queue]]
name = "main"

[[queue.rules]]
rule_name = "rows"
predicate = ["return_row_count > 0"]
action = "log"
"""


@pytest.mark.parametrize("read_at_exit", [True, False])
def test_an_unread_log_holds_up_neither_clients_nor_the_exit(db, tmp_path, cleanup, read_at_exit):
    (config := tmp_path / "pgwlm.toml").write_text(CHATTY)
    flags = ["--config", config, "--upstream", db.url(CONTROL_ROLE), "--listen", "0", "--http", "0"]
    process = subprocess.Popen(
        [*PGWLM, "serve", *flags], stderr=subprocess.PIPE, text=True, env=host.clean_environment()
    )
    cleanup.enter_context(process)
    cleanup.callback(process.kill)
    line = next(line for line in process.stderr if "listening on" in line)
    client = WireClient(int(re.search(r":(\d+)$", line)[1]))
    client.login("alice", database=db.name)
    statement = f"SELECT g AS {'g' * 60} FROM generate_series(1, 1) g"
    for _ in range(600):  # the pipe is full after half of them
        assert client.query(statement).rows == [("1",)]
    client.close()

    process.terminate()
    if read_at_exit:
        log = process.stderr.read()
        assert log.count("rule fired") == 600
        assert log.endswith("stopped\n")
    assert process.wait(20) == 0


def test_out_of_descriptors_logins_are_told_why_and_cancels_still_arrive(proxy, gate):
    p = proxy()
    running = p.wire()
    running.send(wire.query(gate.sql))
    gate.wait()
    limit = psutil.Process(p.pid).num_fds() + 40
    resource.prlimit(p.pid, resource.RLIMIT_NOFILE, (limit, limit))
    admitted = []
    with pytest.raises(ConnectionRefusedError, match=f"53300.*limit of {limit} open files"):
        while True:
            admitted.append(p.wire())
    p.wait_for_log("open files.*LimitNOFILE")

    for _ in range(60):
        p.wire(login=False)
    running.cancel()
    assert running.read_until().sqlstate == "57014"
    assert admitted[-1].query("SELECT 1").rows == [("1",)]
    assert p.reload()
    p.disconnect_all()
    p.wait_for_metric("pgwlm_connections", 0)
    assert p.wire().query("SELECT 1").rows == [("1",)]


def test_a_reload_that_catches_the_file_empty_keeps_the_rules(proxy):
    p = proxy(CHATTY)
    assert not p.reload("")
    assert "half written" in p.log()
    p.connect().execute("SELECT * FROM generate_series(1, 2)")
    p.wait_for_metric("pgwlm_rule_actions_total", 1, rule="rows")
