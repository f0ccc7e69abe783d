"""The commands of the README and the tutorial, as written, against a server that asks for SCRAM.

Only the ports are replaced, and the package under test stands in for `pip install`.
"""

import os
import re
import shlex
import signal
import subprocess
import urllib.error
from contextlib import suppress

import pytest

from pgwlm.cli.sandbox.host import LOOPBACK, clean_environment, free_port
from pgwlm.cli.sandbox.proxy import DIRECT_HTTP, PGWLM
from tests.harness import wait_until
from tests.harness.programs import REPOSITORY

ADMIN_PASSWORD = "your-admin-password"
# A block of commands, and what the page shows of their output.
STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
ENDED = re.compile(r"\[status (\d+)\]\n")


class Terminal:
    def __init__(self, db, directory):
        self.ports = {"5432": db.port, "5439": free_port(), "9439": free_port()}
        self.screen = directory / "screen"
        (program := directory / "pgwlm").write_text(f'#!/bin/sh\nexec {shlex.join(PGWLM)} "$@"\n')
        program.chmod(0o755)
        env = clean_environment() | {
            "HOME": str(directory),
            "PATH": f"{directory}:{db.cluster.bin}:{os.environ['PATH']}",
            "PGWLM_LISTEN": str(self.ports["5439"]),
            "PGWLM_HTTP": str(self.ports["9439"]),
        }
        with self.screen.open("a") as screen:
            self.shell = subprocess.Popen(
                ["bash"],
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
                text=True,
                cwd=directory,
                env=env,
                start_new_session=True,  # so psql has no terminal at which to ask for a password
            )
        self.type("trap 'failed=$?' ERR\n")

    def type(self, commands):
        """What they printed, and the status of the last one that failed."""
        start = len(self.screen.read_text())
        commands = re.sub("|".join(self.ports), lambda port: str(self.ports[port[0]]), commands)
        self.shell.stdin.write(f'{{ failed=0\n{commands}echo "[status $failed]"\n}} </dev/null\n')
        self.shell.stdin.flush()
        wait_until(lambda: ENDED.search(self.screen.read_text(), start), commands)
        ended = ENDED.search(self.screen.read_text(), start)
        return ended.string[start : ended.start()], int(ended[1])

    def follow(self, page):
        """Yields each step's commands and output, having compared that with the page's."""
        for commands, shown in STEP.findall((REPOSITORY / page).read_text()):
            if "pip install" in commands:
                continue
            printed, status = self.type(commands)
            assert bool(status) == shown.startswith("ERROR"), printed
            assert shape(shown) in shape(printed)
            if "pgwlm serve" in commands:
                wait_until(self.is_ready, "pgwlm to start")
            yield commands, printed

    def is_ready(self):
        with suppress(urllib.error.URLError):
            return DIRECT_HTTP.open(f"http://{LOOPBACK}:{self.ports['9439']}/readyz").read()

    def close(self):
        os.killpg(self.shell.pid, signal.SIGKILL)
        self.shell.communicate()
        print(self.screen.read_text())  # pytest shows it if the test failed


def shape(text):
    """Ids and times differ from run to run."""
    return " ".join(re.sub(r"\d+(\.\d+)?", "0", text).split())


@pytest.fixture
def server(new_db):
    db = new_db()
    db.execute(f"ALTER ROLE postgres PASSWORD '{ADMIN_PASSWORD}'")
    return db


@pytest.fixture
def terminal(server, tmp_path, cleanup):
    terminal = Terminal(server, tmp_path)
    cleanup.callback(terminal.close)
    return terminal


def test_the_readme_gets_a_statement_through_the_proxy_and_into_the_history(server, terminal):
    assert any("pgwlm serve" in commands for commands, _ in list(terminal.follow("README.md")))
    assert not terminal.is_ready(), "the tutorial needs the same ports"
    history = server.connect("postgres", dbname="pgwlm", password=ADMIN_PASSWORD)
    stored = "SELECT 1 FROM wlm.svv_wlm_query_history WHERE outcome = 'completed'"
    wait_until(lambda: history.execute(stored).fetchall(), "the statement's record")


def test_the_tutorial_ends_with_its_policy_enforced(server, terminal):
    statements = []
    for commands, _ in terminal.follow("docs/tutorial.md"):
        if "svv_wlm_query_history" in commands:
            with server.connect("postgres", dbname="pgwlm", password=ADMIN_PASSWORD) as history:
                statements = history.execute(
                    "SELECT service_class_name, exec_start_time, exec_end_time"
                    " FROM wlm.stl_wlm_query WHERE userid = 'analyst'::regrole ORDER BY 2"
                ).fetchall()
    queues, starts, ends = zip(*statements, strict=True)
    assert queues == ("adhoc",) * 4
    # Each row is dated by the wall clock on its own, so two rows can be a little out of step.
    gaps = [(start - end).total_seconds() for end, start in zip(ends, starts[1:], strict=False)]
    assert min(gaps) > -0.5  # one slot: two reports side by side would overlap by 2 s
    assert 4.5 < (ends[1] - starts[1]).total_seconds() < 60  # the rule
    assert server.rows("SELECT 1 FROM pg_roles WHERE rolname IN ('pgwlm', 'analyst')") == []
