"""Nothing hangs, and nobody is much worse off than with no proxy: generated workloads."""

import itertools
import math
from random import Random

import pytest

from pgwlm.wlm.admission.waiting_room import ticket_of
from pgwlm.wlm.query import COMPLETED
from tests.unit.virtual_server import COST_PER_SECOND, STEP, VirtualServer

SECONDS = 8  # for which clients begin new work
MANUAL = 'short_query_queue = true\n[[queue]]\nname = "q"\nquery_concurrency = {}\n'


class Kind:
    """What a group of clients sends, and how far its plan and its past can be believed."""

    def __init__(self, number, random):
        self.user = f"login{random.randrange(3)}"
        self.seconds = math.exp(random.uniform(math.log(0.005), math.log(3)))
        self.spread = random.choice([1, 1, 2, 30])
        self.processes = random.choice([0, 1, 1, 1])
        self.plan_error = random.choice([1, 1, 0, 0.001, 20])
        self.plain = random.random() < 0.5
        self.lock = random.choice([None, None, "row", "other row"])
        self.stays_connected = self.lock is not None or random.random() < 0.7
        self.writes = number % 2 == 0  # else nothing shows that it holds a lock
        self.pause = random.choice([0, 0, 0.3])
        texts = ("SELECT * FROM t{}_{}", "UPDATE t{}_{} SET n = 1", "CREATE TABLE t{}_{} ()")
        self._text, self._number = random.choice(texts), number
        self._names = itertools.count() if random.random() < 0.3 else itertools.repeat(0)

    def statement(self, random):
        seconds = min(5, self.seconds * (self.spread if random.random() < 0.2 else 1))
        cost = seconds * COST_PER_SECOND * self.plan_error
        traits = {"processes": self.processes, "plain": self.plain and not self.lock, "cost": cost}
        return self._text.format(self._number, next(self._names)), seconds, traits


class Workload:
    def __init__(self, seed, policy=""):
        self.random = random = Random(seed)
        cores = random.choice([1, 2, 2, 4, 8, 16, 64])
        self.server = VirtualServer(policy, cores=cores)
        self.ends_at = self.server.now + SECONDS
        self.jobs, self.due = [], []
        self.outages = random.choice([0, 0, 0.01, 1])  # the chance that sampling stops, each step
        for number in range(random.randint(2, 5)):
            kind = Kind(number, random)
            for _ in range(random.randint(1, 6 if kind.lock else 3 * cores)):
                self.after(random.uniform(0, 2), self.client(kind))

    def after(self, seconds, client):
        self.due.append((self.server.now + seconds, client))

    def client(self, kind):
        """Transactions take their locks in one order, so the server itself sees no deadlock."""
        server, random = self.server, self.random
        connection = server.connect(kind.user) if kind.stays_connected else None
        while server.now < self.ends_at:
            locks = [kind.lock, None, "row"][: random.randint(1, 3)] if kind.lock else [None]
            for at, lock in enumerate(locks):
                text, seconds, traits = kind.statement(random)
                traits |= {"user": kind.user, "on": connection, "lock": lock}
                traits["mid_work"] = at > 0 and kind.writes
                yield text, seconds, traits
            server.unlock(connection)
            yield random.uniform(0, kind.pause)

    def advance(self, client):
        step = next(client, None)
        if isinstance(step, tuple):
            text, seconds, traits = step
            job = self.server.submit(text, seconds, then=lambda: self.after(0, client), **traits)
            job.shared, job.predicted = [], 0
            self.jobs.append(job)
        elif step is not None:
            self.after(step, client)

    def run(self):
        """Notes for each statement how much of a core plain sharing would give it at each step."""
        server = self.server
        while self.due or server.manager.live:
            assert server.now < self.ends_at + 600, "it hangs"
            due, self.due = self.due, []
            for at, client in due:
                self.advance(client) if at <= server.now else self.due.append((at, client))
            live = [query.client.owner for query in server.manager.live]
            blocked = {job for job in server.running if job.blocker}
            pace = min(1, server.cores / max(1, sum(j.processes for j in live if j not in blocked)))
            for job in live:
                if job not in blocked:
                    job.shared.append(pace)
                if job.waiting:
                    job.predicted = max(job.predicted, ticket_of(job.query).predicted)
            if self.random.random() < (self.outages if server.sampling else 0.003):
                server.sampling = not server.sampling or self.outages == 0
            server.step()
        server.check_books()
        assert all(job.ended_at and job.query.outcome == COMPLETED for job in self.jobs)


@pytest.mark.parametrize("seed", range(40))
def test_no_statement_takes_over_a_second_plus_three_times_what_sharing_would_take(seed):
    """Time spent waiting for a lock on the server is left out."""
    workload = Workload(seed)
    workload.run()
    for job in workload.jobs:
        after_a_second = STEP * sum(job.shared[round(1 / STEP) :])
        assert after_a_second <= 3 * max(job.seconds, job.predicted), job.query.text


@pytest.mark.parametrize("seed", range(12))
def test_everything_finishes_in_a_manual_queue(seed):
    Workload(seed, MANUAL.format(1 + seed % 4)).run()
