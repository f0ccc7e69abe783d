"""The lines in which a waiting query stands, kept in step with its prediction.

Every waiter has a place in its queue's line. It may have one shortcut besides: a line of the
short lane or, in an automatic queue, the line for a try or that of those that may start beside
much longer work.
"""

from collections import OrderedDict
from itertools import islice
from typing import Final

from pgwlm.wlm.admission.line import Line, Place
from pgwlm.wlm.admission.plans import Plans
from pgwlm.wlm.admission.short_lane import ShortLane
from pgwlm.wlm.admission.tries import Tries
from pgwlm.wlm.auto.predictor import TINY_SECONDS, Predictor
from pgwlm.wlm.profile import PROVEN_AFTER, Profile
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.queue import QueueState
from pgwlm.wlm.ticket import WAITING, Ticket

FAIR_MULTIPLE: Final = 2.0  # see `sharing`
_RECONSIDERED_PER_RUN: Final = 3  # more than one, so that good news reaches a crowd quickly
_OVERRUN_PENALTY: Final = 2.0  # keeps it behind those that never claimed to be short
_PASSED_IN_LANE: Final = 32.0  # times its length, for which a statement lets shorter ones go first
_TOLERANCE: Final = 2.0  # a prediction may drift by this factor before a place is changed


class Waiting(Ticket):
    def __init__(self, shared_at: float) -> None:
        super().__init__(WAITING)
        self.shared_at = shared_at  # `WaitingRoom.shared_seconds` when it came
        self.place: Place | None = None
        self.shortcut: Place | None = None
        self.predicted = 0.0  # seconds; 0 where nothing needs a prediction
        self.wants_plan = False
        self.credit = 0.0  # the core time that it would have had by now with no proxy


def ticket_of(waiter: Query) -> Waiting:
    ticket = waiter.ticket
    assert isinstance(ticket, Waiting)
    return ticket


class WaitingRoom:
    def __init__(self, predictor: Predictor, lane: ShortLane) -> None:
        self.auto_line = Line()  # automatic queues share the server, and so one line
        self.overtaking = Line(takes_turns=False)
        self.tries = Tries()
        self.plans = Plans()
        self.by_profile: dict[Profile, OrderedDict[Query, None]] = {}  # whose places depend on it
        self.shared_seconds = 0.0  # the core time that one endless statement would have had so far
        self._lines: dict[QueueState, Line] = {}
        self._predictor = predictor
        self._lane = lane

    def forget_lines(self) -> None:
        """At a reload, while nobody waits."""
        self._lines.clear()

    def share(self, seconds: float) -> None:
        self.shared_seconds += seconds

    def line_of(self, queue: QueueState) -> Line:
        if queue.auto:
            return self.auto_line
        if queue not in self._lines:
            self._lines[queue] = Line()
        return self._lines[queue]

    def waiters(self, queue: QueueState) -> list[Query]:
        """In the order in which they would start."""
        everyone = self.line_of(queue).in_order() if queue.waiting else []
        return [query for query in everyone if query.home is queue]

    def place(self, query: Query) -> None:
        """Give the query its places, or new ones. Its time of arrival counts as before."""
        home, ticket = query.home, ticket_of(query)
        place, shortcut = ticket.place, ticket.shortcut
        home.waiting += int(place is None)
        ticket.shortcut = None
        if ticket.wants_plan and not self._predictor.wants_plan(query):
            ticket.wants_plan = False
            self.plans.forget(query)
        if home.auto or query.overran or self._lane.considers(query):
            ticket.predicted = self._predictor.seconds(query)
            ticket.wants_plan = self._predictor.wants_plan(query)
            if ticket.wants_plan:
                self.plans.want(query)
            line = self._shortcut_for(query, ticket.predicted)
            if line is not None:
                ticket.shortcut = self._join_shortcut(line, query, ticket.predicted)
            profile = self._predictor.profile(query)
            if profile not in self.by_profile:
                self.by_profile[profile] = OrderedDict()
            self.by_profile[profile][query] = None
        # Joining before leaving keeps its user's turn.
        if home.auto:  # whoever is nearest to the fair limit goes first
            length = ticket.predicted * (_OVERRUN_PENALTY if query.overran else 1.0)
            due = ticket.shared_at + FAIR_MULTIPLE * length / query.priority
            ticket.place = self.auto_line.join(query, due, length)
        elif place is None or not place.suits(query):
            ticket.place = self.line_of(home).join(query, query.since)
        if ticket.place is not place:
            _give_up(place, False)
        _give_up(shortcut, False)

    def leave(self, query: Query, served_from: Line | None) -> None:
        ticket, profile = ticket_of(query), query.profile
        query.home.waiting -= 1
        if ticket.wants_plan:
            self.plans.forget(query)
        for place in (ticket.place, ticket.shortcut):
            _give_up(place, place is not None and place.line is served_from)
        if profile is not None and profile in self.by_profile:
            self.by_profile[profile].pop(query, None)
            if not self.by_profile[profile]:
                del self.by_profile[profile]

    def is_misplaced(self, query: Query) -> bool:
        """Whether its prediction has changed enough since it took its places."""
        ticket, predicted = ticket_of(query), self._predictor.seconds(query)
        line = None if ticket.shortcut is None else ticket.shortcut.line
        if self._shortcut_for(query, predicted) is not line:
            return True
        shorter, longer = min(predicted, ticket.predicted), max(predicted, ticket.predicted)
        return longer > _TOLERANCE * max(shorter, TINY_SECONDS)

    def reconsider(self, profile: Profile) -> bool:
        """Look at a few of a fingerprint's waiters, in turn. Returns whether any has moved."""
        moved = False
        waiters = self.by_profile.get(profile)
        if waiters is not None:
            for query in list(islice(waiters, _RECONSIDERED_PER_RUN)):
                waiters.move_to_end(query)
                if self.is_misplaced(query):
                    self.place(query)
                    moved = True
        return moved

    def is_alone(self, query: Query) -> bool:
        """Whether no other waiter has its fingerprint."""
        return len(self.by_profile.get(self._predictor.profile(query), ())) <= 1

    def waits_for_lane(self, query: Query) -> bool:
        shortcut = ticket_of(query).shortcut if query.state == WAITING else None
        return shortcut is not None and self._lane.has_line(shortcut.line)

    def _shortcut_for(self, query: Query, predicted: float) -> Line | None:
        predictor, auto = self._predictor, query.home.auto
        if auto and predictor.is_light(query):
            return self.overtaking
        # A quick connection gets a try whatever its plan says, so it need not wait for that.
        wants_plan = ticket_of(query).wants_plan
        if query.overran or (wants_plan and query.client.record.quick < PROVEN_AFTER):
            return None
        if auto and predictor.is_unknown(query) and not query.statement.light:
            return self.tries.sort_of(query).line
        if wants_plan:
            return None
        line = self._lane.line_for(query, predicted)
        if line is not None or not auto:
            return line
        return self.tries.doubted(query).line if predictor.is_doubted(query) else self.overtaking

    def _join_shortcut(self, line: Line, query: Query, predicted: float) -> Place:
        if self._lane.has_line(line):
            return line.join(query, query.since + _PASSED_IN_LANE * predicted, predicted)
        if line is self.overtaking:
            return line.join(query, 0.0 if self._predictor.is_light(query) else predicted)
        return line.join(query, -query.since)  # the newest, so that a backlog shuts nobody out


def _give_up(place: Place | None, starting: bool) -> None:
    if place is not None:
        place.line.leave(place, starting)
