"""The order in which waiting queries start: priority, then turns among users, then arrival.

Each user's waiters of one priority form a flow. Flows take turns, and a round is over when as
many queries have started as there are flows. Priority is a head start of some rounds, so a flow
that keeps being passed over comes first in the end. Every step costs a logarithm.
"""

import heapq
from collections.abc import Callable
from typing import Final

from pgwlm.wlm.query import Client, Query
from pgwlm.wlm.queues.priority import levels

ROUNDS_PER_LEVEL: Final = 4.0
_MOST_ROUNDS_OUT: Final = 0.75 * ROUNDS_PER_LEVEL  # being short is worth less than a level
_STARTS_PER_USUAL: Final = 2.0  # not 1, as the usual length includes its own flow's
_WEIGHT: Final = 0.1  # of the newest start
_MID_WORK_ROUNDS: Final = 16.0
_HURRIED_ROUNDS: Final = 1e6
_SLACK: Final = 64  # stale heap entries that are tolerated beyond the live ones

FlowKey = tuple[str, str, str, float, float]
Entry = tuple[float, int, "Flow"]


class Flow:
    def __init__(self, key: FlowKey, head_start: float, joined: float) -> None:
        self.key = key
        self.head_start = head_start
        self.turn = joined  # the round in which it joined, or last had a query start
        self.places: list[tuple[float, int, Place]] = []
        self.size = 0
        self.serial = 0  # marks its one live entry in the line


class Place:
    def __init__(self, query: Query, line: "Line", flow: Flow, predicted: float) -> None:
        self.query: Query | None = query  # None once it has left
        self.line = line
        self.flow = flow
        self.predicted = predicted
        # A prediction alone could be far too long, and cost all of its user's waiters their turns.
        self.charge = min(predicted, query.client.record.heavy_seconds)

    def suits(self, query: Query) -> bool:
        return self.flow.key == _key_of(query)


class Line:
    def __init__(self, takes_turns: bool = True) -> None:
        """Without `takes_turns`, nothing counts but each query's order."""
        self.size = 0
        self.seconds = 0.0  # predicted, for all of them
        self._takes_turns = takes_turns
        self._flows: dict[FlowKey, Flow] = {}
        self._order: list[Entry] = []
        self._aside: dict[str, list[Entry]] = {}  # flows that can't start, by what stops them
        self._entries = 0  # made since stale ones were last swept out
        self._round = 0.0
        self._usual = 0.0  # seconds charged to those that have lately started
        self._serials = 0

    def join(self, query: Query, order: float, predicted: float = 0.0) -> Place:
        """In a flow, the lowest `order` goes first. Among flows, fewer `predicted` seconds help."""
        key = _key_of(query)
        flow = self._flows.get(key)
        if flow is None:
            head_start = ROUNDS_PER_LEVEL * levels(query.priority)
            # In an automatic queue a flow of its own is enough: it passes its user's backlog.
            if query.client.hurried or not query.home.auto:
                head_start += head_start_of(query.client)
            flow = self._flows[key] = Flow(key, head_start, self._round)
        place = Place(query, self, flow, predicted)
        self._serials += 1
        heapq.heappush(flow.places, (order, self._serials, place))
        flow.size += 1
        self.size += 1
        self.seconds += predicted
        self._usual = self._usual or place.charge
        if flow.places[0][2] is place:
            self._rank(flow)
        return place

    def leave(self, place: Place, starting: bool) -> None:
        flow = place.flow
        place.query = None
        flow.size -= 1
        self.size -= 1
        self.seconds = self.seconds - place.predicted if self.size else 0.0
        if starting:
            self._round += 1 / len(self._flows)
            self._usual += _WEIGHT * (place.charge - self._usual)
            flow.turn = self._round
        if flow.size == 0:
            del self._flows[flow.key]
            flow.serial = 0
            flow.places = []
            return
        if len(flow.places) > 2 * flow.size + _SLACK:
            flow.places = [entry for entry in flow.places if entry[2].query is not None]
            heapq.heapify(flow.places)
        if starting or flow.places[0][2].query is None:
            while flow.places[0][2].query is None:
                heapq.heappop(flow.places)
            self._rank(flow)

    def first(self, obstacle: Callable[[Query], str]) -> Query | None:
        """The next to start, of the flows whose head has no obstacle.

        `obstacle` names what stops a query, or gives "". Flows that one thing stops are set aside
        together, and only the best of them is looked at again. A name that begins with another
        is a narrower case of it, and its flows stay where they are while that other one holds.
        """
        if self._aside:
            for name, heap in list(self._aside.items()):
                self._look_again(name, heap, obstacle)
        while True:
            head = _head(self._order)
            name = "" if head is None else obstacle(head)
            if not name:
                return head
            heapq.heappush(self._aside.setdefault(name, []), heapq.heappop(self._order))

    def in_order(self) -> list[Query]:
        """Everyone, in about the order in which they would start if nobody else came."""
        ranked: list[tuple[float, int, Query]] = []
        for flow in self._flows.values():
            turn = flow.turn
            waiting = [place for _, _, place in sorted(flow.places) if place.query is not None]
            for index, place in enumerate(waiting):
                assert place.query is not None
                ranked.append((self._rank_of(flow, turn, place), flow.serial, place.query))
                turn = self._round + index + 1
        ranked.sort(key=lambda entry: (entry[0], entry[1]))
        return [query for _, _, query in ranked]

    def _look_again(self, name: str, heap: list[Entry], obstacle: Callable[[Query], str]) -> None:
        while True:
            head = _head(heap)
            found = name if head is None else obstacle(head)
            if found and name.startswith(found):
                break
            heapq.heappush(self._order, heapq.heappop(heap))
            if not found:
                break
        if not heap:
            del self._aside[name]

    def _rank_of(self, flow: Flow, turn: float, head: Place) -> float:
        """So that flows get about equal time, a longer query lets more of the others start."""
        starts = _STARTS_PER_USUAL * head.charge / self._usual if self._usual else 0.0
        return turn - flow.head_start + min(starts / len(self._flows), _MOST_ROUNDS_OUT)

    def _rank(self, flow: Flow) -> None:
        if self._entries > 2 * len(self._flows) + _SLACK:
            self._entries = 0
            for heap in [self._order, *self._aside.values()]:
                heap[:] = [entry for entry in heap if entry[1] == entry[2].serial]
                heapq.heapify(heap)
        self._entries += 1
        self._serials += 1
        flow.serial = self._serials
        order, _, head = flow.places[0]
        rank = self._rank_of(flow, flow.turn, head) if self._takes_turns else order
        heapq.heappush(self._order, (rank, flow.serial, flow))


def head_start_of(client: Client) -> float:
    """In rounds. One that is part-way through its work may hold locks that others need."""
    return _HURRIED_ROUNDS if client.hurried else _MID_WORK_ROUNDS if client.mid_work else 0.0


def _key_of(query: Query) -> FlowKey:
    end_user = "" if query.home.config.fair_by else query.statement.tags.get("user", "")
    return query.queue_name, query.account, end_user, query.priority, head_start_of(query.client)


def _head(heap: list[Entry]) -> Query | None:
    while heap:
        _, serial, flow = heap[0]
        if serial == flow.serial:
            return flow.places[0][2].query
        heapq.heappop(heap)
    return None
