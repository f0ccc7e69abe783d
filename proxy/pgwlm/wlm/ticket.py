"""A query's state, with whatever exists only in that state.

Each change of state gives the query another ticket, so nothing is left over from the last one.
The ticket of a waiting query is `admission.waiting_room.Waiting`.
"""

from typing import Final

from mypy_extensions import mypyc_attr

from pgwlm.wlm.queues.queue import Grant

STATES: Final = ("new", "waiting", "running", "parked", "done")
NEW: Final = 0
WAITING: Final = 1
RUNNING: Final = 2
PARKED: Final = 3  # an open cursor or portal between two fetches
DONE: Final = 4


@mypyc_attr(acyclic=True)
class Ticket:
    def __init__(self, state: int) -> None:
        self.state: Final = state


@mypyc_attr(free_list_len=1, acyclic=True)
class Running(Ticket):
    def __init__(self) -> None:
        super().__init__(RUNNING)
        self.announced = False  # its owner knows that it has started
        self.preparing = False  # its owner is still asking the server things ahead of it
        self.restarting = False  # its owner is cancelling it, to requeue it

        self.grant: Grant | None = None  # None if it is supervised, or has lent its slots out
        self.passed = False  # it was let past its automatic queue's line as short
        self.guessed = False  # it is in the short lane on a prediction that is unproven
        self.tried = False  # it passed waiters because nothing was known against it
        self.on_trust = False  # it passed waiters with no check that it could be restarted
        self.may_restart = False  # so its owner has to find out whether it is a plain read
        self.without_workers = False  # waiters need the cores that parallel workers would take
        self.over_limit = False  # admitted because it holds a lock that a running query needs


UNPLACED: Final = Ticket(NEW)
BETWEEN_FETCHES: Final = Ticket(PARKED)
ENDED: Final = Ticket(DONE)
