"""Automatic queues, the predictor and the short lane, on a virtual clock."""

from itertools import count
from random import Random
from statistics import fmean

import pytest

from pgwlm.wlm.auto.predictor import GENERATION
from pgwlm.wlm.query import CANCELLED, COMPLETED
from tests.unit.virtual_server import VirtualServer, ended

SEEDS = pytest.mark.parametrize("seed", range(3))
MANUAL = 'short_query_queue = true\n[[queue]]\nname = "q"\nquery_concurrency = 1\n'
BOTH_MODES = pytest.mark.parametrize("policy", ["", MANUAL], ids=["automatic", "manual"])
UPDATE = "UPDATE accounts SET balance = 0"
QUICK = 0.005


def flooded(policy="", seed=0, **options):
    server, random = VirtualServer(policy, **options), Random(seed)
    heavy = server.flood(24, "heavy", lambda: random.uniform(1, 3))
    server.run(10)
    return server, heavy


def stream(server, seconds, *names, length=QUICK, gap=0.05, **traits):
    jobs = []
    for number in range(round(seconds / gap)):
        jobs.append(server.submit(names[number % len(names)], length, **traits))
        server.run(gap)
    return jobs


def worst(jobs):
    return max(job.response for job in jobs)


@SEEDS
@pytest.mark.parametrize("cost", [None, 0, 50], ids=["true plan", "no plan", "misleading plan"])
def test_from_a_cold_start_dashboards_pass_a_flood_on_their_own_login(seed, cost):
    server, random = VirtualServer(), Random(seed)
    heavy = [server.flood(8, name, lambda: random.uniform(1, 3), cost=cost) for name in "abc"]
    early = stream(server, 3, "d1", "d2", "d3")
    late = stream(server, 20, "d1", "d2", "d3")
    assert worst(early) < (0.1 if cost is None else 2.0)
    assert worst(late) <= 0.03
    assert max(server.busy[-200:]) <= 3
    assert min(server.busy[10:]) >= 2
    assert all(job.query.outcome == COMPLETED for jobs in heavy for job in ended(jobs))


def test_wrong_guesses_do_not_keep_a_tiny_plan_out_of_the_lane():
    server = VirtualServer()
    for name in "abcdefgh":
        server.submit(name, 5, cost=10_000)
    server.run(0.1)
    assert server.complete("dashboard", 0.003).response < 0.1


@BOTH_MODES
def test_a_burst_of_dashboards_flows(policy):
    server, _ = flooded(policy)
    for _ in range(3):
        burst = [server.submit(f"panel{number % 4}", 0.02) for number in range(16)]
        server.run(2)
        assert worst(burst) < 0.5


def test_the_plan_is_asked_for_only_when_it_could_change_something():
    server = VirtualServer()
    assert not server.complete("heavy", 1).explained
    server.flood(4, "heavy", 1)
    assert server.complete("new", QUICK).explained
    assert not server.complete("new", QUICK).explained


def test_a_crowd_is_asked_for_its_plans_in_turn_and_holds_up_no_dashboard():
    server = VirtualServer()
    practised = server.connect()
    server.complete("panel", QUICK, times=3, on=practised)
    crowd = [server.submit(f"report{n}", 60) for n in range(40)]
    for on in (practised, None):
        assert server.complete(f"dashboard{on is None}", QUICK, on=on).response < 0.05
    assert sum(job.explained for job in crowd) < 10
    server.run(0.5)
    assert all(job.explained for job in crowd if job.waiting)


def test_a_quick_case_of_a_slow_statement_passes_by_its_plan():
    server = VirtualServer()
    server.complete("search", 2)
    server.flood(4, "heavy", 30)
    server.run(2)
    assert worst([server.complete("search", QUICK, cost=50)]) < 0.5


def test_plan_costs_are_calibrated_on_this_server():
    server = VirtualServer()
    server.flood(2, "heavy", 2, cost=10000)
    slow_server = {"seconds": 1, "cost": 5000}
    jobs = [server.complete(f"table{number}", **slow_server) for number in range(12)]
    assert jobs[0].starts[0] - jobs[0].query.arrived_at < 0.1
    assert jobs[-1].starts[0] - jobs[-1].query.arrived_at > 0.1


@SEEDS
@BOTH_MODES
def test_a_fingerprint_is_judged_by_its_parameters(policy, seed):
    server, _ = flooded(policy, seed)
    random = Random(seed)
    jobs = [server.complete("search", 2 if random.random() < 0.3 else QUICK) for _ in range(24)]
    slow = [job for job in jobs if job.seconds == 2]
    after = jobs[jobs.index(slow[1]) :]
    assert worst([job for job in after if job.seconds == QUICK]) < 0.1
    assert not any(job.used_lane for job in after if job.seconds == 2)


@BOTH_MODES
def test_a_query_that_turns_slow_loses_the_lane_and_wins_it_back(policy):
    server, _ = flooded(policy)
    same_plan = {"cost": 500}
    assert server.complete("panel", QUICK, times=30, **same_plan).response < 0.05
    slow = [server.complete("panel", 2, **same_plan) for _ in range(4)]
    assert all(job.query.outcome == COMPLETED for job in slow)
    assert [(job.used_lane, len(job.starts)) for job in slow[2:]] == [(False, 1)] * 2
    assert server.complete("panel", QUICK, times=6, **same_plan).response < 0.05


def test_one_stall_does_not_cost_a_dashboard_its_place():
    server, _ = flooded()
    server.complete("panel", QUICK, times=30)
    stalled = [server.submit("panel", 0.4, cost=500) for _ in range(4)]
    server.run_until(lambda: len(ended(stalled)) == 4)
    assert worst(stream(server, 2, "panel")) < 0.1


@BOTH_MODES
def test_an_overrun_on_a_shared_login_leaves_proven_dashboards_their_lane(policy):
    server, _ = flooded(policy)
    server.complete("panel", 0.03, times=3)
    runs_on = server.submit("surprise", 60, cost=50, plain=False)
    server.run(1)
    assert runs_on.running
    assert runs_on.query.holder is runs_on.query.home
    assert worst(stream(server, 2, "panel", length=0.03, gap=0.2)) < 0.1
    assert not server.complete("unproven", QUICK).used_lane
    assert server.complete("someone_elses", QUICK, user="other").response < 0.1


@SEEDS
@BOTH_MODES
@pytest.mark.parametrize("training", [0, 5, 30])
def test_a_heavy_query_disguised_as_a_short_one_gains_nothing(policy, seed, training):
    """It has a new disguise each time, and races an honest twin."""
    server, _ = flooded(policy, seed)
    outcomes = []
    for number in range(3):
        if training:
            server.complete(f"disguise{number}", QUICK, times=training, cost=50)
        honest = server.submit("heavy", 2)
        disguised = server.submit(f"disguise{number}", 2, cost=50)
        server.run_until(lambda jobs=(honest, disguised): len(ended(jobs)) == 2)
        assert disguised.query.outcome == COMPLETED
        outcomes.append(disguised.starts[-1] >= honest.starts[-1])
    trusted_once = training == 30 and policy == ""
    assert outcomes == [not trusted_once, True, True]


def test_many_that_turn_slow_at_once_cannot_flood_a_busy_server():
    server, _ = flooded()
    server.complete("panel", QUICK, times=5)
    jobs = [server.submit("panel", 2, cost=50) for _ in range(24)]
    server.run(8)
    assert server.busy[-1] <= 3
    server.run_until(lambda: len(ended(jobs)) == 24)


def test_the_adaptive_limit_follows_what_there_is_to_wait_behind():
    for heavy, in_lane in ((1.5, False), (30, True)):
        server = VirtualServer(MANUAL)
        server.complete("report", 1, times=3)
        server.complete("heavy", heavy, times=3)
        server.flood(2, "heavy", heavy)
        assert server.complete("report", 1).used_lane == in_lane


def test_a_fixed_limit_is_kept_to():
    server = VirtualServer(f"short_query_max_time = 2000\n{MANUAL}")
    server.complete("under", 1.5, times=3)
    server.complete("over", 2.5, times=3)
    server.submit("heavy", 30)
    under, over = server.submit("under", 1.5), server.submit("over", 2.5)
    server.run(2)
    assert (under.used_lane, len(under.starts), over.waiting) == (True, 1, True)


@pytest.mark.parametrize("alike", [True, False])
def test_a_hundred_sleepers_keep_nobody_out(alike):
    server = VirtualServer()
    sleepers = [
        server.submit(f"t{0 if alike else n}", 60, processes=0, cost=0.01) for n in range(100)
    ]
    server.run(0.3)
    assert all(job.running for job in sleepers)
    assert server.complete("heavy", 1).response == pytest.approx(1, abs=0.02)


def test_dashboards_that_wait_on_a_lock_leave_the_lane():
    server, _ = flooded()
    for name in ("locked", "free"):
        server.complete(name, 0.03, times=5)
    for _ in range(50):
        server.submit("locked", 60, processes=0)
    server.run(1)
    assert server.complete("free", 0.03).response < 0.1


@pytest.mark.parametrize(("cores", "processes"), [(1, 1), (2, 1), (8, 3), (64, 1), (64, 3)])
def test_the_server_is_kept_busy_and_not_much_more(cores, processes):
    server, random = VirtualServer(cores=cores), Random(0)
    server.flood(3 * cores, "heavy", lambda: random.uniform(0.5, 2), processes=processes)
    server.run(10)
    settled = server.busy[500:]
    assert cores <= min(settled) <= max(settled) < cores + processes


def test_workers_are_withheld_only_while_waiters_would_fill_their_cores():
    server = VirtualServer('[[queue]]\nname = "q"\nqueue_type = "auto"\nmax_priority = "high"')
    jobs = [server.submit("heavy", 1, processes=3, plain=False) for _ in range(8)]
    urgent = server.submit("heavy", 1, processes=3, plain=False, settings={"priority": "high"})
    server.run_until(lambda: not server.manager.live)
    first, _, *middle, _, last = sorted(jobs, key=lambda job: job.starts)
    assert [job.processes for job in (first, urgent, last)] == [3, 3, 3]
    assert [job.processes for job in middle] == [1] * 4

    server.submit("heavy", 1, processes=3)
    long = server.submit("much_longer", 60, processes=3)
    server.run_until(lambda: long.running)
    assert long.processes == 3


def test_workers_are_not_withheld_for_waiters_that_could_not_use_the_cores():
    server = VirtualServer('[[queue]]\nname = "q"\nqueue_type = "auto"\nuser_concurrency = 1')
    jobs = [server.submit("heavy", 1, processes=3) for _ in range(4)]
    server.run_until(lambda: not server.manager.live)
    assert [job.processes for job in jobs] == [3] * 4


@pytest.mark.parametrize(
    ("sql", "seconds", "processes", "most"),
    [
        ("midsize", 0.05, 1, 40),
        (UPDATE, 0.05, 1, 40),
        (UPDATE, 0.05, 0, 1280),
        (UPDATE, 0.2, 0, 320),
    ],
)
def test_streams_of_mid_size_work_are_not_throttled_to_harm(sql, seconds, processes, most):
    server = VirtualServer()
    jobs = server.flood(64, sql, seconds, processes=processes)
    server.run(3)
    before = len(ended(jobs))
    server.run(10)
    assert (len(ended(jobs)) - before) / 10 >= 0.9 * most


def test_nothing_waits_behind_statements_much_longer_than_itself():
    server = VirtualServer()
    server.complete("report", 10, times=3)
    server.flood(6, "hours", 3600)
    server.run(90)
    assert server.complete(UPDATE, QUICK).response < 0.1
    assert server.complete("VACUUM accounts", 1).response < 2
    assert server.complete("report", 10).response < 16


@pytest.mark.parametrize("length", [0.27, 0.35, 0.45])
def test_a_slow_dashboard_does_not_wait_for_statements_of_a_second_or_two(length):
    server = VirtualServer()
    server.complete("heavy", 1.5, 3), server.complete("panel", length, 3)
    server.flood(24, "heavy", 1.5)
    server.run(5)
    panels = stream(server, 15, "panel", length=length, gap=2.2)
    server.run(3)
    assert worst(panels) < 1.5 * length + 0.1


def test_a_stream_of_tiny_statements_does_not_starve_heavy_ones():
    server = VirtualServer()
    server.flood(16, UPDATE, 0.004)
    server.run(1)
    assert len(server.complete("heavy", 1).starts) == 1


def test_without_samples_only_what_is_known_to_be_heavy_waits():
    server = VirtualServer("short_query_queue = false")
    server.complete("sampled", 3)
    server.sampling = False
    server.run(3)
    server.complete("slow", 3, cost=1)
    heavy = [server.submit(name, 3) for name in ("sampled", "by_its_plan") for _ in range(4)]
    others = [server.submit(name, 60, cost=1) for name in ("slow", "new") for _ in range(4)]
    others.append(server.submit("sampled", 60, mid_work=True))
    server.run(1)
    assert sum(job.running for job in heavy) == 2
    assert all(job.running for job in others)


def test_a_sleeper_that_is_restarted_as_the_samples_stop_does_not_wait_for_the_flood():
    server = VirtualServer()
    server.flood(8, "report", 30)
    server.run(5)
    server.sampling = False
    job = server.submit("poll", 60, cost=0.01)
    server.run(4)
    assert job.running
    server.run(20)
    assert (job.running, len(job.starts)) == (True, 2)


def test_a_flood_of_new_function_calls_gets_ever_fewer_tries_and_shuts_nobody_out():
    server = VirtualServer()
    practised = server.connect()
    server.complete("panel", QUICK, times=3, on=practised)
    calls = [server.submit(f"SELECT f{n}()", 600, cost=0.26, plain=False) for n in range(40)]
    server.run(3)
    assert 4 <= sum(job.running for job in calls) <= 8
    for sql, traits in [
        (UPDATE, {"cost": 8}),
        ("lookup", {"cost": 8}),
        ("CREATE TABLE t ()", {"cost": 0}),
        ("SELECT quick()", {"cost": 0.26, "user": "other"}),
        ("SELECT also_quick()", {"cost": 0.26, "on": practised}),
    ]:
        assert server.complete(sql, QUICK, **traits).response < 0.1


@pytest.mark.parametrize(("short", "long", "clients"), [(1, 5, 24), (0.15, 0.4, 100)])
def test_a_long_backlog_does_not_hold_up_somewhat_shorter_statements(short, long, clients):
    server = VirtualServer()
    server.complete("heavy", long, 3), server.complete("report", short, 3)
    server.flood(clients, "heavy", long)
    server.run(long * clients / 2)
    reports = stream(server, 30 * short, "report", length=short, gap=4 * short)
    server.run(long)
    assert worst(reports) < short + long


def test_a_flood_of_new_calls_leaves_the_line_moving():
    server, numbers = VirtualServer(), count()
    server.complete("report", 0.3, 3)

    def call():
        server.submit(f"SELECT run() AS r{next(numbers)}", 1, cost=0.26, plain=False, then=call)

    for _ in range(24):
        call()
    server.run(10)
    reports = stream(server, 30, "report", length=0.3, gap=1)
    assert worst(reports) < 0.3 * 25 / 2  # as with no proxy
    assert fmean(server.busy[-2000:]) < 3


def test_a_crowd_of_new_lookups_is_not_tried_one_by_one():
    server, _ = flooded()
    lookups = [server.submit(f"panel{n}", 0.001, cost=0) for n in range(60)]
    server.run(1)
    assert worst(lookups) < 0.2


def test_a_quick_connection_passes_heavy_calls_of_the_function_that_it_calls():
    server, call = VirtualServer(), "SELECT report(1)"
    dashboard = server.connect()
    server.complete(call, QUICK, times=5, cost=0.26, on=dashboard)
    for _ in range(20):
        server.flood(1, call, 2, cost=0.26, plain=False, on=server.connect())
    server.run(30)
    assert worst(stream(server, 10, call, gap=0.5, cost=0.26, on=dashboard)) < 0.1
    assert fmean(server.busy[-500:]) < 4


def test_a_quick_connection_gets_a_try_in_spite_of_its_plan_but_a_crowd_of_them_does_not():
    server, _ = flooded()
    clients = [server.connect() for _ in range(12)]
    for client in clients:
        server.complete("panel", QUICK, on=client)
    assert server.complete("overestimated", QUICK, cost=1e7, on=clients[0]).response < 0.1
    models = [server.submit(f"model{n}", 30, on=client) for n, client in enumerate(clients)]
    server.run(1)
    assert sum(job.running for job in models) <= 2


def test_a_quick_connections_new_statement_does_not_wait_for_its_plan():
    server, _ = flooded()
    dashboard = server.connect()
    server.complete("panel", QUICK, times=3, on=dashboard)
    assert not server.complete("another_panel", QUICK, on=dashboard).explained
    assert server.complete("first_panel", QUICK, on=server.connect()).explained


def test_a_new_connection_gets_a_try_in_spite_of_its_plan_but_a_crowd_of_them_does_not():
    server = VirtualServer()
    server.flood(6, "report", 60, user="other")
    server.run(1)
    assert server.complete("overestimated", QUICK, cost=1e7).response < 1
    models = [server.submit(f"model{n}", 30, user=f"analyst{n}") for n in range(12)]
    server.run(3)
    assert sum(job.running for job in models) == 1


@pytest.mark.parametrize("text", ["grid", "INSERT INTO t SELECT * FROM grid"])
@pytest.mark.parametrize("after", [0, 0.3], ids=["first statement", "after a heavy one"])
def test_no_plan_is_so_wrong_that_a_quick_statement_waits_out_a_flood(text, after):
    server = VirtualServer()
    client = server.connect()
    server.complete("step", after, on=client)
    server.flood(8, "report", 600)
    server.run(1)
    assert server.complete(text, QUICK, cost=2e9, on=client).response < 1.5


@pytest.mark.parametrize(("plain", "most_cores"), [(True, 2.2), (False, 6)])
def test_trial_runs_do_not_let_a_flood_of_new_statements_in(plain, most_cores):
    server = VirtualServer()
    jobs = [server.submit(f"report{n}", 600, plain=plain) for n in range(24)]
    server.run(120)
    assert fmean(server.busy) < most_cores
    assert max(len(job.starts) for job in jobs) == 1


@pytest.mark.parametrize("cost", [8, 0.26], ids=["a cheaper plan", "a call"])
@pytest.mark.parametrize("sampling", [True, False])
def test_a_first_run_that_goes_on_and_on_does_not_hold_up_a_quick_case_of_it(cost, sampling):
    server = VirtualServer()
    server.submit("report", 600, cost=6e7 if cost > 1 else cost, plain=False)
    server.flood(4, "other", 600)
    server.run(10)
    server.sampling = sampling
    server.run(5)
    assert server.complete("report", QUICK, cost=cost, on=server.connect()).response < 1.5


def test_writes_that_run_on_after_their_trials_do_not_delay_that_of_a_read():
    server = VirtualServer()
    for n in range(8):
        server.submit(f"INSERT INTO model{n} TABLE source", 600)
    server.run(20)
    assert server.complete("overestimated", QUICK, cost=1e7).response < 1.5


@pytest.mark.parametrize(("text", "user"), [("INSERT INTO t", "app"), ("UPDATE t", "etl")])
def test_one_users_build_does_not_use_up_the_trials_of_other_writes(text, user):
    server = VirtualServer()
    for n in range(8):
        server.submit(f"INSERT INTO model{n} TABLE source", 600, user="etl")
    server.run(20)
    jobs = [server.submit(f"{text}{n}", QUICK, cost=1e7, user=user) for n in range(5)]
    server.run(3)
    assert len(ended(jobs)) == 5


def test_a_run_that_was_cancelled_does_not_cost_a_quick_case_its_trial():
    server = VirtualServer()
    wide = server.submit("report", 600, cost=1e7)
    server.run(1)
    wide.end(CANCELLED)
    server.flood(4, "other", 600)
    server.run(20)
    assert server.complete("report", QUICK, cost=1e7, on=server.connect()).response < 1.5


@pytest.mark.parametrize(("is_new", "most_seconds"), [(True, 0.2), (False, 1.5)])
def test_one_slow_call_does_not_make_a_functions_quick_calls_wait_out_a_flood(is_new, most_seconds):
    server = VirtualServer()
    server.complete("call", QUICK, times=30, cost=0.26, plain=False)
    client = server.connect()
    server.complete("call", 4, cost=0.26, plain=False, on=client)
    server.flood(8, "report", 600)
    server.run(1)
    client = server.connect() if is_new else client
    assert server.complete("call", QUICK, cost=0.26, plain=False, on=client).response < most_seconds


def test_a_held_cursor_that_has_been_filled_does_not_wait_again_for_its_first_rows():
    server, _ = flooded()
    cursor = server.submit("DECLARE c CURSOR WITH HOLD FOR TABLE sorted", 99, cost=1e6)
    server.run_until(lambda: cursor.running)
    server.run(2)
    cursor.park()
    cursor.send()
    assert cursor.running


@pytest.mark.parametrize(("later", "waits"), [(QUICK, False), (2, True)])
def test_a_fetch_is_judged_by_the_one_before_it_unless_that_was_the_first(later, waits):
    server, _ = flooded()
    cursor, waited = server.submit("DECLARE c CURSOR FOR TABLE sorted", 99, cost=50), []
    for seconds in (2, later, later, later):
        server.run_until(lambda: cursor.running)
        server.run(seconds + QUICK)
        cursor.query.run.count(1, 1)
        cursor.park()
        cursor.send()
        waited.append(cursor.waiting)
    assert waited == [False, waits, waits, waits]


@pytest.mark.parametrize(("text", "times"), [("COPY t FROM STDIN", 5), ("CALL p(1)", 1)])
def test_a_small_case_of_what_no_plan_can_size_gets_a_try(text, times):
    server = VirtualServer()
    server.complete(text, 20, times=times, cost=0)
    server.flood(6, "report", 30, user="other")
    server.run(1)
    assert server.complete(text, QUICK, cost=0, on=server.connect()).response < 1


def test_a_fingerprint_has_one_try():
    server = VirtualServer()
    server.flood(2, "heavy", 10, user="bi")
    alike = [server.submit("SELECT g()", 10, f"u{n}", cost=0.26, plain=False) for n in range(5)]
    server.run(2)
    assert sum(job.running for job in alike) <= 3


def test_connections_that_proved_heavy_get_one_try_at_a_time():
    server = VirtualServer()
    clients = [server.connect() for _ in range(4)]
    for client in clients:
        server.complete("SELECT f()", 5, on=client)
    server.flood(2, "heavy", 30, user="bi")
    server.run(1)
    assert server.complete("SELECT quick()", QUICK, cost=0.26, on=clients[0]).response < 0.05
    calls = [
        server.submit(f"SELECT g{n}()", 5, cost=0.26, plain=False, on=client)
        for n, client in enumerate(clients[1:])
    ]
    server.run(4)
    assert sum(job.running for job in calls) == 1


def test_a_few_sleepers_do_not_let_a_flood_of_calls_in():
    server = VirtualServer()
    calls = [
        server.submit(f"SELECT f{n}()", 600, cost=0.26, plain=False, processes=n % 2)
        for n in range(100)
    ]
    server.run(3)
    assert sum(job.processes for job in calls if job.running) <= 10


def test_a_migration_keeps_its_pace_under_a_flood_on_its_own_login():
    server, _ = flooded()
    client = server.connect()
    steps = [server.complete(f"CREATE TABLE t{n} ()", QUICK, cost=0, on=client) for n in range(99)]
    assert worst(steps) <= 0.02


def test_known_sleepers_start_at_once_on_a_full_server():
    server, _ = flooded()
    server.complete("poll", 1, processes=0, cost=0.01)
    assert all(server.submit("poll", 1, processes=0).running for _ in range(500))


def test_probes_that_were_tiny_do_not_let_the_full_runs_go_together():
    server = VirtualServer(cores=1)
    server.complete("probed", 0.001, times=5)
    jobs = [server.submit("probed", 5) for _ in range(4)]
    server.run(1.5)
    assert sum(job.running for job in jobs) == 1
    assert server.submit("probed", 5).waiting


@pytest.mark.parametrize("sql", [UPDATE, "lookup"])
@pytest.mark.parametrize("seconds", [0.002, 0.015])
def test_heavy_work_keeps_its_share_of_a_server_that_short_statements_would_fill(sql, seconds):
    server = VirtualServer()
    server.flood(4, sql, seconds)
    heavy = server.flood(24, "heavy", 2)
    server.run(5)
    assert 14 <= sum(job.running for job in heavy) <= 17


def test_under_memory_pressure_one_heavy_statement_runs():
    server = VirtualServer(cores=8)
    server.manager.set_server(8, True)
    jobs = server.flood(8, "heavy", 1)
    server.run(5.5)
    assert (max(server.busy), len(ended(jobs))) == (1, 5)


def test_a_statement_that_spills_gets_more_memory_and_keeps_it():
    server = VirtualServer(memory="1GB", cores=8)

    def budget(spilled):
        query = (job := server.submit("sort", 1)).query
        measured = {"query_temp_blocks_to_disk": float(spilled)}
        server.manager.apply_sample(query, query.attempt, measured, 1.0, server.now)
        server.run_until(lambda: job.ended_at)
        return query.run.memory >> 20

    assert [budget(spilled) for spilled in (9, 9, 0, 0, 9, 9, 9)] == [
        64,
        128,
        256,
        256,
        256,
        512,
        512,
    ]
    together = [server.submit("sort", 1) for _ in range(8)]
    assert sum(job.query.run.memory for job in together) == 1 << 30


def test_the_predictor_forgets_the_fingerprints_that_it_does_not_see():
    server = VirtualServer()
    predictor = server.manager.scheduler.predictor
    kept = server.complete("panel", QUICK).query
    other = server.complete("other", QUICK).query
    profile = kept.profile
    for number in range(3 * GENERATION):
        other.client.database_key, other.profile, kept.profile = number, None, None
        predictor.profile(other)
        assert predictor.profile(kept) is profile
    assert predictor.remembered() <= 2 * GENERATION


@SEEDS
def test_shorter_statements_wait_less_and_the_longest_still_end(seed):
    server, random = VirtualServer(), Random(seed)
    short = server.flood(8, "short", lambda: random.uniform(0.6, 1))
    long = server.flood(2, "long", lambda: random.uniform(3, 4))
    server.run(120)
    waits = [fmean(job.query.waited for job in ended(jobs)) for jobs in (short, long)]
    assert waits[0] < waits[1] / 2
    assert worst(long) < 45


def test_logins_take_turns_by_time_and_not_by_statement():
    server = VirtualServer()
    short = [server.flood(1, "report", 0.3, on=server.connect("reports")) for _ in range(8)]
    long = [server.flood(1, "load", 1.2, on=server.connect("etl")) for _ in range(8)]
    server.run(120)
    assert 0.75 < 0.3 * sum(map(len, short)) / (1.2 * sum(map(len, long))) < 1.33


def test_transactions_that_have_written_do_not_take_another_logins_turns():
    server = VirtualServer()
    server.flood(6, UPDATE, 0.5, user="etl", mid_work=True)
    reports = server.flood(2, "report", 0.5, user="reports")
    server.run(30)
    assert worst(reports) < 0.5 * 8 / 2  # as with no proxy
