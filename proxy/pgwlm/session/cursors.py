"""Queries that are parked between fetches, by the name of their cursor or portal."""

from pgwlm.sql.statement import ALL_NAMES
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import COMPLETED, Query


class Cursors:
    def __init__(self, manager: WorkloadManager) -> None:
        self.parked: dict[bytes, Query] = {}
        self._manager = manager
        # Those of the open transaction, so that its end need not look at every held cursor.
        self._transient: set[bytes] = set()
        self._unfilled: set[bytes] = set()  # WITH HOLD: the COMMIT will run them to their end
        self._cut: set[bytes] = set()

    def park(self, name: bytes, query: Query, in_transaction: bool, now: float) -> None:
        if self.parked.get(name) is not query:
            self.close(name, now)
            self.parked[name] = query
            if not query.statement.with_hold:
                self._transient.add(name)
            elif in_transaction:
                self._unfilled.add(name)
        self._manager.park(query, now)

    def cut(self, name: bytes, query: Query, is_held: bool, now: float) -> None:
        """The server has moved past rows that the client never got, so it must fetch no more."""
        self.close(name, now)
        self.parked[name] = query
        self._cut.add(name)
        if not is_held:
            self._transient.add(name)

    def is_cut(self, name: bytes | None) -> bool:
        return name in self._cut

    def to_fill(self) -> bytes | None:
        return min(self._unfilled) if self._unfilled else None

    def close(self, name: bytes, now: float) -> None:
        for each in list(self.parked) if name == ALL_NAMES else [name]:
            query = self.parked.pop(each, None)
            self._transient.discard(each)
            self._unfilled.discard(each)
            self._cut.discard(each)
            if query is not None:
                self._manager.finish(query, COMPLETED, now)

    def transaction_ended(self, committed: bool, now: float) -> None:
        for name in [*self._transient, *(() if committed else self._unfilled)]:
            self.close(name, now)
        self._unfilled.clear()
