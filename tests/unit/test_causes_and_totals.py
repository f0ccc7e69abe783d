"""Who was in a statement's way, the totals by minute, and the spells that are found in them."""

import asyncio
import time

import pytest

from pgwlm.sql.classify import classify
from pgwlm.web.past.remembered import Remembered
from pgwlm.web.past.report import report
from pgwlm.web.past.source import Period
from pgwlm.wlm import interventions, totals
from pgwlm.wlm.cause import LOCK, MAX_CAUSES, PAUSE, SLOT, Causes, Holder
from pgwlm.wlm.query import CANCELLED, Query
from tests.unit.virtual_server import VirtualServer

NOON = 1_800_000_000.0  # the start of a minute
POLICY = """
[[queue]]
name = "other"
user_role = ["etl2", "bi2"]
query_concurrency = 3

[[queue]]
name = "q"
query_concurrency = 3
"""


@pytest.fixture
def server(monkeypatch):
    server = VirtualServer(POLICY)
    server.manager.journal.start_recording()
    monkeypatch.setattr(time, "time", lambda: NOON + server.now - 1000)
    return server


def sleeper(server, seconds, user="app", name="t", **traits):
    return server.submit(name, seconds, user, processes=0, **traits)


def blame(job):
    return {(each.kind, each.holder.user): each.seconds for each in job.query.causes.ranked()}


def looked_back(server):
    return asyncio.run(report(Remembered(server.manager, ""), Period(NOON, NOON + 3600)))


def test_a_wait_is_shared_among_those_who_held_the_slots(server):
    holders = [sleeper(server, 30, user) for user in ("etl", "etl", "ann")]
    waiter = sleeper(server, 0.01)
    server.run(31)
    assert [job.query.causes for job in holders] == [None] * 3
    found = blame(waiter)
    assert 24 <= sum(found.values()) <= 30
    assert found[SLOT, "etl"] == pytest.approx(2 * found[SLOT, "ann"])
    (spell,) = looked_back(server)["spells"]
    assert spell["cause"].startswith("The slots were held by etl 67%, ann 33%.")
    assert (spell["since"], spell["until"]) == pytest.approx((NOON, NOON + 30), abs=0.1)


def test_a_pause_is_a_cause(server):
    interventions.pause(server.manager, "q", True, server.now)
    waiter = sleeper(server, 0.01)
    server.run(2)
    interventions.pause(server.manager, "q", False, server.now)
    server.run(1)
    assert list(blame(waiter)) == [(PAUSE, "")]
    assert looked_back(server)["spells"][0]["cause"] == "The queue was paused."


def test_whoever_blocks_the_holders_of_the_slots_is_blamed_for_the_wait(server):
    loader = server.connect("loader")
    server.complete("LOCK TABLE t", 0.01, on=loader, lock="t")
    blocked = [sleeper(server, 0.01, "bi", lock="t") for _ in range(3)]
    waiter = sleeper(server, 0.01)
    heads = {job.query.client.pid: [loader.pid] for job in blocked}
    seen = Holder(loader.pid, "loader", "", "idle in transaction", b"EXPLAIN", "utf-8")
    server.manager.delays.see_locks(heads, [seen])
    server.run(0.8)
    assert list(blame(waiter)) == [(LOCK, "loader"), (SLOT, "bi")]
    holder = blocked[0].query.causes.ranked()[0].holder
    assert (holder.text, holder.state, holder.direct) == (b"LOCK TABLE t", seen.state, False)


def test_many_holders_of_slots_push_out_no_holder_of_a_lock():
    causes = Causes(0.0)
    causes.add(LOCK, Holder(1, "culprit", "", "idle", b"", "utf-8"), 0.1)
    for number in range(100):
        causes.add(SLOT, Holder(2, f"user{number}", "", "running", b"", "utf-8"), float(number))
    users = [each.holder.user for each in causes.ranked()]
    assert (users[:2], len(users)) == (["culprit", "user99"], MAX_CAUSES)


def test_totals_count_everything_within_their_bounds(server):
    client, kept = server.connect(), server.manager.journal.totals
    statements = [classify(f"SELECT * FROM t{n}".encode()) for n in range(totals.MAX_TALLIES + 50)]
    for _ in range(6):
        server.now += 60
        for statement in statements:
            kept.add(Query(client, statement, b"", server.now), server.now)
    tallies = kept.minutes[-1].tallies.values()
    assert sum(each.statements for each in tallies) == len(statements)
    assert [each.statements for each in tallies if each.fingerprint == totals.OTHERS] == [50]
    assert len(kept.minutes) == 4

    kept.forget_stored()
    assert len(kept.minutes) == 4
    written = [totals.Unstored(minute) for minute in kept.minutes]
    late = kept.add(Query(client, statements[0], b"", server.now), server.now)
    for each in written:
        each.note_stored()
    kept.forget_stored()
    assert [list(totals.Unstored(minute).tallies) for minute in kept.minutes] == [[], [late]]


def test_a_queue_that_ran_slowly_without_waiting_names_the_busiest_user(server):
    for seconds in (0.02, 0.02, 0.5):
        began = server.now
        sleeper(server, 100 * seconds, "etl", "big")
        server.complete("small", seconds, 30, user="bi", processes=0)
        server.run(began + 60.5 - server.now)
    (spell,) = looked_back(server)["spells"]
    assert (spell["since"], spell["held_up"]) == (NOON + 120, 0)
    assert "The busiest user was etl" in spell["cause"]


def fill(server, user, seconds, victim="bi"):
    for _ in range(3):
        sleeper(server, seconds, user)
    return sleeper(server, 0.01, victim)


def lock(server, user, seconds):
    """It blocks all three slots, so that a fourth statement waits."""
    holder = server.connect(user)
    server.complete("LOCK TABLE t", 0.01, on=holder, lock="t")
    blocked = [sleeper(server, 0.01, "bi", lock="t") for _ in range(3)]
    sleeper(server, 0.01, "bi")
    heads = {job.query.client.pid: [holder.pid] for job in blocked}
    server.manager.delays.see_locks(heads, [Holder(holder.pid, user, "", "idle", b"", "utf-8")])
    server.run(seconds)
    server.unlock(holder)
    for job in blocked:
        job.lock = None


def told(server):
    return [
        (
            spell["queue"],
            round(spell["since"] - NOON),
            spell["held_up"],
            spell["cause"].split(".")[0],
        )
        for spell in looked_back(server)["spells"]
    ]


def test_neighbouring_spells_keep_their_own_causes(server):
    first = fill(server, "etl", 4)
    elsewhere = fill(server, "etl2", 6, "bi2")
    server.run(5)
    second = fill(server, "ann", 20)
    server.run(21)
    interventions.pause(server.manager, "q", True, server.now)
    paused = sleeper(server, 0.01)
    server.run(2)
    interventions.pause(server.manager, "q", False, server.now)
    server.run(1)
    assert told(server) == [
        ("other", 0, 1, "The slots were held by etl2"),
        ("q", 0, 1, "The slots were held by etl"),
        ("q", 5, 1, "The slots were held by ann"),
        ("q", 26, 1, "The queue was paused"),
    ]
    examples = [spell["example"] for spell in looked_back(server)["spells"]]
    assert examples == [job.query.id for job in (elsewhere, first, second, paused)]


def test_a_lock_is_not_blamed_for_the_full_queue_that_follows(server):
    lock(server, "loader", 5)
    server.run(1)
    fill(server, "etl", 9)
    server.run(10)
    lock(server, "cron", 3)
    server.run(1)
    assert [(held_up, cause.split(" (")[0]) for _, _, held_up, cause in told(server)] == [
        (1, "A lock was held by loader"),
        (1, "The slots were held by etl"),
        (1, "A lock was held by cron"),
    ]


def test_one_culprit_s_delays_are_joined_only_when_close_and_the_worst_are_kept(server):
    for start, seconds in {50: 5, 70: 5, 200: 1, 300: 7, 400: 3}.items():
        server.run(1000 + start - server.now)
        fill(server, "etl", seconds)
    server.run(4)
    assert [spell[1:3] for spell in told(server)] == [(50, 2), (300, 1), (400, 1)]


def test_users_who_take_turns_at_a_full_queue_share_one_spell(server):
    for turn in range(40):
        fill(server, f"user{turn % 20}", 1)
        server.run(1.2)
    (minute,) = server.manager.journal.totals.minutes
    assert len(minute.queues["q"].delays) == totals.MAX_CULPRITS + 1
    assert [spell[1:3] for spell in told(server)] == [(0, 40)]


@pytest.mark.parametrize(
    ("slots", "lock", "blocked", "kind"),
    [(10, 10, 0, LOCK), (10, 3, 0, SLOT), (5, 3, 3, SLOT), (2, 3, 3, LOCK)],
)
def test_a_statement_is_put_down_to_what_cost_it_most(slots, lock, blocked, kind):
    causes, holder = Causes(0.0), Holder(1, "ann", "", "", b"", "utf-8")
    causes.add(SLOT, holder, slots)
    causes.add(LOCK, holder, lock)
    assert causes.culprit(blocked)[0] == kind


def test_slow_minutes_with_idle_ones_between_are_two_spells(server):
    for minute, seconds in {0: 0.02, 1: 0.02, 2: 0.02, 3: 0.4, 9: 0.4}.items():
        server.run(1000.5 + 60 * minute - server.now)
        server.complete("small", seconds, 30, user="bi", processes=0)
    assert [spell[1] for spell in told(server)] == [180, 540]


@pytest.mark.parametrize("as_the_fetch_ends", [False, True])
def test_an_operator_s_cancel_fails_a_cursor_s_next_fetch(server, as_the_fetch_ends):
    manager, job = server.manager, sleeper(server, 9)
    number = manager.journal.number(job.query)
    if not as_the_fetch_ends:
        job.park()
    interventions.cancel(manager, interventions.find(manager, number), server.now)
    server.later.clear()  # the server has nothing to cancel
    if as_the_fetch_ends:
        job.park()
    job.send()
    assert (job.query.outcome, job.verdict.sqlstate, manager.parked) == (CANCELLED, "57014", {})
