"""`pgwlm demo`."""

import re
import signal
import subprocess

import psutil
import pytest

from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.proxy import PGWLM
from tests.harness import run_pgwlm, wait_until
from tests.harness.programs import run


class Demo:
    def __init__(self, cleanup, *flags):
        # Not pytest's directory, which the server's account may not enter.
        self.scratch = host.private_directory()
        self.scratch.chmod(0o755)
        cleanup.callback(run, "rm", "-rf", self.scratch)
        env = {"TMPDIR": str(self.scratch), "PGWLM_PG_BIN": str(host.postgres_bin())}
        self.process = subprocess.Popen(
            [*PGWLM, "demo", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=host.clean_environment() | env,
        )
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)

    def read_until(self, text):
        output = ""
        for line in self.process.stdout:
            output += line
            if text in line:
                return output
        raise AssertionError(f"the demo ended without {text!r}:\n{output}")

    def end(self, number):
        """Sends a signal, checks that nothing is left behind, and returns the exit status."""
        (pid_file,) = self.scratch.glob("*/data/postmaster.pid")
        server = psutil.Process(int(pid_file.read_text().split()[0]))
        started = [server, *psutil.Process(self.process.pid).children()]
        self.process.send_signal(number)
        assert "Traceback" not in self.process.communicate(timeout=60)[0]
        assert list(self.scratch.iterdir()) == []
        wait_until(lambda: not any(map(_is_alive, started)), "the demo's processes to end")
        return self.process.returncode


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.timeout(300)
def test_it_compares_shows_rules_and_stays_up_until_ctrl_c(cleanup):
    demo = Demo(cleanup, "--seconds", "1", "--keep")
    output = demo.read_until("Press Ctrl-C")
    for name in ("flood, without pgwlm", "flood, with pgwlm"):
        assert re.search(rf"{name} .* ms .* ms .* \d+\.\d\d", output)
    for action, rule in [("log", "large_result"), ("hop", "not_a_dashboard"), ("abort", "runaway")]:
        assert action in re.search(rf"log: +(.*{rule}.*)", output)[1]
    assert "client: SELECT 20000" in output
    assert re.search("client: ERROR 57014: .*runaway", output)

    psql = re.search("Connect: +(.*)", output)[1].split()
    assert run(*psql, "-XAtc", "SELECT to_regnamespace('wlm')", check=True).stdout == "\n"
    psql = re.search("History: +(.*)", output)[1].split()
    aborts = "SELECT trim(rule) FROM stl_wlm_rule_action WHERE action = 'abort'"
    assert run(*psql, "-XAtc", aborts, check=True).stdout == "runaway\n"
    assert demo.end(signal.SIGINT) == 0


def test_sigterm_during_the_flood_leaves_nothing_behind(cleanup):
    demo = Demo(cleanup, "--seconds", "4")
    demo.read_until("idle server")
    assert demo.end(signal.SIGTERM) == 130


def test_without_postgresql_it_says_what_to_do(tmp_path):
    done = run_pgwlm("demo", env={"PGWLM_PG_BIN": str(tmp_path)})
    assert done.returncode == 1
    assert "Set it to the bin directory" in done.stderr
    assert "Traceback" not in done.stderr
