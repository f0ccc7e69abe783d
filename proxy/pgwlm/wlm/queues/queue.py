"""A queue while the proxy runs: its configuration, its slots and its counters."""

from typing import Final

from pgwlm.policy.model import Policy, Queue
from pgwlm.wlm.queues.histogram import Histogram
from pgwlm.wlm.queues.ledger import Ledger
from pgwlm.wlm.queues.rule_set import RuleSet

NO_LIMIT: Final = -1
SUPERUSER_QUEUE: Final = "superuser"
SUPERUSER_CLASS: Final = 5
SHORT_LANE_CLASS: Final = 14
WORK_MEM_FRACTION: Final = 4  # of a budget: a plan uses work_mem several times over
_MIN_WORK_MEM_KB: Final = 64
_MAX_WORK_MEM_KB: Final = 2_097_151  # the least of any platform's maximum
_FIRST_MANUAL_CLASS: Final = 6
_LAST_MANUAL_CLASS: Final = 13
_FIRST_AUTO_CLASS: Final = 100
_OUTCOME_COUNT: Final = 6


class Grant:
    """What one query holds of a queue. It is given back whole."""

    def __init__(self, queue: "QueueState", slots: int, memory: int, user: str) -> None:
        self.queue: Final = queue
        self.slots: Final = slots  # 0 on a replica
        self.memory: Final = memory
        self.user: Final = user  # whose cap it counts against; "" if the queue has none


class QueueState:
    """Outlives a reload if its name does."""

    def __init__(self, config: Queue, service_class: int, observe: bool) -> None:
        self.name = config.name
        self.in_use = self.memory_in_use = self.waiting = self.connections = 0
        self.running_by_user: dict[str, int] = {}
        self.connections_elsewhere = self.waiting_elsewhere = 0  # in a restart's other processes
        self._elsewhere_by_user: dict[str, int] = {}
        self.memory = 0  # its share in bytes, or 0 where memory isn't managed
        self.retired = False  # a reload has removed it

        self.outcomes = [0] * _OUTCOME_COUNT
        self.wait_seconds = Histogram()
        self.execution_seconds = Histogram()
        self.hopped = self.admitted_over_limit = self.lent = self.unmeasured = 0
        self.scaled = 0  # queries that ended on a replica

        self.ledgers: list[Ledger] = []  # one for each window that its rules have
        self._settings: dict[str, str] = {}
        self._one_slot = Grant(self, 1, 0, "")  # shared, so that most queries allocate none
        self.configure(config, service_class, observe)

    def configure(self, config: Queue, service_class: int, observe: bool) -> None:
        self.config = config
        self.rules = RuleSet(config)
        self.service_class = service_class
        self.auto = config.auto
        self.observe = observe or config.observe
        self.priority = config.priority
        self.fair_by = config.fair_by
        self.user_limit = config.user_concurrency or NO_LIMIT
        self._settings_budget = -1
        kept = {ledger.window: ledger for ledger in self.ledgers}
        windows = sorted({rule.window for rule in config.rules if rule.window})
        self.ledgers = [kept.get(window) or Ledger(window) for window in windows]
        self.override(False, 0)

    def override(self, paused: bool, slots: int) -> None:
        """As an operator has it. With 0 slots, the policy's count."""
        self.set_paused(paused)
        self.limit = slots or self.config.query_concurrency or NO_LIMIT
        self.show_slots(self.limit)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused

    def show_slots(self, slots: int) -> None:
        """An automatic queue has no limit, and shows what the server can take."""
        self.slots = slots

    def settings_for(self, budget: int) -> dict[str, str]:
        """The server settings of a query here. The same object while they stay the same."""
        if budget != self._settings_budget:
            kilobytes = budget // WORK_MEM_FRACTION // 1024
            kilobytes = max(_MIN_WORK_MEM_KB, min(kilobytes, _MAX_WORK_MEM_KB))
            self._settings = {"work_mem": f"{kilobytes}kB"} if budget else {}
            self._settings.update(self.config.settings)
            self._settings_budget = budget
        return self._settings

    def take(self, slots: int, memory: int, user: str) -> Grant:
        self.in_use += slots
        if self.user_limit == NO_LIMIT:
            if slots == 1 and memory == 0:
                return self._one_slot
            user = ""
        self.memory_in_use += memory
        if user:
            self.running_by_user[user] = self.running_by_user.get(user, 0) + 1
        return Grant(self, slots, memory, user)

    def give_back(self, grant: Grant) -> None:
        self.in_use -= grant.slots
        self.memory_in_use -= grant.memory
        if grant.user:
            self.running_by_user[grant.user] -= 1
            if self.running_by_user[grant.user] == 0:
                del self.running_by_user[grant.user]

    def set_elsewhere(self, connections: int, waiting: int, by_user: dict[str, int]) -> None:
        self.connections_elsewhere, self.waiting_elsewhere = connections, waiting
        self._elsewhere_by_user = by_user

    def user_is_at_limit(self, user: str) -> bool:
        if self.user_limit == NO_LIMIT:
            return False
        running = self.running_by_user.get(user, 0) + self._elsewhere_by_user.get(user, 0)
        return running >= self.user_limit


def queues_of(
    policy: Policy, observe: bool, before: dict[str, QueueState]
) -> dict[str, QueueState]:
    """Those of `before` are configured anew if the policy still has them, and else retired."""
    configs = [(queue, _class_of(queue, at)) for at, queue in enumerate(policy.queues)]
    configs.append((Queue(SUPERUSER_QUEUE, query_concurrency=1), SUPERUSER_CLASS))
    queues: dict[str, QueueState] = {}
    for config, service_class in configs:
        queue = before.get(config.name) or QueueState(config, service_class, observe)
        queue.configure(config, service_class, observe)
        queues[config.name] = queue
    for name, queue in before.items():
        queue.retired = name not in queues
    return queues


def _class_of(queue: Queue, position: int) -> int:
    """Redshift's numbers. Manual queues past its eight continue in the automatic range."""
    manual = _FIRST_MANUAL_CLASS + position
    return _FIRST_AUTO_CLASS + position if queue.auto or manual > _LAST_MANUAL_CLASS else manual
