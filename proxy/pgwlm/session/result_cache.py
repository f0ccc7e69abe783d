"""Results of plain reads, as they went over the wire, under one bound on memory."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from pgwlm.wire.messages import (
    COPY_DATA,
    DATA_ROW,
    ERROR,
    HEADER,
    NOTICE,
    NOTIFICATION,
    PARAMETER_STATUS,
    READY_FOR_QUERY,
    ROW_DESCRIPTION,
    int16_at,
    int32_at,
)
from pgwlm.wlm.query import Query

ENTRY_OVERHEAD: Final = 400  # bytes for its key, its object and its place in the table
_TRAILER: Final = 1024  # room in a fill for what is not part of the result


class Entry:
    def __init__(self, asked_at: float) -> None:
        self.replies = b""
        self.rows = 0
        self.row_bytes = 0
        self.columns = 0
        self.source_id = 0  # of the query that made it
        self.asked_at = asked_at  # no later than its snapshot
        self.allowed_at = asked_at  # when its role was last known to have the privileges

    def was_made_by(self, query_id: int) -> None:
        self.source_id = query_id

    def was_allowed(self, now: float) -> None:
        self.allowed_at = now


class Fill:
    """A result on its way. Identical statements wait for it instead of running."""

    def __init__(self, key: bytes, query: Query, limit: int, now: float) -> None:
        self.key = key
        self.query = query
        self.limit = limit
        self.asked_at = now
        self.pieces: list[bytes] = []
        self.size = 0
        self.open = True
        self.entry: Entry | None = None
        self.followers: list[Callable[[], None]] = []


class ResultCache:
    def __init__(self) -> None:
        self.capacity = 0
        self.size = 0  # fills included
        self.hits = 0
        self.misses = 0
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._fills: dict[bytes, Fill] = {}

    def clear(self) -> None:
        """Results on their way are left to finish, and then not kept."""
        self.size -= sum([_cost(entry) for entry in self._entries.values()])
        self._entries = OrderedDict()
        self._fills = {}

    def find(self, key: bytes, asked_after: float) -> Entry | None:
        entry = self._entries.get(key)
        if entry is None or entry.asked_at <= asked_after:
            return None
        self._entries.move_to_end(key)
        return entry

    def count_hit(self) -> None:
        self.hits += 1

    def find_fill(self, key: bytes, asked_after: float) -> Fill | None:
        fill = self._fills.get(key)
        return fill if fill is not None and fill.asked_at > asked_after else None

    def begin(self, key: bytes, query: Query, limit: int, now: float) -> Fill:
        self.misses += 1
        fill = self._fills[key] = Fill(key, query, limit, now)
        return fill

    def add(self, fill: Fill, piece: bytes) -> None:
        if not fill.open:
            return
        fill.pieces.append(piece)
        fill.size += len(piece)
        self.size += len(piece)
        if fill.size > fill.limit + _TRAILER or not self._make_room():
            self.end(fill, False)

    def end(self, fill: Fill, complete: bool) -> None:
        """Safe to call again."""
        if not fill.open:
            return
        fill.open = False
        self.size -= fill.size
        if self._fills.get(fill.key) is fill:
            del self._fills[fill.key]
            if complete:
                self._keep(fill)
        fill.pieces = []
        for wake in fill.followers:
            wake()

    def _keep(self, fill: Fill) -> None:
        entry = _entry_from(b"".join(fill.pieces), fill.asked_at)
        if entry is None or len(entry.replies) > fill.limit:
            return
        replaced = self._entries.pop(fill.key, None)
        fill.entry = self._entries[fill.key] = entry
        self.size += _cost(entry) - (0 if replaced is None else _cost(replaced))
        self._make_room()

    def _make_room(self) -> bool:
        while self.size > self.capacity and self._entries:
            self.size -= _cost(self._entries.popitem(last=False)[1])
        return self.size <= self.capacity


def _cost(entry: Entry) -> int:
    return len(entry.replies) + ENTRY_OVERHEAD


def _entry_from(stream: bytes, asked_at: float) -> Entry | None:
    """The replies up to ReadyForQuery, less those meant for one connection. None after an error."""
    entry = Entry(asked_at)
    runs: list[bytes] = []
    start = at = 0
    while at + HEADER <= len(stream):
        tag, end = stream[at], at + 1 + int32_at(stream, at + 1)
        if tag == ERROR:
            return None
        if tag in (DATA_ROW, COPY_DATA):
            entry.rows += 1
            entry.row_bytes += end - at
        if tag in (DATA_ROW, ROW_DESCRIPTION):
            entry.columns = int16_at(stream, at + HEADER)
        elif tag in (NOTICE, NOTIFICATION, PARAMETER_STATUS, READY_FOR_QUERY):
            runs.append(stream[start:at])
            start = end
            if tag == READY_FOR_QUERY:
                entry.replies = b"".join(runs)
                return entry
        at = end
    return None
