"""Dashboards while 150 heavy clients share their login, on a server with 100 connections.

pgwlm has no configuration. Its heavy throughput is compared with PgBouncer's best pool.
"""

import argparse
import asyncio
import itertools
import time
from contextlib import asynccontextmanager, nullcontext
from random import Random
from statistics import median, quantiles

import asyncpg
import uvloop

from bench.measuring import describe_setup, markdown_table, progress, run_benchmark
from bench.protection_contenders import AUTOMATIC, LOGINS, SHARED_POOL, Contender, started
from bench.protection_load import DASHBOARD_CONNECTIONS, Load
from bench.protection_workloads.orders import WORKLOAD
from pgwlm.cli.sandbox.cluster import Cluster
from pgwlm.cli.sandbox.proxy import CONTROL_ROLE, install

HEAVY_CLIENTS = 150
DASHBOARDS_PER_SECOND = 10  # a login costs about as much as a dashboard's query
POOL_SIZES = (2, 6)
HEADINGS = ["clients", "refused", "p95", "idle p95", "ratio", "heavy /s", "best pool /s", "ratio"]


class Flood:
    def __init__(self, url, stays, in_transaction):
        self.times, self.refused = [], 0
        self._url, self._stays, self._in_transaction = url, stays, in_transaction
        self._connections = asyncio.Queue()

    async def run(self, heavy_clients):
        """Returns the heavy queries a second. Each heavy client sends one."""
        shapes, random = WORKLOAD.reports + WORKLOAD.science, Random(1)
        texts = [each(random) for each in itertools.islice(itertools.cycle(shapes), heavy_clients)]
        for _ in range(DASHBOARD_CONNECTIONS * self._stays):
            self._connections.put_nowait(await self._connect())
        for shape in WORKLOAD.dashboards * DASHBOARD_CONNECTIONS:
            await self._dashboard(shape(random), time.monotonic())
        own = [await self._connect() if self._stays else None for _ in texts]
        self.times.clear()
        start = due = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            heavy = [tasks.create_task(self._heavy(*each)) for each in zip(own, texts, strict=True)]
            for shape in itertools.cycle(WORKLOAD.dashboards):
                due += random.expovariate(DASHBOARDS_PER_SECOND)
                await asyncio.sleep(due - time.monotonic())
                if all(each.done() for each in heavy) and due > start + 5:
                    break
                tasks.create_task(self._dashboard(shape(random), due))
        while not self._connections.empty():
            own.append(self._connections.get_nowait())
        for connection in filter(None, own):
            await connection.close()
        return len(heavy) / (max([each.result() for each in heavy], default=due) - start)

    def p95(self):
        return 1000 * quantiles(self.times, n=20)[-1]

    def _connect(self):
        return asyncpg.connect(self._url, ssl=False, timeout=120)

    async def _heavy(self, connection, text):
        await self._send(connection, text)
        return time.monotonic()

    async def _dashboard(self, text, due):
        connection = await self._connections.get() if self._stays else None
        await self._send(connection, text)
        self.times.append(time.monotonic() - due)
        if connection:
            self._connections.put_nowait(connection)

    async def _send(self, connection, text):
        try:
            async with (
                nullcontext(connection) if connection else self._connected() as client,
                client.transaction() if self._in_transaction else nullcontext(),
            ):
                await client.execute(text)
        except asyncpg.TooManyConnectionsError:
            self.refused += 1

    @asynccontextmanager
    async def _connected(self):
        connection = await self._connect()
        yield connection
        await connection.close()


def best_pool(cluster):
    rates = []
    for size in POOL_SIZES:
        with started(Contender(SHARED_POOL, (size,)), cluster, None, False) as urls:
            rates.append(uvloop.run(Flood(urls["report"], True, False).run(HEAVY_CLIENTS)))
    return max(rates)


def through_pgwlm(cluster, upstream, size, stays, in_transaction):
    with started(Contender(AUTOMATIC), cluster, upstream, True) as urls:
        uvloop.run(Load(WORKLOAD, urls, -1, size).learn())
        idle, flooded = (Flood(urls["report"], stays, in_transaction) for _ in range(2))
        uvloop.run(idle.run(0))
        rate = uvloop.run(flooded.run(HEAVY_CLIENTS))
    return flooded.refused, flooded.p95(), idle.p95(), flooded.p95() / idle.p95(), rate


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.lockout", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each (default 3)")
    parser.add_argument("--size", type=float, default=1.0, help="scales the data (default 1)")
    options = parser.parse_args()
    ways = {
        f"{staying}, {ending}": (staying == "stay", ending == "transactions")
        for staying in ("stay", "connect for each query")
        for ending in ("autocommit", "transactions")
    }
    runs = {name: [] for name in ways}
    with Cluster({"shared_buffers": "512MB", "autovacuum": "off", "max_connections": 100}) as pg:
        for login in (*LOGINS, CONTROL_ROLE):
            pg.add_login(login)
        upstream = install(pg)
        grant = "GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC; VACUUM ANALYZE"
        pg.sql(f"\\set scale {options.size:f}\n{WORKLOAD.setup}{grant}")
        for _ in range(options.rounds):
            best = best_pool(pg)
            for name, way in ways.items():
                run = through_pgwlm(pg, upstream, options.size, *way)
                runs[name].append((*run, best, run[-1] / best))
                progress(f"{name}: {' '.join(f'{each:.2f}' for each in runs[name][-1])}")
        print(
            f"{describe_setup(pg)}\nMedians of {options.rounds} rounds. Times are milliseconds.\n"
        )
    rows = []
    for name, results in runs.items():
        refused, *figures = zip(*results, strict=True)
        rows.append([name, str(sum(refused)), *(f"{median(each):.2f}" for each in figures)])
    print(markdown_table(HEADINGS, rows))


if __name__ == "__main__":
    run_benchmark(main)
