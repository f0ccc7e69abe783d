"""The lines in which a waiting query stands, kept in step with its prediction.

Every waiter has a place in its queue's line. It may have one shortcut besides: a line of the
short lane or, in an automatic queue, the line of those that may start beside much longer work.
"""

from collections import OrderedDict
from itertools import islice
from typing import Final

from pgwlm.wlm.line import Line, Place
from pgwlm.wlm.predictor import TINY_SECONDS, Predictor, Profile
from pgwlm.wlm.query import Query
from pgwlm.wlm.short_lane import ShortLane

_RECONSIDERED_PER_RUN: Final = 3  # more than one, so that good news reaches a crowd quickly
_OVERRUN_PENALTY: Final = 2.0  # keeps it behind those that never claimed to be short
_TOLERANCE: Final = 2.0  # a prediction may drift by this factor before a place is changed


class WaitingRoom:
    def __init__(self, predictor: Predictor, short_lane: ShortLane) -> None:
        self.overtaking = Line(shortest_first=True)
        self._predictor = predictor
        self._short_lane = short_lane

    def place(self, query: Query) -> None:
        """Give the query its places, or new ones. Its time of arrival counts as before."""
        home = query.home
        assert home is not None
        place, shortcut = query.place, query.shortcut
        query.shortcut = None
        query.wants_plan = False
        if home.auto or query.overran or self._short_lane.considers(query):
            query.predicted = self._predictor.seconds(query)
            query.wants_plan = self._predictor.wants_plan(query)
            if query.wants_plan:
                query.due = query.since
            line = self._shortcut_for(query, query.predicted)
            if line is not None:
                query.shortcut = line.join(query, query.predicted)
            profile = self._predictor.profile(query)
            waiters = profile.waiters = profile.waiters or OrderedDict()
            waiters[query] = None
        # Joining before leaving keeps its user's turn.
        if place is None or home.auto or query.hurried or place.flow.priority != query.priority:
            length = query.predicted * (_OVERRUN_PENALTY if query.overran else 1.0)
            query.place = home.line.join(query, length if home.auto else 0.0)
            _give_up(place, False)
        _give_up(shortcut, False)

    def leave(self, query: Query, served_from: Line | None) -> None:
        for place in (query.place, query.shortcut):
            _give_up(place, place is not None and place.line is served_from)
        query.place = query.shortcut = None
        query.wants_plan = False
        profile = query.profile
        if profile is not None and profile.waiters is not None:
            profile.waiters.pop(query, None)
            profile.waiters = profile.waiters or None

    def is_misplaced(self, query: Query) -> bool:
        """Whether its prediction has changed enough since it took its places."""
        predicted = self._predictor.seconds(query)
        line = None if query.shortcut is None else query.shortcut.line
        if self._shortcut_for(query, predicted) is not line:
            return True
        return max(predicted, query.predicted) > _TOLERANCE * max(
            min(predicted, query.predicted), TINY_SECONDS
        )

    def reconsider(self, profile: Profile) -> bool:
        """Look at a few of a fingerprint's waiters, in turn. Returns whether any has moved."""
        moved = False
        waiters = profile.waiters
        if waiters is None:
            return False
        for query in list(islice(waiters, _RECONSIDERED_PER_RUN)):
            waiters.move_to_end(query)
            if self.is_misplaced(query):
                self.place(query)
                moved = True
        return moved

    def in_lane(self, query: Query) -> bool:
        return query.shortcut is not None and query.shortcut.line is not self.overtaking

    def _shortcut_for(self, query: Query, predicted: float) -> Line | None:
        assert query.home is not None
        if query.wants_plan or query.overran:
            return None
        line = self._short_lane.line_for(query, predicted)
        return self.overtaking if line is None and query.home.auto else line


def _give_up(place: Place | None, starting: bool) -> None:
    if place is not None:
        place.line.leave(place, starting)
