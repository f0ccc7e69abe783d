"""A WorkloadManager on a virtual clock, in front of a server that shares its cores evenly."""

import itertools
from collections import Counter

from pgwlm.sql.classify import classify
from pgwlm.sql.statement import IMPURE, PLAIN
from pgwlm.wlm.admission.waiting_room import ticket_of
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import COMPLETED, Client, Owner, Query
from pgwlm.wlm.queues.queue import SHORT_LANE_CLASS
from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.ticket import RUNNING, WAITING
from tests.unit.policies import loaded

STEP = 0.01
COST_PER_SECOND = 100_000


class Job(Owner):
    """One statement. It takes `seconds` if it has `processes` cores; with none, it sleeps."""

    def __init__(self, server, seconds, processes=1, cost=None, plain=True, then=None):
        super().__init__()
        self.server = server
        self.seconds = self.left = seconds
        self.processes = self.most_processes = processes
        self.cost = seconds * COST_PER_SECOND if cost is None else cost
        self.plain = plain
        self.then = then
        self.query = None
        self.starts = []
        self.used_lane = self.explained = self.restarting = False
        self.faulty = self.crashed = self.stalled = self.stays_connected = False
        self.lock = None  # it takes this first, and its client holds it until `unlock`
        self.notices = []
        self.verdict = self.ended_at = None

    @property
    def waiting(self):
        return self.query.state == WAITING

    @property
    def running(self):
        return self.query.state == RUNNING

    @property
    def response(self):
        return (self.ended_at or self.server.now) - self.query.arrived_at

    @property
    def blocker(self):
        """The client whose lock it waits for. If that is free, it takes it."""
        client = self.query.client
        holder = self.server.locks.setdefault(self.lock, client) if self.lock else client
        return None if holder is client else holder

    @property
    def runnable(self):
        return 0 if self.blocker else self.processes

    def start(self, query):
        self._fail_if_faulty()
        assert self not in self.server.running
        self.server.running[self] = None
        self.starts.append(self.server.now)
        self.processes = self.most_processes
        self.left = self.seconds
        if query.running.without_workers and self.processes:
            self.left *= self.processes
            self.processes = 1
        self.used_lane |= query.service_class == SHORT_LANE_CLASS
        if query.running.may_restart or query.rules.needs_purity:
            query.set_purity(PLAIN if self.plain and query.statement.read else IMPURE)

    def stop(self, query, verdict):
        self._fail_if_faulty()
        self.verdict = verdict
        self.server.later.append(lambda: self.end(verdict.outcome))

    def restart(self, query):
        if query.purity < PLAIN or self not in self.server.running:
            return False
        self.restarting = True
        self.server.later.append(self._requeue)
        return True

    def explain(self, query):
        server = self.server
        if self.cost and not self.explained:
            self.explained = True
            server.later.append(lambda: server.manager.costed(query, self.cost, server.now))
        return bool(self.cost)

    def look_for_blockers(self):
        self.server.later.append(self.server.report_blockers)

    def wake(self):
        self._fail_if_faulty()

    def terminate(self, verdict):
        self.verdict = verdict

    def crash(self):
        self.crashed, self.ended_at = True, self.server.now
        self.server.running.pop(self, None)

    def notify(self, message):
        self.notices.append(message)

    def stalled_since(self):
        return self.starts[-1] if self.stalled else NEVER

    def _fail_if_faulty(self):
        if self.faulty:
            raise ZeroDivisionError

    def end(self, outcome=COMPLETED):
        if self.ended_at is None:
            server = self.server
            self.ended_at = server.now
            server.running.pop(self, None)
            server.manager.finish(self.query, outcome, server.now)
            if not self.stays_connected:
                server.manager.disconnect(self.query.client, server.now)
            if self.then is not None:
                self.then()

    def park(self):
        """Its fetch has ended, and its cursor stays open."""
        self.plain = False
        self.query.set_purity(IMPURE)
        del self.server.running[self]
        self.server.manager.park(self.query, self.server.now)

    def send(self):
        """The statement, or its cursor's next fetch."""
        refusal = self.server.manager.submit(self.query, self.server.now)
        if refusal is not None:
            self.verdict = refusal
            self.end(refusal.outcome)
        elif self.running:
            self.start(self.query)

    def _requeue(self):
        if self.ended_at is None and self.verdict is None:
            del self.server.running[self]
            self.server.manager.requeue(self.query, self.server.now)


class VirtualServer:
    def __init__(self, policy="", cores=2, **flags):
        self.now = 1000.0
        self.cores = cores
        self.sampling = True
        self.running = {}
        self.later = []
        self.locks = {}  # their holders, by name
        self.busy = []  # runnable processes, at each step
        self._flags = flags
        self._pids = itertools.count(1)
        self._steps = 0
        settings, policy = loaded(policy, flags=flags)
        self.manager = WorkloadManager(policy, settings, self.now)
        self.manager.set_server(cores, False)
        self.manager.sampled(self.now)

    def reload(self, text):
        settings, policy = loaded(text, flags=self._flags)
        self.manager.reload(policy, settings, self.now)

    def connect(self, user="app"):
        client = Client(Owner(), next(self._pids), user, "test", "")
        self.manager.connect(client)
        return client

    def unlock(self, client):
        self.locks = {name: holder for name, holder in self.locks.items() if holder is not client}

    def submit(
        self, name, seconds, user="app", settings=None, mid_work=False, on=None, lock=None, **traits
    ):
        """`name` is a table to read, and so a fingerprint; or else whole SQL. `on` is a client."""
        job = Job(self, seconds, **traits)
        job.stays_connected, job.lock = on is not None, lock
        client = on or Client(job, next(self._pids), user, "test", "")
        client.owner = job
        client.set_settings(settings or {})
        client.set_mid_work(mid_work)
        if on is None:
            self.manager.connect(client)
        text = (name if " " in name else f"SELECT * FROM {name}").encode()
        job.query = Query(client, classify(text), text, self.now)
        job.send()
        return job

    def complete(self, name, seconds, times=1, **traits):
        """Runs it so many times in a row, and returns the last."""
        for _ in range(times):
            job = self.submit(name, seconds, **traits)
            self.run_until(lambda job=job: job.ended_at)
        return job

    def flood(self, clients, name, seconds, **traits):
        """Each client sends again as soon as it is answered. Returns a list that grows."""
        jobs = []

        def send():
            length = seconds() if callable(seconds) else seconds
            jobs.append(self.submit(name, length, then=send, **traits))

        for _ in range(clients):
            send()
        return jobs

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self.step()

    def run_until(self, done, seconds=600):
        deadline = self.now + seconds
        while not done():
            assert self.now < deadline, "it never happened"
            self.step()

    def step(self):
        self.now += STEP
        self._steps += 1
        runnable = sum(job.runnable for job in self.running)
        self.busy.append(runnable)
        share = min(1, self.cores / max(1, runnable))
        for job in [job for job in self.running if not job.blocker]:
            job.left -= STEP * (share if job.processes else 1)
            if job.left <= 1e-9:
                job.end()
        later, self.later = self.later, []
        for action in later:
            action()
        self.manager.tick(self.now)
        if self.sampling and self._steps % 5 == 0:
            self.manager.locks.watch_until(self.now + 2)
            self.report_blockers()
            for job in [job for job in self.running if self.now - job.query.since >= 0.02]:
                query = job.query
                self.manager.apply_sample(query, query.attempt, {}, float(job.runnable), self.now)
            self.manager.sampled(self.now)

    def report_blockers(self):
        blockers = {job.query.client.pid: (job.blocker.pid,) for job in self.running if job.blocker}
        self.manager.apply_blockers(blockers, self.now)

    def check_books(self):
        """Every counter equals what the live queries add up to."""
        manager, scheduler = self.manager, self.manager.scheduler
        running = [query for query in manager.live if query.state == RUNNING]
        waiting = [query for query in manager.live if query.state == WAITING]
        sent = {job.query for job in self.running}
        assert sent <= set(running) and all(query.stopping for query in set(running) - sent)
        grants = [query.running.grant for query in running if query.running.grant]
        grants += [client.kept for client in scheduler.keeping]
        for queue in [*manager.queues.values(), manager.lane]:
            held = [grant for grant in grants if grant.queue is queue]
            assert queue.in_use == sum(grant.slots for grant in held)
            assert queue.memory_in_use == sum(grant.memory for grant in held)
            assert queue.waiting == sum(query.home is queue for query in waiting)
            assert queue.running_by_user == Counter(grant.user for grant in held if grant.user)
        for query in running:
            slotless = query.client.owner.stalled or query.run.supervised or query.run.replica
            assert slotless or not query.holder.retired
            assert query.stopping or not query.route.hop_to or query in scheduler.hopping
        assert manager.lane.in_use <= 6
        capacity, lane, room = scheduler.capacity, scheduler.lane, scheduler.room
        assert {*scheduler.hopping, *capacity.charged, *lane.overrunning} <= set(running)
        loads = capacity.charged.values()
        assert capacity.load == sum(load.size for load in loads if not load.running.passed)
        in_lane = [query.running for query in running if query.holder is manager.lane]
        assert scheduler.grants.guesses_in_lane == sum(ticket.guessed for ticket in in_lane)
        shortcuts = sum(ticket_of(query).shortcut is not None for query in waiting)
        sorts = room.tries.sorts.values()
        tries = sum(sort.line.size for sort in sorts)
        assert lane.waiting() + room.overtaking.size + tries == shortcuts
        assert sum(sort.busy for sort in sorts) == len(room.tries.busy)
        assert set(room.tries.busy) <= set(running)
        assert room.auto_line.size == sum(query.home.auto for query in waiting)
        assert {query for each in room.by_profile.values() for query in each} <= set(waiting)
        assert running or scheduler.grants.memory.lent == 0


def ended(jobs):
    return [job for job in jobs if job.ended_at is not None]
