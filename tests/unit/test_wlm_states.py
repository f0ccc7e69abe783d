"""The table of a query's states, and what one client's fault may cost the others."""

import pytest

from pgwlm.wlm import interventions, lifecycle
from pgwlm.wlm.query import DISCONNECTED
from pgwlm.wlm.ticket import DONE, NEW, STATES, Ticket
from tests.unit.policies import rule
from tests.unit.test_manual_wlm import queue, sleeper
from tests.unit.virtual_server import VirtualServer


@pytest.mark.parametrize("old", range(len(STATES)), ids=STATES)
def test_only_the_changes_in_the_table_can_be_made(old):
    query = sleeper(VirtualServer()).query
    for new in range(len(STATES)):
        query.ticket = Ticket(old)
        if (old, new) in lifecycle.TRANSITIONS:
            lifecycle.change(query, Ticket(new), 0.0)
            assert query.state == new
        else:
            with pytest.raises(RuntimeError, match=f"a {STATES[old]} query cannot become"):
                lifecycle.change(query, Ticket(new), 0.0)
    assert ((old, DONE) in lifecycle.TRANSITIONS) == (old != DONE)


def test_a_restart_begins_a_new_run():
    hop = rule(action="hop", more="hop_to = 'rest'")
    server = VirtualServer(
        queue("q", 1, f"user_group = 'app'{hop}") + queue("rest", 1), memory="1GB"
    )
    sleeper(server, user="other")
    query = sleeper(server).query
    spill = {"query_temp_blocks_to_disk": 3.0}
    server.manager.apply_sample(query, query.attempt, spill, 0.0, server.now)
    server.run(1.1)
    assert query.state != NEW and [stay.restarted for stay in query.stays] == [True]
    run = query.run
    assert (run.seconds, run.memory, run.measured, run.peaks) == (0, 0, None, spill)
    assert query.route.hop_to is None and not query.stopping


@pytest.mark.parametrize(
    "event",
    [
        lambda server, first, faulty: first.end(),
        lambda server, first, faulty: server.run(0.1),
        lambda server, first, faulty: interventions.cancel(
            server.manager, faulty.query, server.now
        ),
    ],
    ids=["it is started", "it is woken", "it is cancelled"],
)
def test_a_waiters_fault_reaches_nobody_else_and_loses_no_slot(event, caplog):
    server = VirtualServer(queue("q", 1))
    first, faulty, last = [sleeper(server, "DELETE FROM t") for _ in range(3)]
    faulty.faulty = True
    event(server, first, faulty)
    first.end()
    assert faulty.crashed and faulty.query.outcome == DISCONNECTED
    assert len(last.starts) == 1
    assert "ZeroDivisionError" in caplog.text
    server.check_books()
