"""What a proxy tells the others of its fleet, and what it makes of what they tell it."""

from collections.abc import Callable
from typing import Final, NamedTuple

from pgwlm.wlm.auto.capacity import CORE
from pgwlm.wlm.fleet.lease import Lease
from pgwlm.wlm.fleet.sharing import Share
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.queues.queue import NO_LIMIT, QueueState
from pgwlm.wlm.queues.rule_set import NEVER

PERIOD: Final = 0.25  # a proxy reports at least this often
_LOAD_PERIOD: Final = 0.1
_LOAD_STEP: Final = 25  # smaller changes are not worth telling


class Report(NamedTuple):
    shares: dict[str, Share]  # by queue
    load: int  # of its automatic queues, in hundredths of a core
    held_back: bool  # automatic WLM has statements waiting
    lock_holders: list[int]  # pids that its running statements wait for, the nearest first
    locks_seen_at: float  # tells one sample from the next


def is_news(report: Report, last: Report) -> bool:
    """Whether the other proxies should hear of it at once."""
    return _essentials(report) != _essentials(last)


def of_absent(report: Report, still_running: list[tuple[str, int]] | None) -> Report:
    """A proxy that has stopped reporting asks for nothing more.

    Once its lease has expired, it keeps only the slots of the statements that are `still_running`,
    each given by queue and slot count. One whose queue is not known counts in all.
    """
    shares: dict[str, Share] = {}
    for name, share in report.shares.items():
        held = share.held
        if still_running is not None:
            held = min(held, sum([slots for queue, slots in still_running if queue in (name, "")]))
        shares[name] = Share(share.limit, held, held, 0, 0.0, share.taken_at, False)
    most = report.load if still_running is None else CORE * len(still_running)
    return Report(shares, min(report.load, most), False, [], 0.0)


class Fleet:
    def __init__(self, manager: WorkloadManager, proxy: int, wake: Callable[[], None]) -> None:
        """From here on, limited queues start only what their leases allow."""
        self.leases: dict[QueueState, Lease] = {}
        self.taken = 0
        self._manager = manager
        self._proxy = proxy
        self._wake = wake
        self._others: dict[int, Report] = {}
        self._is_cut_off = False
        self._clock_offset = 0.0
        self._period_ends = self._load_due = 0.0
        self._load = 0
        self._held_back = False
        manager.limits_changed = self._follow_limits
        self._follow_limits()

    def disband(self, now: float) -> None:
        """Go back to having every slot."""
        self.cut_off(now)
        self._manager.limits_changed = None
        self.leases = {}
        self._manager.scheduler.grants.quotas = {}
        self._dispatch(now)

    def due(self) -> float:
        """When to call `report` again, if nothing wakes."""
        shares_server = bool(self._others and self._manager.scheduler.auto_queues)
        times = [lease.due for lease in self.leases.values()]
        return min([self._period_ends, self._load_due if shares_server else NEVER, *times])

    def report(self, stays: bool, now: float) -> Report:
        if now >= self._period_ends:
            self._period_ends = now + PERIOD
            for lease in self.leases.values():
                lease.end_period()
        self._dispatch(now)
        shares = {queue.name: lease.propose(stays, now) for queue, lease in self.leases.items()}
        self._dispatch(now)  # slots that were about to be given up may have been kept
        manager = self._manager
        if now >= self._load_due:
            self._load_due = now + _LOAD_PERIOD
            self._load = round(manager.scheduler.capacity.load / _LOAD_STEP) * _LOAD_STEP
            self._held_back = manager.wants_fast_samples()
        holders = [pid for pid in manager.locks.chain if pid not in manager.clients]
        seen_at = manager.locks.seen_at if holders else 0.0
        return Report(shares, self._load, self._held_back, holders, seen_at)

    def takes_slots(self, report: Report) -> bool:
        """Such a report holds only if nobody else has taken any since they were last seen."""
        return any(
            report.shares[queue.name].held > lease.held for queue, lease in self.leases.items()
        )

    def set_clock(self, its_time: float, asked_at: float, answered_at: float) -> None:
        """Moves no more than it must, as every move changes the ranks that are published."""
        least, most = its_time - answered_at, its_time - asked_at
        self._clock_offset = max(least, min(self._clock_offset, most))

    def update(self, accepted: Report | None, others: dict[int, Report], now: float) -> None:
        """Take in the coordinator's answer."""
        earlier, self._others, self._is_cut_off = self._others, others, False
        for queue, lease in self.leases.items():
            if accepted is not None and queue.name in accepted.shares:
                self.taken += max(0, accepted.shares[queue.name].held - lease.held)
                lease.confirm(accepted.shares[queue.name])
        self._show_others()
        for proxy, report in others.items():
            if proxy not in earlier or report.locks_seen_at != earlier[proxy].locks_seen_at:
                self._manager.locks.admit_one_of(report.lock_holders, now)
        self._dispatch(now)

    def cut_off(self, now: float) -> None:
        self._others, self._is_cut_off = {}, True
        self._show_others()
        self._dispatch(now)

    def backends(self) -> dict[int, tuple[str, int]]:
        """The queue and slot count of each client's latest statement, by pid."""
        return {
            pid: (client.query.queue_name, client.query.slot_count) if client.query else ("", 1)
            for pid, client in self._manager.clients.items()
            if pid > 0
        }

    def _follow_limits(self) -> None:
        self.leases = {
            queue: self.leases.get(queue) or Lease(queue, self._wake)
            for queue in self._manager.queues.values()
            if queue.limit != NO_LIMIT and not queue.observe
        }
        self._manager.scheduler.grants.quotas = dict(self.leases)
        self._show_others()
        self._wake()

    def _show_others(self) -> None:
        others = self._others
        order = sorted(others)
        for queue, lease in self.leases.items():
            sharers = [proxy for proxy in order if queue.name in others[proxy].shares]
            lease.clock_offset = self._clock_offset
            lease.see(
                [others[proxy].shares[queue.name] for proxy in sharers if proxy < self._proxy],
                [others[proxy].shares[queue.name] for proxy in sharers if proxy > self._proxy],
            )
            if self._is_cut_off:
                lease.cut_off()
        manager, reports = self._manager, list(others.values())
        manager.delays.slots_elsewhere = {
            queue: lease.busy_elsewhere() for queue, lease in self.leases.items()
        }
        manager.locks.holders_elsewhere = {pid for each in reports for pid in each.lock_holders}
        # Room is left for a proxy that waits, up to an even part of the server.
        capacity = manager.scheduler.capacity
        busy = [each for each in reports if each.load or each.held_back]
        even = capacity.cores * CORE // (len(busy) + 1)
        capacity.elsewhere = sum([max(each.load, even if each.held_back else 0) for each in busy])

    def _dispatch(self, now: float) -> None:
        for lease in self.leases.values():
            lease.forget_first()
        for queue in list(self._manager.queues.values()):
            self._manager.scheduler.dispatch(queue, now)
        self._manager.deliver()


def _essentials(report: Report) -> Report:
    """Demand matters to the others only where it is unmet."""
    shares = {
        name: Share(s.limit, s.held, max(s.want, s.held), s.need, s.rank, s.taken_at, s.stays)
        for name, s in report.shares.items()
    }
    return Report(shares, report.load, report.held_back, report.lock_holders, report.locks_seen_at)
