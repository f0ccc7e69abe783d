"""What all sessions have in common."""

from collections.abc import Callable
from typing import Final, Protocol

from pgwlm.session.pools import Pools
from pgwlm.session.result_cache import ResultCache
from pgwlm.session.waiting import Woken
from pgwlm.sql.plan import Estimate
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.rule_set import NO_MARK

CATALOG_SECONDS: Final = 5.0  # bounds how long a change made around the proxy goes unseen
MAX_ANSWERS: Final = 20_000

# A signal in SQL: a pid, whether to terminate it, when, and the wording of a CANCEL.
Call = tuple[int, bool, float, str | None]


class SystemTables(Protocol):
    @property
    def database(self) -> str: ...

    @property
    def available(self) -> bool: ...

    @property
    def taken_names(self) -> frozenset[str]: ...

    def refresh(self, done: Callable[[], None]) -> None: ...

    def in_background(self, work: Callable[[], None], done: Callable[[], None]) -> None: ...


class Elsewhere(Protocol):
    """The clients of other processes, in a fleet or a restart."""

    @property
    def logins(self) -> set[str]: ...

    def signal(self, calls: list[Call], logins: set[str]) -> None:
        """For `signals.carry_out` there. The calls may reach only `logins`."""


class Shared:
    def __init__(self, manager: WorkloadManager, clock: Callable[[], float]) -> None:
        self.manager = manager
        self.clock = clock
        self.system_tables: SystemTables | None = None
        self.elsewhere: Elsewhere | None = None
        self.schema_version = 0  # rises with every DDL, GRANT or REVOKE that the proxy sees
        self.cache = ResultCache()
        self.detours = False  # whether a replica or the cache may answer anything
        self.limits_results = False  # whether any rule aborts a result for its size
        self.pools = Pools(clock)
        self.woken = Woken()
        self.set_by_functions: dict[str, list[str]] = {}  # names of settings, by database
        self._cached_under: tuple[int, object] = (0, None)
        self._purities: dict[str, dict[int, int]] = {}  # by name scope, then fingerprint
        self._purity_count = 0
        self._estimates: dict[int, Estimate] = {}
        self._answers_expire = 0.0
        manager.policy_changed = self.reloaded
        self.reloaded()

    def reloaded(self) -> None:
        policy, settings = self.manager.policy, self.manager.settings
        self.cache.clear()
        self.cache.capacity = settings.cache_memory
        rule_sets = [queue.rules for queue in self.manager.queues.values() if not queue.observe]
        self.limits_results = any(
            each.may_abort_result(NO_MARK, NO_MARK, NO_MARK) for each in rule_sets
        )
        self.detours = any(
            queue.cache_max_time > 0 or (queue.concurrency_scaling and settings.replica)
            for queue in policy.queues
        )

    def current_cache(self) -> ResultCache:
        """Emptied if the schema, a privilege or a membership has changed since it was last used."""
        version, roles = self._cached_under
        if version != self.schema_version or roles is not self.manager.routing.roles:
            self._cached_under = (self.schema_version, self.manager.routing.roles)
            self.cache.clear()
        return self.cache

    def schema_changed(self) -> None:
        self.schema_version += 1
        self._answers_expire = 0.0

    def purities(self, scope: str, now: float) -> dict[int, int]:
        self._expire(now)
        known = self._purities.get(scope)
        if known is None:
            known = self._purities[scope] = {}
        return known

    def remember_purity(self, known: dict[int, int], fingerprint: int, purity: int) -> None:
        """`known` is from before asking, so an answer that DDL overtook is forgotten with it."""
        known[fingerprint] = purity
        self._purity_count += 1

    def estimates(self, now: float) -> dict[int, Estimate]:
        """From recent plans, for a statement that comes again with the same values."""
        self._expire(now)
        return self._estimates

    def _expire(self, now: float) -> None:
        if now >= self._answers_expire or self._purity_count + len(self._estimates) > MAX_ANSWERS:
            self._purities, self._estimates = {}, {}
            self._purity_count = 0
            self._answers_expire = now + CATALOG_SECONDS
