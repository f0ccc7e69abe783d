"""The loads of bench.protection. Every contender is given the same statements at the same times.

A response time counts from when the statement was due, so falling behind cannot hide it.
"""

import asyncio
import heapq
import io
import itertools
import math
import os
import time
from collections import defaultdict
from contextlib import ExitStack
from random import Random

import asyncpg

CLASSES = ("dashboard", "report", "science", "load")
FLOOD_CLIENTS = 24
DASHBOARD_CONNECTIONS = 16
IDLE_SECONDS = 4.0
IDLE_DASHBOARDS = 30  # at least, where they are few a second
WARM_UP_SECONDS = 0.7  # at most, for each shape
RUN_FUNCTION = """
CREATE OR REPLACE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql
AS $$ BEGIN EXECUTE sql; END $$;
"""

# After AWS's mix. For each class: statements in a burst, and the seconds at which bursts are due.
BURSTS = {
    "dashboard": (16, (0.5, 2.5, 4.5, 6.5)),
    "report": (6, (0.2, 2.3, 4.4)),
    "science": (4, (0.0, 3.2)),
    "load": (3, (1.7, 5.0)),
}


def shortest_remaining_first(jobs):
    """Each job's name, due time and end, if the one with the least left has the whole machine.

    No schedule has a lower mean response time. Jobs are (due, seconds, name), in order of arrival.
    """
    now, ready = 0.0, []
    for arrival, seconds, arriving in [*jobs, (math.inf, 0.0, "")]:
        while ready and now + ready[0][0] <= arrival:
            left, due, name = heapq.heappop(ready)
            now += left
            yield name, due, now
        if ready:
            ready[0][0] -= arrival - now
        now = arrival
        heapq.heappush(ready, [seconds, arrival, arriving])


class Load:
    """One run. `urls` says where each class connects. `size` is 1 for a full run."""

    def __init__(self, workload, urls, seed, size, calls=False):
        """With `calls`, the flood connects for each query, and hides it in a function."""
        self._calls = itertools.count() if calls else None
        self.times = defaultdict(list)
        self._workload = workload
        self._urls = urls
        self._seed = seed
        self._size = size
        self._data = b""
        self._idle = {}
        self._stack = ExitStack()

    async def run(self, scenario, warm):
        """The response times by class, and how long it took until the last statement ended."""
        with self._stack:
            if scenario == "mix":
                self._data = self._copy_data()
                await self._prepare({name: size * len(at) for name, (size, at) in BURSTS.items()})
            else:
                heavy = {"report": FLOOD_CLIENTS} if scenario == "flood" else {}
                await self._prepare({"dashboard": DASHBOARD_CONNECTIONS, **heavy})
            await self._warm_up(warm)
            start = time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                ended = await (self._mix if scenario == "mix" else self._flood)(tasks, start)
            return {"times": self.times, "seconds": (ended or time.monotonic()) - start}

    async def learn(self):
        """Runs each heavy shape once, as a proxy that has been up for a while would have seen."""
        with self._stack:
            await self._prepare(dict.fromkeys(CLASSES[1:], 1))
            random = Random(self._seed)
            for shape in self._workload.reports:
                await self._send("report", shape(random))
            for shape in self._workload.science:
                await self._send("science", shape(random))
            await self._send("load", self._copy_data())

    async def _prepare(self, wanted, **settings):
        for name, count in wanted.items():
            self._idle[name] = asyncio.Queue()
            for _ in range(min(count, DASHBOARD_CONNECTIONS) if name == "dashboard" else count):
                connection = await asyncpg.connect(
                    self._urls[name], ssl=False, server_settings=settings
                )
                self._stack.callback(connection.terminate)
                self._idle[name].put_nowait(connection)

    async def _warm_up(self, warm):
        """Fills the backends' caches. If not `warm`, by other fingerprints than the run's."""
        random = Random(self._seed)
        for shape in self._workload.dashboards:
            until = time.monotonic() + WARM_UP_SECONDS
            for _ in range(2 * DASHBOARD_CONNECTIONS):
                if time.monotonic() > until:
                    break
                text = shape(random)
                await self._send("dashboard", text if warm else f"SELECT * FROM ({text}) other")

    async def _flood(self, tasks, start):
        """A fixed list of heavy queries, so that throughput compares equal work."""
        shapes = self._workload.reports + self._workload.science
        count = max(FLOOD_CLIENTS, round(2 * FLOOD_CLIENTS * self._size))
        heavy = list(itertools.islice(self._statements(shapes), count))
        flooding = "report" in self._idle
        ends = []

        async def client():
            while heavy:
                await self._timed("heavy", heavy.pop(), time.monotonic(), "report")
            ends.append(time.monotonic())

        for _ in range(FLOOD_CLIENTS if flooding else 0):
            tasks.create_task(client())
        arrivals, due, rate = Random(self._seed), start, self._workload.dashboards_per_second
        idle_seconds = max(IDLE_SECONDS, IDLE_DASHBOARDS / rate) * self._size
        for text in self._statements(self._workload.dashboards):
            due += arrivals.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
            over = len(ends) == FLOOD_CLIENTS if flooding else due > start + idle_seconds
            if over:
                break
            tasks.create_task(self._timed("dashboard", text, due))
        return max(ends, default=None)

    async def ideal_mix(self):
        """An estimate of the best possible, from each statement's time alone on one core."""
        with self._stack:
            self._data = self._copy_data()
            await self._prepare(dict.fromkeys(CLASSES, 1), max_parallel_workers_per_gather="0")
            await self._warm_up(True)
            jobs = []
            for due, name, statement in self._mix_statements():
                began = time.monotonic()
                await self._send(name, statement)
                jobs.append((due, (time.monotonic() - began) / os.cpu_count(), name))
        ends = list(shortest_remaining_first(jobs))
        for name, due, end in ends:
            self.times[name].append(end - due)
        return {"times": self.times, "seconds": ends[-1][2]}

    async def _mix(self, tasks, start):
        for at, name, statement in self._mix_statements():
            if (early := start + at - time.monotonic()) > 0:
                await asyncio.sleep(early)
            tasks.create_task(self._timed(name, statement, start + at))

    def _mix_statements(self):
        workload = self._workload
        statements = {
            "dashboard": self._statements(workload.dashboards),
            "report": self._statements(workload.reports),
            "science": self._statements(workload.science),
            "load": itertools.repeat(self._data),
        }
        for at, name in sorted((at, name) for name, (_, times) in BURSTS.items() for at in times):
            for statement in itertools.islice(statements[name], BURSTS[name][0]):
                yield at * self._size, name, statement

    def _statements(self, shapes):
        random = Random(self._seed)
        return (shape(random) for shape in itertools.cycle(shapes))

    def _copy_data(self):
        random, rows = Random(self._seed), round(self._workload.load_rows * self._size)
        return "".join(self._workload.load_row(random) for _ in range(rows)).encode()

    async def _timed(self, label, statement, due, name=None):
        await self._send(name or label, statement)
        self.times[label].append(time.monotonic() - due)

    async def _send(self, name, statement):
        if self._calls and name == "report":
            connection = await asyncpg.connect(self._urls[name], ssl=False)
            await connection.execute(f"SELECT run($q${statement}$q$) AS r{next(self._calls)}")
            await connection.close()
            return
        connection = await self._idle[name].get()
        if name == "load":
            await connection.copy_to_table(self._workload.load_table, source=io.BytesIO(statement))
        elif name == "dashboard" and self._workload.dashboards_in_transactions:
            async with connection.transaction():
                await connection.execute(statement)
        else:
            await connection.execute(statement)
        self._idle[name].put_nowait(connection)
