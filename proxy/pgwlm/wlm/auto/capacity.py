"""How much heavy work the server can take, for automatic queues.

Load is in hundredths of a core: a prediction until a statement is sampled, then its runnable
processes. Statements that were let past the line are counted apart, so that a stream of short
ones never keeps the line itself from moving. Where those outnumber the cores, the line gets as
many places as they take. If that lasts, it gets several for each, and so about what plain sharing
would give it. A burst is not enough, since heavy statements can't be taken back once they run.
"""

from typing import Final

from pgwlm.wlm.auto.predictor import MUCH_LONGER, SHORT_SECONDS, TINY_SECONDS
from pgwlm.wlm.profile import Profile
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.ticket import Running

WORKER_LIMIT: Final = "max_parallel_workers"
CORE: Final = 100  # the load of one runnable process
_ROOM: Final = 50  # what must be free for one more statement to start
_LEAST_IF_SHORT: Final = 0.02
_LEAST_IF_LONG: Final = 0.25  # bounds how many start on the mere belief that they will sleep
_USUAL_WORKERS: Final = 2.0  # PostgreSQL's default for one statement
_NORMAL_PRIORITY: Final = 1.0
_PASSING_SECONDS: Final = 1.0  # over which the passing statements are averaged
_PLACES_PER_PASSING: Final = 4  # so the line has four fifths of the server, or nobody in it
_MOSTLY: Final = 0.5
_UNCROWDED_PER_CORE: Final = 2
_NOTICEABLE_WAIT: Final = 1.0  # seconds


class Load:
    """What one running query puts on the server."""

    def __init__(self, query: Query, running: Running, predicted: float) -> None:
        self.query = query
        self.running = running
        self.predicted = predicted  # seconds; 0 if it started as too small to count
        self.was_try = running.tried
        self.size = 0
        self.counted = 0  # its part of `Capacity.load`
        self.rested = 0.0  # of its run, up to the last sample that saw it asleep

    def busy(self, now: float) -> float:
        """For how long it has been working without a rest."""
        return 0.0 if self.running.preparing else now - self.query.since - self.rested


class Capacity:
    def __init__(self) -> None:
        self.cores = 2
        self.memory_pressure = False
        self.fresh_until = -NEVER  # samples are stale after this
        self.load = 0  # of the statements that took their turn
        self.elsewhere = 0  # left to the other proxies of a fleet
        self.charged: dict[Query, Load] = {}
        self._passing = 0.0  # the cores that statements let past the line have lately asked for
        self._outnumbered = 0.0  # the part of that time in which they asked for more than there are

    def has_room(self) -> bool:
        return self.has_room_at(self.load)

    def has_room_at(self, load: int) -> bool:
        return load == 0 or (load + _ROOM <= self._full() and not self.memory_pressure)

    def has_room_beside_longer(self, seconds: float, is_alone: bool, now: float) -> bool:
        """Whether the server is full only of statements much longer than one of `seconds`.

        Tries count as such. They took no turn, and a flood of them would stop the line for good.
        """
        if self.memory_pressure and seconds > SHORT_SECONDS:
            return False
        much_longer = MUCH_LONGER * max(seconds, TINY_SECONDS)
        if is_alone and seconds < _NOTICEABLE_WAIT:  # a dashboard's query, and no part of a flood
            much_longer = min(much_longer, max(2 * seconds, _NOTICEABLE_WAIT))
        peers = _ROOM
        for query, load in self.charged.items():
            took_turn = load.predicted > 0 and not load.was_try
            if took_turn and max(load.predicted, now - query.since) < much_longer:
                peers += load.size
        return peers <= self._ours()

    def shared_cores(self) -> float:
        return 1.0 if self.memory_pressure else self._ours() / CORE

    def see_passing(self, cores: float, seconds: float) -> None:
        weight = min(1.0, seconds / _PASSING_SECONDS)
        self._passing += weight * (cores - self._passing)
        self._outnumbered += weight * (float(cores * CORE > self._ours()) - self._outnumbered)

    def slots(self, running_in_queue: int) -> int:
        """The limit as it stands, for display."""
        free = (self._full() - self.load + CORE - _ROOM) // CORE
        if self.memory_pressure:
            free = int(self.load == 0)
        return running_in_queue + max(0, free)

    def crowding(self) -> float:
        everything = sum([load.size for load in self.charged.values()])
        return max(1.0, everything / (_UNCROWDED_PER_CORE * self.cores * CORE))

    def withhold_workers(self, query: Query, waiting_seconds: float) -> None:
        """For a read that has just started, if waiters would fill its workers' cores for as long as
        it runs. They get more done there: workers repeat some of the work, and wait for each other.
        """
        statement, load = query.statement, self.charged.get(query)
        chosen = WORKER_LIMIT in query.home.config.settings
        if chosen or load is None or load.running.passed or statement.light or not statement.read:
            return
        if query.priority > _NORMAL_PRIORITY or self.memory_pressure:
            return
        workers = max(_USUAL_WORKERS, load.size / CORE - 1)
        if waiting_seconds >= load.predicted * min(self.cores - 1.0, workers):
            load.running.without_workers = True
            self._charge(load, min(load.size / CORE, 1.0))

    def expect(self, query: Query, running: Running, profile: Profile, predicted: float) -> None:
        least = _LEAST_IF_SHORT if profile.runs and predicted < SHORT_SECONDS else _LEAST_IF_LONG
        self._charge(Load(query, running, predicted), max(profile.processes, least))

    def observe(self, query: Query, running: Running, runnable: float, now: float) -> float:
        """Fewer processes than before may be a lull between two phases. None at all is a wait.

        Returns for how long it has been busy.
        """
        load = self.charged.get(query) or Load(query, running, 0.0)
        before = load.size / CORE
        if runnable == 0 or (before == 0 and load.rested):
            load.rested = now - query.since
        self._charge(load, (runnable + before) / 2 if 0 < runnable < before else runnable)
        return load.busy(now)

    def recount(self, query: Query) -> None:
        load = self.charged.get(query)
        if load is not None:
            self.load -= load.counted
            load.counted = 0 if load.running.passed else load.size
            self.load += load.counted

    def discharge(self, query: Query) -> None:
        if query in self.charged:
            self.load -= self.charged.pop(query).counted

    def _charge(self, load: Load, processes: float) -> None:
        load.size = int(processes * CORE)
        self.charged[load.query] = load
        self.recount(load.query)

    def _full(self) -> int:
        places = _PLACES_PER_PASSING if self._outnumbered > _MOSTLY else 1
        return max(self._ours(), int(places * self._passing * CORE))

    def _ours(self) -> int:
        return max(CORE, self.cores * CORE - self.elsewhere)
