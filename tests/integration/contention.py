"""A queue of one slot, which somebody else wants or has."""

import re
import threading
from contextlib import contextmanager, nullcontext

from tests.harness import background, wait_until, wire

# The rule's log lines show who had to wait. A wait that would never end fails within the test.
ONE_SLOT = """
wait_notice_after = 0
sample_interval = "100ms"

[[queue]]
name = "q"
query_concurrency = 1
max_queue_time = "15s"
settings = { work_mem = "7MB" }

[[queue.rules]]
rule_name = "waited"
predicate = "query_queue_time > 1ms"
action = "log"
"""
NAMES = ["", "one", "two", "_pg3_0", "S_1"]  # of prepared statements, as drivers choose them


def waits(proxy, user="alice"):
    return len(re.findall(f'rule="waited".* user="{user}"', proxy.settled_log()))


@contextmanager
def contended(db, proxy, user="alice"):
    """Two rivals take the slot whenever it is free. Fails unless `user` had to wait for it."""
    over = threading.Event()

    def compete(rival):
        while not over.is_set():
            assert rival.query("SELECT pg_sleep(0.01)").tags == "TDCZ"

    db.role("rival")
    before = waits(proxy, user)
    rivals = [background(compete, proxy.wire("rival")) for _ in range(2)]
    wait_until(lambda: waits(proxy, "rival"), "the rivals to compete")
    try:
        yield
    finally:
        over.set()
    for rival in rivals:
        rival.result()
    assert waits(proxy, user) > before, f"{user} never had to wait"


@contextmanager
def full(db, proxy):
    """The slot is taken throughout, so whatever returns in here did not need it."""
    gate = db.gate()
    held = gate.hold(proxy.connect("postgres"))
    yield
    assert not held.done()
    assert proxy.metric("pgwlm_queries_total", outcome="refused") == 0
    gate.open()
    held.result()


def pooled(mode, size):
    return f'pool_mode = "{mode}"\npool_size = {size}\n'


@contextmanager
def crowded(proxy, clients):
    """More clients than backends take any that comes free, and leave things of their own on it."""
    over = threading.Event()

    def churn(client, number):
        client.query(f"SET geqo_threshold = {number + 20}; SET DateStyle = German")
        client.exchange(*[wire.parse(f"SELECT {number}", name) for name in NAMES], wire.SYNC)
        while not over.is_set():
            client.query("BEGIN; SELECT 1")
            for name in NAMES[1:]:
                reply = client.exchange(wire.bind((), name), wire.execute(), wire.SYNC)
                assert reply.rows == [(str(number),)]
            over.wait(0.004)
            assert client.query("SHOW geqo_threshold; COMMIT").rows == [(str(number + 20),)]

    crowd = [proxy.wire() for _ in range(clients)]
    churning = [background(churn, client, number) for number, client in enumerate(crowd)]
    try:
        yield
    finally:
        over.set()
    for each in churning:
        each.result()
    assert proxy.metric("pgwlm_backend_handovers_total") > 0


@contextmanager
def one_slot(start_proxy, shares_backends):
    """The pool leaves `pg_dump -j 4` the five transactions that it needs at once."""
    proxy = start_proxy((pooled("transaction", 13) if shares_backends else "") + ONE_SLOT)
    with crowded(proxy, 14) if shares_backends else nullcontext():
        yield proxy
