"""Clients keep a ledger through pgwlm while everything around them fails, and then it is audited.

Exits with 1 if a write was lost, doubled or took effect after an error, a result was wrong, a
client hung, a slot or socket leaked, or the proxy's memory grew.
"""

import argparse
import asyncio
import itertools
import logging
import os
import random
import re
import signal
import socket
import struct
import time
from collections import Counter
from contextlib import suppress
from statistics import median

import psutil
import psycopg
from psycopg import AsyncConnection
from psycopg.pq import TransactionStatus

from bench import ledger
from bench.measuring import (
    cpu_seconds,
    describe_setup,
    markdown_table,
    progress,
    run_benchmark,
    wait_for,
)
from pgwlm.cli.sandbox.cluster import Cluster, connection_url
from pgwlm.cli.sandbox.proxy import CONTROL_ROLE, ProxyProcess, install

USER = "teller"
HANG_SECONDS = 30
MAX_GROWTH_MB = 5
PAUSES = (0, 0, 0, 0.01, 0.05, 0.08, 0.15, 0.16, 0.3)  # some end just as a rule fires
OUTCOMES = (ledger.ACKNOWLEDGED, ledger.REFUSED, ledger.ABORTED, ledger.FAILED, ledger.UNKNOWN)

POLICY = """
sample_interval = "100ms"
short_query_queue = {short_lane}

[[queue]]
name = "first"
query_group = "first"
query_concurrency = {first}
max_queue_time = "400ms"
settings = {{ work_mem = "{work_mem}MB" }}
[[queue.rules]]
rule_name = "slow"
predicate = "query_execution_time > 80ms"
action = "hop"
hop_to = "{second}"

[[queue]]
name = "{second}"
query_group = "second"
query_concurrency = 1
max_waiting = 2
max_queue_time = "300ms"
[[queue.rules]]
rule_name = "too_slow"
predicate = "query_execution_time > 150ms"
action = "abort"

[[queue]]
name = "rest"
{rest}
max_rows_returned = {row_limit}
"""
CALM = {
    "short_lane": "false",
    "first": 2,
    "work_mem": 8,
    "second": "second",
    "rest": "query_concurrency = 2",
    "row_limit": ledger.ROW_LIMIT,
}
CALM_SLOTS = {"first": 2, "second": 1, "rest": 2}


class Chaos:
    def __init__(self, cluster, proxy, seed, pooling):
        self.cluster, self.proxy, self.pooling = cluster, proxy, pooling
        self.url = connection_url(proxy.port, USER, "postgres", cluster.password)
        self.chance = random.Random(seed)
        self.numbers = itertools.count(1)
        self.busy = []  # connections in the middle of an operation
        self.told = {}
        self.faults = Counter()
        self.problems = []
        self.memory = []
        self.over = asyncio.Event()

    async def run(self, seconds, clients):
        restart_every = min(45, seconds / 3)
        async with asyncio.TaskGroup() as tasks:
            for label in itertools.islice(itertools.cycle(CALM_SLOTS), clients):
                tasks.create_task(self.client(label))
            for fault, every in (
                (self.kill_a_client, 1),
                (self.cancel, 0.3),
                (self.terminate_a_backend, 2),
                (self.terminate_the_control_connections, restart_every / 2),
                (self.lock_a_table, 1),
                (self.reload, 3),
                (self.restart_the_server, restart_every),
            ):
                tasks.create_task(self.repeat(fault, every))
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                await asyncio.sleep(1)
                self.memory.append(psutil.Process(self.proxy.pid).memory_info().rss / 2**20)
                if len(self.memory) % 60 == 0:
                    progress(f"{len(self.told)} operations, {self.memory[-1]:.1f} MB")
            self.over.set()

    async def rest(self, seconds):
        """False once the run is over."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.over.wait(), seconds)
        return not self.over.is_set()

    def connect(self, label):
        options = f"-c query_group={label}"
        return AsyncConnection.connect(self.url, autocommit=True, options=options)

    async def client(self, label):
        while await self.rest(0.2):
            try:
                connection = await self.connect(label)
            except psycopg.OperationalError:  # the server is restarting
                continue
            while not connection.closed and await self.rest(self.chance.uniform(0, 0.3)):
                await self.operate(connection)
            await connection.close()

    async def operate(self, connection):
        number, operation = next(self.numbers), self.chance.choice(list(ledger.OPERATIONS))
        name = f"{operation.__name__} {number}"

        def hung():
            self.problems.append(f"{name} hung")
            hang_up(connection)

        watchdog = asyncio.get_running_loop().call_later(HANG_SECONDS, hung)
        self.busy.append(connection)
        outcome = ledger.ACKNOWLEDGED
        try:
            await operation(connection, number, self.chance.choice(PAUSES))
        except ledger.WrongResult as wrong:
            self.problems.append(f"{name}: {wrong}")
        except psycopg.Error as error:
            outcome = ledger.outcome_of(error)
            if outcome == ledger.FAILED and error.sqlstate != "57014":
                self.problems.append(f"{name}: {error.sqlstate} {error}")
        self.busy.remove(connection)
        self.told[number] = (operation, outcome)
        if outcome == ledger.UNKNOWN:
            await connection.close()
        elif connection.info.transaction_status != TransactionStatus.IDLE:
            try:
                await connection.execute("ROLLBACK")
            except psycopg.Error:
                await connection.close()
        watchdog.cancel()

    async def repeat(self, fault, every):
        while await self.rest(self.chance.uniform(0.5, 1.5) * every):
            with suppress(psycopg.OperationalError):  # another fault got there first
                if await fault():
                    self.faults[fault.__name__.replace("_", " ")] += 1

    def victim(self):
        alive = [each for each in self.busy if not each.closed]
        return self.chance.choice(alive) if alive else None

    async def as_superuser(self, sql):
        socket_path = {"host": str(self.cluster.directory)}
        async with await AsyncConnection.connect(self.cluster.url(), **socket_path) as admin:
            return (await admin.execute(sql)).rowcount

    async def kill_a_client(self):
        if victim := self.victim():
            hang_up(victim, reset=self.chance.random() < 0.5)
        return victim

    async def cancel(self):
        if victim := self.victim():
            await victim.cancel_safe()
        return victim

    async def terminate_a_backend(self):
        victim = self.victim()
        return victim and await self.terminate(f"pid = {victim.info.backend_pid}")

    async def terminate_the_control_connections(self):
        return await self.terminate(f"usename = '{CONTROL_ROLE}'")

    def terminate(self, which):
        sql = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {which}"
        return self.as_superuser(sql)

    async def lock_a_table(self):
        """Makes plain reads slow, so that hops replay them."""
        await self.as_superuser("LOCK facts; SELECT pg_sleep(0.2)")
        return True

    async def reload(self):
        changes = {
            "short_lane": self.chance.choice(["true", "false"]),
            "first": self.chance.choice([1, 2, 3, "'a mistake'"]),
            "work_mem": self.chance.choice([4, 8]),
            "second": self.chance.choice(["second", "renamed"]),
            "rest": self.chance.choice(["query_concurrency = 1", "queue_type = 'auto'"]),
        }
        await asyncio.to_thread(self.load_policy, self.pooling + POLICY.format(**CALM | changes))
        return True

    def load_policy(self, policy):
        self.proxy.config_path.write_text(policy)
        start = len(self.proxy.log())
        self.proxy.process.send_signal(signal.SIGHUP)
        self.proxy.wait_for_log("reloaded|reload failed", start=start)

    async def restart_the_server(self):
        await asyncio.to_thread(self.cluster.restart, self.chance.choice(["fast", "immediate"]))
        return True

    def check_for_leaks(self, open_files):
        """Nothing is held with the clients gone, and every slot can be used at once."""
        proxy = self.proxy
        backends = f"SELECT count(*) FROM pg_stat_activity WHERE usename = '{USER}'"
        for what, count in {
            "slots": lambda: proxy.metric("pgwlm_queue_running"),
            "waiters": lambda: proxy.metric("pgwlm_queue_waiting"),
            "connections": lambda: proxy.metric("pgwlm_connections"),
            "backends": lambda: int(self.cluster.sql(backends)),
            "open files": lambda: max(0, psutil.Process(proxy.pid).num_fds() - open_files),
        }.items():
            deadline = time.monotonic() + HANG_SECONDS
            while (left := count()) and time.monotonic() < deadline:
                time.sleep(0.1)
            if left:
                self.problems.append(f"{left:g} {what} leaked")

        self.load_policy(
            "".join(
                f"[[queue]]\nname = '{name}'\nquery_group = '{name}'\n"
                f"query_concurrency = {slots}\nmax_queue_time = '1s'\n"
                for name, slots in CALM_SLOTS.items()
            )
        )
        asyncio.run(self.use_every_slot())

    async def use_every_slot(self):
        clients = [await self.connect(name) for name in Counter(CALM_SLOTS).elements()]
        sleeps = [each.execute("SELECT pg_sleep(2)") for each in clients]
        for result in await asyncio.gather(*sleeps, return_exceptions=True):
            if isinstance(result, Exception):
                self.problems.append(f"a slot could not be used: {result}")
        for each in clients:
            await each.close()


def hang_up(connection, reset=False):
    """What the proxy sees when a client's process dies."""
    with (
        suppress(OSError, psycopg.OperationalError),
        socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
    ):
        if reset:
            duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        duplicate.shutdown(socket.SHUT_RD if reset else socket.SHUT_RDWR)


def report(chaos):
    """Prints the run's figures, and returns what is wrong with them."""
    counts = Counter(chaos.told.values())
    rows = [
        [operation.__name__.replace("_", " "), *(str(counts[operation, each]) for each in OUTCOMES)]
        for operation in ledger.OPERATIONS
    ]
    totals = Counter(outcome for _, outcome in chaos.told.values())
    rows.append(["all", *(str(totals[each]) for each in OUTCOMES)])
    print(markdown_table(["operation", *OUTCOMES], rows))
    actions = Counter(re.findall(r'rule fired .*?action="([^"]+)"', chaos.proxy.log()))
    for title, counted in (("Faults", chaos.faults), ("Rule actions", actions)):
        print(f"\n{title}: " + ", ".join(f"{name} {n}" for name, n in sorted(counted.items())))
    size = len(chaos.memory) // 5
    fifths = [median(chaos.memory[at * size : (at + 1) * size]) for at in range(5)]
    print("\nProxy RSS by fifth of the run, MB: " + ", ".join(f"{each:.1f}" for each in fifths))
    problems = [f"no operation ended as {each!r}" for each in OUTCOMES if not totals[each]]
    if fifths[-1] - fifths[1] > MAX_GROWTH_MB:  # the first fifth fills caches
        problems.append(f"memory grew by more than {MAX_GROWTH_MB} MB")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="at least 20")
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pool-size", type=int, help="run in transaction mode, with this pool")
    options = parser.parse_args()
    if options.seconds < 20:
        parser.error("--seconds must be at least 20, or some faults never happen")
    size = options.pool_size
    pooling = f'pool_mode = "transaction"\npool_size = {size}\nlogin_timeout = 10' if size else ""
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # it warns of each broken pipeline

    with Cluster({"log_min_error_statement": "panic", "log_error_verbosity": "terse"}) as cluster:
        cluster.add_login(USER)
        cluster.add_login(CONTROL_ROLE)
        cluster.sql(f"SET ROLE {USER}; {ledger.SCHEMA}")
        print(f"{describe_setup(cluster)}; {options.seconds} s, seed {options.seed}\n")
        with ProxyProcess(install(cluster), pooling + POLICY.format(**CALM)) as proxy:
            wait_for(lambda: proxy.metric("pgwlm_history_up"), "the proxy's last connection")
            open_files = psutil.Process(proxy.pid).num_fds()
            chaos = Chaos(cluster, proxy, options.seed, pooling)
            asyncio.run(chaos.run(options.seconds, options.clients))
            chaos.check_for_leaks(open_files)
            problems = chaos.problems + report(chaos)
            print(f"Backends handed over: {proxy.metric('pgwlm_backend_handovers_total'):g}")
            print(f"Proxy CPU: {cpu_seconds(proxy.pid):.0f} s")
            with psycopg.connect(cluster.url()) as direct:
                problems += ledger.audit(chaos.told, direct, cluster.log())
            if proxy.stop() != 0:
                problems.append("the proxy did not exit cleanly")
            problems += re.findall(r"(?s)unhandled exception.{0,2000}", proxy.log())
    print("", *problems[:50], f"{len(problems)} problems", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    run_benchmark(main)
