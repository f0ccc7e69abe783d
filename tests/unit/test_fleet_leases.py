"""The proxies of a fleet on a virtual clock, with a coordinator whose answers take their time."""

import random

import pytest

from pgwlm.control.fleet import notice
from pgwlm.wlm import interventions
from pgwlm.wlm.fleet.member import Fleet, Report, is_news, of_absent
from pgwlm.wlm.fleet.sharing import Share
from tests.unit.virtual_server import STEP, VirtualServer, ended

WRITE = "UPDATE t SET n = 1"  # never takes the short lane


def slots(count, more=""):
    return f'[[queue]]\nname = "q"\nquery_concurrency = {count}\nmax_priority = 8\n{more}'


class Member(VirtualServer):
    """Acts only when it is woken, is due, or hears news."""

    def __init__(self, fleet, number, policy, cores):
        super().__init__(policy, cores)
        self.number, self.all = number, fleet
        self.woken = True
        self.fleet = Fleet(self.manager, number, self.wake)
        self.published = self.asking = self.answer = None
        self.takes = self.news = 0
        self.takes_seen = {}

    def wake(self):
        self.woken = True

    def talk(self):
        """One of an exchange's three steps, between which the others may act."""
        if self.answer is not None:
            answer, self.answer = self.answer, None
            self.fleet.update(*answer, self.now)
            self.woken |= answer[0] is None or self.asking[2]
            self.asking = None
        elif self.asking is not None:
            self.answer = self._coordinate(*self.asking)
        elif self.woken or self.now >= self.fleet.due():
            report = self.fleet.report(True, self.now)
            self.woken = False
            news = self.published is None or is_news(report, self.published)
            self.asking = (report, self.fleet.takes_slots(report), news or self.all.unread[self])

    def _coordinate(self, report, takes_slots, _worth_another_look):
        others = [each for each in self.all.members if each is not self and each.published]
        takes = {each.number: each.takes for each in others}
        accepted = not takes_slots or takes == self.takes_seen
        self.takes_seen, self.all.unread[self] = takes, False
        if accepted:
            if self.published is None or is_news(report, self.published):
                self.news += 1
                for each in others:
                    self.all.unread[each] = each.woken = True
            self.published = report
            self.takes += takes_slots
        return report if accepted else None, {each.number: each.published for each in others}


class VirtualFleet:
    def __init__(self, policy, size, cores=64, seed=0, steps_per_tick=12):
        self.members = [Member(self, number, policy, cores) for number in range(size)]
        self.unread = dict.fromkeys(self.members, False)
        self.most_in_use = 0
        self._random = random.Random(seed)
        self._steps = steps_per_tick
        self.run(1)

    def in_use(self):
        return [each.manager.queues["q"].in_use for each in self.members]

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            for each in self.members:
                each.step()
            for each in self._random.choices(self.members, k=self._steps * len(self.members)):
                each.talk()
                self.most_in_use = max(self.most_in_use, sum(self.in_use()))


@pytest.mark.parametrize("seed", range(12))
def test_the_limit_holds_and_every_statement_runs_in_any_order_of_events(seed):
    chance = random.Random(seed)
    limit = chance.choice([1, 2, 3, 8])
    fleet = VirtualFleet(slots(limit), chance.randint(2, 4), seed=seed, steps_per_tick=1 + seed % 3)
    jobs = []
    for _ in range(60):
        settings = {
            "wlm_query_slot_count": str(chance.choice([1, 1, 1, limit])),
            "priority": chance.choice(["low", "normal", "high"]),
        }
        seconds = chance.choice([0.01, 0.03, 0.2])
        jobs.append(chance.choice(fleet.members).submit(WRITE, seconds, settings=settings))
        fleet.run(chance.choice([0, 0.01, 0.1]))
    for _ in range(40):
        fleet.run(0 if len(ended(jobs)) == len(jobs) else 1)
    assert [(job.ended_at is not None, job.verdict) for job in jobs] == [(True, None)] * len(jobs)
    assert fleet.most_in_use == limit


def test_a_proxy_brings_no_slots_to_its_next_fleet():
    (member,) = VirtualFleet(slots(2), 1).members
    woken = []
    Fleet(member.manager, 7, lambda: woken.append(True))
    woken.clear()
    member.submit(WRITE, 1)
    member.step()
    assert (member.manager.queues["q"].in_use, bool(woken)) == (0, True)


@pytest.mark.parametrize("seconds", [0.01, 0.3])
def test_proxies_take_turns_whatever_the_length_of_their_lines(seconds):
    fleet = VirtualFleet(slots(2), 3)
    floods = [
        each.flood(clients, WRITE, seconds)
        for each, clients in zip(fleet.members, (40, 4, 2), strict=True)
    ]
    fleet.run(9)
    done = [len(ended(jobs)) for jobs in floods]
    assert min(done) > 0.7 * max(done)
    assert sum(done) > 0.85 * 2 * 9 / seconds


def test_steady_demand_moves_no_slot():
    fleet = VirtualFleet(slots(8), 2)
    first, second = fleet.members
    first.flood(12, WRITE, 0.01)
    fleet.run(1)
    assert fleet.in_use() == [8, 0]
    second.flood(12, WRITE, 0.01)
    fleet.run(1)
    settled = first.news + second.news
    fleet.run(2)
    assert fleet.in_use() == [4, 4]
    assert first.news + second.news == settled


def test_a_higher_priority_goes_first_across_proxies():
    fleet = VirtualFleet(slots(1), 3)
    first, second, third = fleet.members
    first.submit(WRITE, 1)
    fleet.run(0.2)
    earlier = [each.submit(WRITE, 0.2) for each in (first, second)]
    fleet.run(0.4)
    later = third.submit(WRITE, 0.2, settings={"priority": "high"})
    fleet.run(2)
    assert later.starts[0] < min(job.starts[0] for job in earlier)


def test_a_statement_that_needs_every_slot_is_not_starved_by_small_ones():
    fleet = VirtualFleet(slots(4), 3)
    for each in fleet.members[:2]:
        each.flood(6, WRITE, 0.05)
    fleet.run(1)
    wide = fleet.members[2].submit(WRITE, 0.1, settings={"wlm_query_slot_count": "4"})
    fleet.run(0.5)
    assert wide.ended_at is not None
    assert fleet.most_in_use == 4


def test_the_superuser_queue_has_one_slot_in_all():
    fleet = VirtualFleet(slots(4), 2)
    held = [each.published.shares["superuser"].held for each in fleet.members]
    assert sorted(held) == [0, 1]


def test_a_hand_over_is_not_a_full_queue():
    fleet = VirtualFleet(slots(2, "max_waiting = 0"), 2)
    first, second = fleet.members
    both = [first.submit(WRITE, 2) for _ in range(2)]
    fleet.run(0.5)
    assert all(job.running for job in both)
    assert second.submit(WRITE, 1).verdict.sqlstate == "53400"


def test_a_paused_proxy_keeps_no_slot_from_the_others():
    fleet = VirtualFleet(slots(2), 2)
    first, second = fleet.members
    first.flood(4, WRITE, 0.05)
    fleet.run(0.5)
    interventions.pause(first.manager, "q", True, first.now)
    second.flood(4, WRITE, 0.05)
    fleet.run(1)
    assert fleet.in_use() == [0, 2]


def test_a_proxy_that_is_cut_off_runs_even_a_wide_statement_on_one_slot():
    fleet = VirtualFleet(slots(4), 2)
    first, second = fleet.members
    first.flood(4, WRITE, 5)
    fleet.run(0.5)
    jobs = [second.submit(WRITE, 1, settings={"wlm_query_slot_count": n}) for n in "31"]
    second.fleet.cut_off(second.now)
    assert [job.running for job in jobs] == [True, False]


def test_automatic_wlm_divides_the_cores():
    fleet = VirtualFleet('[[queue]]\nname = "q"\nauto_wlm = true', 2, cores=8)
    first, second = fleet.members
    for each in fleet.members:
        each.complete("heavy", 1.0, times=3)
    first.flood(20, "heavy", 1.0)
    fleet.run(2)
    assert fleet.in_use() == [8, 0]
    second.flood(20, "heavy", 1.0)
    fleet.run(3.5)
    assert fleet.in_use() == [4, 4]


def test_an_expired_lease_covers_only_what_still_runs():
    shares = {name: Share(8, 4, 8, 1, 5.0, 4.0, True) for name in ("etl", "bi")}
    report = Report(shares, 400, True, [7], 1.0)

    def held(still_running):
        return [share.held for share in of_absent(report, still_running).shares.values()]

    assert held(None) == [4, 4]
    assert held([("etl", 2), ("etl", 1)]) == [3, 0]
    assert held([("etl", 9), ("", 1)]) == [4, 1]
    assert not any(share.need for share in of_absent(report, None).shares.values())


def test_a_notice_from_a_later_release_is_understood():
    report = Report({"größe": Share(2, 1, 2, 1, 5.0, 4.0, True)}, 0, False, [], 0.0)
    sent = notice.Notice("a", "digest", report, 0, {}, {})
    text = notice.encode(sent)
    assert text.isascii()
    assert notice.decode(text.replace('"held"', '"new": 1, "held"')) == sent


def test_a_writing_transaction_keeps_its_slot_from_another_proxys_waiter_too():
    fleet = VirtualFleet(slots(1), 2)
    first, second = fleet.members
    write = first.submit(WRITE, 9, mid_work=True)
    fleet.run(0.1)
    waiter = second.submit(WRITE, 1)  # it may well be about to block on that transaction's lock
    fleet.run(0.1)
    write.park()  # its statement ends, and its client stays
    fleet.run(0.05)
    assert (fleet.in_use(), waiter.waiting) == ([1, 0], True)
    fleet.run(0.2)
    assert waiter.running
