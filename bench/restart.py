"""What clients notice of a restart and of a failover. Exits with 1 if a goal is missed."""

import argparse
import os
import re
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import psycopg

from bench.measuring import describe_setup, markdown_table, progress, run_benchmark, wait_for
from bench.stage import POLICY, USER, set_stage
from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.host import LOOPBACK, SandboxError
from pgwlm.cli.sandbox.proxy import CONTROL_DATABASE, CONTROL_ROLE, ProxyProcess

RESTARTS = 5
CLIENTS = 4
LONGEST_PAUSE = 0.25
LONGEST_FAILOVER = 5.0


class Service:
    """A proxy, and the processes that take over from it."""

    def __init__(self, proxy):
        self._proxy, self._pid = proxy, proxy.pid

    def restart(self):
        start = len(self._proxy.log())
        os.kill(self._pid, signal.SIGUSR2)
        outcome = r"restart failed.*|process (\d+) has taken over"
        found = wait_for(lambda: re.search(outcome, self._proxy.log()[start:]), "a restart")
        if not found[1]:
            raise SandboxError(found[0])
        self._pid = int(found[1])
        wait_for(lambda: "listening on" in self._proxy.log()[start:], "the new process")


@contextmanager
def service(stage, policy):
    with stage.pgwlm(policy) as (target, proxy), ExitStack() as stack:
        stack.callback(host.Janitor(["kill", "-9", f"-{proxy.pid}"]).run)  # its process group
        yield target, Service(proxy)


def longest_pause(logs):
    """From one transaction's end to the same client's next, so that logins count too."""
    ends = {}
    for log in logs:
        for line in log.read_text().splitlines():
            client, *_, seconds, microseconds = line.split()
            ends.setdefault(client, []).append(int(seconds) + int(microseconds) / 1e6)
    return max(later - earlier for each in ends.values() for earlier, later in pairwise(each))


def under_load(stage, seconds, restarts, flags):
    """The transactions and the longest pause. Any client's error is raised."""
    with (
        service(stage, POLICY) as (target, proxy),
        target.connect() as patient,
        tempfile.TemporaryDirectory() as directory,
        ThreadPoolExecutor() as threads,
    ):
        statement = threads.submit(patient.execute, f"SELECT pg_sleep({seconds})")
        options = ("-N", "-c", CLIENTS, "-j", CLIENTS, "-T", seconds, *flags)
        stage.cluster.sql("TRUNCATE pgbench_history")
        load = threads.submit(target.run, "pgbench", "-nl", f"--log-prefix={directory}/t", *options)
        began = time.monotonic()
        for number in range(1, restarts + 1):
            time.sleep(max(0, began + number * seconds / (restarts + 2) - time.monotonic()))
            proxy.restart()
        if load.done():
            load.result()
            raise SandboxError("the load ended before the last restart: raise --seconds")
        statement.result()
        done = int(re.search(r"actually processed: (\d+)", load.result())[1])
        if (stored := int(stage.cluster.sql("SELECT count(*) FROM pgbench_history"))) != done:
            raise SandboxError(f"pgbench committed {done} rows, and the server has {stored}")
        return done, longest_pause(Path(directory).iterdir())


def past_the_deadline(stage):
    """What ends a client that is nearly always in a transaction, and the rows that it loses."""
    stage.cluster.sql(f"CREATE TABLE work (n int); GRANT ALL ON work TO {USER}")

    def work(client):
        committed = 0
        while True:
            began = False
            try:
                client.execute("BEGIN")
                began = True
                client.execute("INSERT INTO work SELECT 1 FROM pg_sleep(0.3)")
                client.execute("COMMIT")
            except psycopg.Error as error:
                return error.sqlstate, began, committed
            committed += 1

    with (
        ThreadPoolExecutor() as threads,
        service(stage, f"restart_timeout = 1\n{POLICY}") as (target, proxy),
        target.connect() as client,
    ):
        working = threads.submit(work, client)
        proxy.restart()
        sqlstate, in_transaction, committed = working.result(60)
    return sqlstate, in_transaction, committed, int(stage.cluster.sql("SELECT count(*) FROM work"))


def failover(stage, falls_silent):
    """Seconds from the call of pg_promote until a new login has written on the standby."""
    primary = stage.cluster
    with primary.replica() as standby, ExitStack() as stack:
        hosts = ",".join(f"{LOOPBACK}:{each.port}" for each in (primary, standby))
        upstream = f"postgresql://{CONTROL_ROLE}:{primary.password}@{hosts}/{CONTROL_DATABASE}"
        proxy = stack.enter_context(ProxyProcess(upstream, POLICY))
        target = stage.direct()._replace(port=proxy.port)

        def port_written_to():
            with suppress(psycopg.Error), target.connect(connect_timeout=2) as client:
                return client.execute("SELECT inet_server_port(), txid_current()").fetchone()[0]

        wait_for(lambda: port_written_to() == primary.port, "the primary")
        if falls_silent:
            stack.enter_context(frozen(primary))
        else:
            primary.stop("immediate")
            stack.callback(primary.start)
        began = time.monotonic()
        standby.sql("SELECT pg_promote()")
        wait_for(lambda: port_written_to() == standby.port, "the promoted standby", every=0.02)
        return time.monotonic() - began


@contextmanager
def frozen(cluster):
    """Its sockets stay open and say nothing, as when its host has lost power."""
    pid = int((cluster.data / "postmaster.pid").read_text().split()[0])
    with ExitStack() as stack:
        postmaster = psutil.Process(pid)
        postmaster.suspend()
        stack.callback(postmaster.resume)
        for process in postmaster.children():
            process.suspend()
            stack.callback(process.resume)
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=30, help="of each load and its statement")
    seconds = parser.parse_args().seconds
    rows, met = [], True
    with set_stage(rounds=1, seconds=seconds, scale=CLIENTS) as stage:
        print(describe_setup(stage.cluster))
        for flags in ((), ("-C",)):
            for restarts in (0, RESTARTS):
                name = " ".join(["pgbench -N", *flags])
                progress(f"{name}, {restarts} restarts")
                done, pause = under_load(stage, seconds, restarts, flags)
                rows.append([name, str(restarts), str(done), f"{pause * 1000:.0f} ms"])
                met &= pause <= LONGEST_PAUSE or not restarts
        print(markdown_table(["load", "restarts", "transactions", "longest pause"], rows))
        print(f"No client got an error, and each statement of {seconds} s ran to its end.")

        sqlstate, in_transaction, committed, stored = past_the_deadline(stage)
        print(
            f"Past restart_timeout: {sqlstate} {'inside a' if in_transaction else 'outside any'}"
            f" transaction, after {committed} commits, of which the server has {stored}."
        )
        met &= (sqlstate, in_transaction, stored) == ("57P01", False, committed)

        for falls_silent, how in ((False, "stopped"), (True, "fell silent")):
            taken = failover(stage, falls_silent)
            print(
                f"The primary {how}: a login wrote on the standby {taken:.1f} s after pg_promote."
            )
            met &= taken <= LONGEST_FAILOVER
    return int(not met)


if __name__ == "__main__":
    run_benchmark(main)
