"""Cores, memory pressure, role membership and metric sources, from what a server reports."""

from random import Random

import pytest

from pgwlm.control.cpu_shares import Guarantee, Heavy, Usage, niceness
from pgwlm.control.facts import Access
from pgwlm.control.host import Host, describe_host
from pgwlm.control.probe import AS_MONITOR, BY_FUNCTION
from pgwlm.control.roles import memberships
from pgwlm.control.size import CoreCounter, Reading
from pgwlm.control.sources import dead_rules, metric_sources
from pgwlm.policy.model import METRICS, PRIORITIES, Policy, Predicate, Queue, Rule

MACHINE = [
    ("/proc", "cpus", "0-3,8,10-12"),
    ("/proc", "meminfo", "MemTotal:   1000 kB\nMemFree:   10 kB\nMemAvailable:   600 kB\nBuff"),
]


@pytest.mark.parametrize(
    ("files", "host"),
    [
        ({}, Host(8, False)),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n", "memory.current": "5"}, Host(8, False)),
        ({"cpu.max": "150000 100000\n"}, Host(2, False)),
        ({"cpu.max": "6400000 100000\n"}, Host(8, False)),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, Host(8, False)),
        ({"cpu.cfs_quota_us": "300000\n", "cpu.cfs_period_us": "100000\n"}, Host(3, False)),
        ({"memory.max": "100", "memory.current": "99", "memory.stat": "anon 99"}, Host(8, True)),
        (
            {"memory.max": "100", "memory.current": "99", "memory.stat": "active_file 50\n"},
            Host(8, False),
        ),
        ({"memory.limit_in_bytes": "100", "memory.usage_in_bytes": "95"}, Host(8, True)),
    ],
)
def test_the_tightest_of_the_machine_and_its_control_groups_counts(files, host):
    assert describe_host(MACHINE + [("/cgroup", *each) for each in files.items()]) == host


def test_a_machine_short_of_memory_is_under_pressure():
    rows = [("/proc", "meminfo", "MemTotal: 1000 kB\nMemAvailable: 50 kB"), ("/proc", "cpus", None)]
    assert describe_host(rows) == Host(None, True)


def test_membership_is_inherited_through_any_depth():
    oids = range(1500)
    roles = memberships(oids, [b"r%d" % oid for oid in oids], oids[:-1], oids[1:])
    assert len(roles["r0"]) == 1500
    assert roles["r1498"] == {"r1498", "r1499"}


def test_every_metric_has_a_source_with_the_probe():
    assert metric_sources(Access(True, BY_FUNCTION, True, BY_FUNCTION)).keys() == METRICS.keys()


def test_only_memory_has_no_source_with_pg_monitor_alone():
    sources = metric_sources(Access(True, None, False, AS_MONITOR))
    assert METRICS.keys() - sources.keys() == {"query_memory_mb"}
    assert "plan" in sources["query_blocks_read"]


def test_a_dead_rule_is_an_error_only_if_it_would_have_stopped_something():
    hungry = (Predicate("query_memory_mb", ">", 1),)
    rules = (
        Rule("stop", hungry, "abort"),
        Rule("note", hungry, "log"),
        Rule("try", hungry, "hop", observe=True),
    )
    policy = Policy((Queue("q", rules=rules),), "q")
    sources = metric_sources(Access(True, None, False, AS_MONITOR))
    (error,) = dead_rules(policy, sources, guards=True)
    assert all(word in error for word in ('"stop"', '"q"', "query_memory_mb", "pgwlm install"))
    assert len(dead_rules(policy, sources, guards=False)) == 2


def test_the_cache_of_zfs_counts_as_available():
    rows = [("/proc", "meminfo", "MemTotal: 1000 kB\nMemAvailable: 50 kB")]
    arc = "c_min      4    10240\nsize       4    {}\ndata_size  4    999999"
    assert not describe_host([*rows, ("/proc", "arcstats", arc.format(512_000))]).memory_pressure
    assert describe_host([*rows, ("/proc", "arcstats", arc.format(20_480))]).memory_pressure


@pytest.mark.parametrize("cores", [2, 3, 4, 8, 12, 48, 64])
@pytest.mark.parametrize("first_guess", [1, 8, 100])
def test_timing_finds_the_cores_when_the_load_follows_the_count(cores, first_guess):
    counter, random, guess = CoreCounter(), Random(0), first_guess
    found = []
    for _ in range(60):
        busy = guess + random.choice([0, 0, 1])
        counter.add(Reading(busy, (busy // cores + 1) * random.uniform(0.85, 1.15)), guess)
        guess = counter.cores or guess
        found.append(guess)
    assert all(abs(count - cores) <= cores // 8 for count in found[30:]), found


def test_higher_priority_and_shorter_work_are_less_nice():
    by_priority = niceness({name: Heavy(1, PRIORITIES[name]) for name in list(PRIORITIES)[:5]})
    assert list(by_priority.values()) == [19, 16, 13, 10, 7]
    by_length = niceness({seconds: Heavy(seconds, 1) for seconds in (0.1, 1, 1.5, 4)})
    assert by_length == {0.1: 7, 1: 11, 1.5: 11, 4: 19}


@pytest.mark.parametrize("rivals", [0, 1, 5])
def test_a_niced_statement_keeps_half_of_what_it_would_have_had(rivals):
    guarantee, direct, shares = Guarantee(), 1 / (1 + rivals), []
    for _ in range(100):
        share = direct if guarantee.is_owed("q") or not rivals else 0.01
        guarantee.account({"q": Usage(0.1 * share, 0.1 * (1 - share))}, 0.1, 1)
        shares.append(share)
    assert sum(shares) / 100 >= direct / 2
    assert guarantee.is_owed("next") == (rivals > 0)
