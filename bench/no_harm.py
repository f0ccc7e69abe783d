"""Whether any work is slower through pgwlm, with no configuration, than through PgBouncer.

Each shape runs alone and beside a flood from another login: once through PgBouncer with no limit,
and twice through a new pgwlm, cold and then warm. A class's pace is its operations over the time
until the last one ended. A login that had over half of the machine's CPU time through PgBouncer had
more than a fair turn, and its goal is lowered in proportion.
"""

import argparse
import asyncio
import time
from collections import Counter
from contextlib import suppress
from statistics import median

import asyncpg
import psutil
import uvloop

from bench.measuring import describe_setup, markdown_table, progress, run_benchmark
from bench.no_harm_shapes import FLOOD, RESET, SETUP, SHAPES, counting
from bench.pgbouncer import PgBouncer
from pgwlm.cli.sandbox.cluster import Cluster, connection_url
from pgwlm.cli.sandbox.host import LOOPBACK, SandboxError, clean_environment
from pgwlm.cli.sandbox.proxy import CONTROL_ROLE, ProxyProcess, install

WORKER, FLOODER = LOGINS = ("worker", "flooder")
PATIENCE = 90  # seconds past a turn's end, after which it has hung
NO_LIMIT = {"auth_type": "trust", "default_pool_size": 300}


class Client:
    """What an operation is given."""

    def __init__(self, bench, port, login):
        self.rows_per_second, self.archive = bench.rows_per_second, bench.archive
        self.connection = None
        self._bin = bench.cluster.bin
        self._url = connection_url(port, login, "postgres", None) + "?sslmode=disable"
        self._second = None

    async def connect(self):
        return await asyncpg.connect(self._url)

    async def open(self):
        self.connection = await self.connect()
        await self.run("SELECT 1")  # PgBouncer finds it a backend only now

    async def second_connection(self):
        self._second = self._second or await self.connect()
        return self._second

    async def run(self, *statements):
        for statement in statements:
            await self.connection.execute(statement)

    async def program(self, name, *arguments):
        process = await asyncio.create_subprocess_exec(
            self._bin / name, "--dbname", self._url, *arguments, env=clean_environment()
        )
        if await process.wait():
            raise SandboxError(f"{name} failed")

    async def close(self):
        for connection in filter(None, (self.connection, self._second)):
            await connection.close()


class Bench:
    def __init__(self, cluster, seconds):
        self.cluster, self._seconds = cluster, seconds
        self.archive = cluster.directory / "archive.dump"
        self.rows_per_second = 0
        self.elapsed = 0.0  # in the last turn
        cluster.configure({}, [f"host all {','.join(LOGINS)} {LOOPBACK}/32 trust"])
        for login in (*LOGINS, CONTROL_ROLE):
            cluster.add_login(login)
        cluster.sql(f"ALTER DATABASE postgres OWNER TO {WORKER}")
        cluster.sql(f"GRANT ALL ON SCHEMA public TO {WORKER}; SET ROLE {WORKER}; {SETUP}")
        self.upstream = install(cluster)
        uvloop.run(self._prepare())

    def turn(self, port, classes):
        """Each class's operations a second."""
        self.cluster.sql(RESET)
        try:
            return uvloop.run(asyncio.wait_for(self._turn(port, classes), self._seconds + PATIENCE))
        except TimeoutError:
            raise SandboxError(f"the turn of {classes[0].name} hung") from None

    def cpu_by_login(self):
        used = Counter()
        listed = "SELECT pid || ' ' || usename FROM pg_stat_activity WHERE usename IS NOT NULL"
        for pid, login in map(str.split, self.cluster.sql(listed).splitlines()):
            with suppress(psutil.NoSuchProcess):
                used[login] += sum(psutil.Process(int(pid)).cpu_times()[:2])
        return used

    async def _prepare(self):
        client = Client(self, self.cluster.port, WORKER)
        await client.program("pg_dump", "--schema=archive", "-Fc", "--file", self.archive)
        await client.open()
        for _ in range(3):
            began = time.monotonic()
            await client.run(counting(2e6))
            self.rows_per_second = max(self.rows_per_second, 2e6 / (time.monotonic() - began))
        await client.close()

    async def _turn(self, port, classes):
        clients = [
            (each, Client(self, port, login_of(each)))
            for each in classes
            for _ in range(each.count)
        ]
        for _, client in clients:
            await client.open()
        done, ended = Counter(), {}
        working = {client for each, client in clients if each is not FLOOD}
        began = time.monotonic()

        async def repeat(each, client):
            while working if each is FLOOD else time.monotonic() < began + self._seconds:
                await each.operation(client)
                done[each] += 1
                ended[each] = time.monotonic()
            working.discard(client)

        await asyncio.gather(*(repeat(*pair) for pair in clients))
        self.elapsed = time.monotonic() - began
        await asyncio.gather(*(client.close() for _, client in clients))
        return {each: done[each] / (ended[each] - began) for each in classes}


def login_of(clients):
    return FLOODER if clients is FLOOD else WORKER


def one_round(bench, classes, upstream):
    """For each class: its pace through PgBouncer, its login's share there, and pgwlm's ratios."""
    with PgBouncer(bench.cluster.port, dict.fromkeys(LOGINS, ""), NO_LIMIT) as bouncer:
        theirs = bench.turn(bouncer.port, classes)
        total = bench.elapsed * psutil.cpu_count()
        cpu = bench.cpu_by_login()
    with ProxyProcess(upstream) as proxy:
        proxy.wait_for_log("control connection")
        cold, warm = [bench.turn(proxy.port, classes) for _ in range(2)]
    return {
        each: (pace, cpu[login_of(each)] / total, cold[each] / pace, warm[each] / pace)
        for each, pace in theirs.items()
    }


def compare(bench, name, flooded, arguments):
    classes = SHAPES[name] + [FLOOD] * flooded
    upstream = bench.upstream
    if arguments.without_control:
        upstream = connection_url(bench.cluster.port, "nobody", "postgres", "wrong")
    rounds = [one_round(bench, classes, upstream) for _ in range(arguments.rounds)]
    for each in classes:
        pace, share, *ratios = map(median, zip(*(it[each] for it in rounds), strict=True))
        goal = 0.8 * 0.5 / max(0.5, share) if flooded else each.goal
        verdict = "met" if round(min(ratios), 2) >= round(goal, 2) else "missed"
        yield [
            f"{name}{' + flood' * flooded}",
            each.name,
            f"{pace:,.1f}",
            *(f"{ratio:.2f}" for ratio in ratios),
            f"{goal:.2f} {verdict}",
        ]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.no_harm", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", help=f"default: all of {', '.join(SHAPES)}")
    add("--only", choices=("alone", "flood"), help="default: both")
    add("--rounds", type=int, default=1, help="of which the median counts (default 1)")
    add("--seconds", type=float, default=2, help="in which operations begin (default 2)")
    add("--without-control", action="store_true", help="pgwlm gets no control connection")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - SHAPES.keys():
        parser.error(f"there is no shape {min(unknown)}; choose from {', '.join(SHAPES)}")
    if arguments.rounds < 1 or not 0.1 <= arguments.seconds <= 3600:
        parser.error("--rounds must be at least 1, and --seconds from 0.1 to 3600")
    rows = []
    with Cluster(
        {"shared_buffers": "256MB", "max_connections": 500, "autovacuum": "off"}
    ) as cluster:
        bench = Bench(cluster, arguments.seconds)
        for name in arguments.shapes or SHAPES:
            for flooded in {"alone": [False], "flood": [True], None: [False, True]}[arguments.only]:
                for row in compare(bench, name, flooded, arguments):
                    progress("  ".join(row))
                    rows.append(row)
        print(f"{describe_setup(cluster)}\n")
    print(markdown_table(["shape", "class", "PgBouncer /s", "cold", "warm", "goal"], rows))


if __name__ == "__main__":
    run_benchmark(main)
