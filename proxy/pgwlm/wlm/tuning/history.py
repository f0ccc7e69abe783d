"""Recorded statements, as the simulator and the suggester take them. Times are seconds."""

from typing import Final

from pgwlm.sql.statement import Statement

# A client that sends this soon after an answer was waiting for it. The busier the host, the
# longer a client takes to react, so the bound grows a little with the answer's own delay.
_AT_ONCE: Final = 0.005
_AT_ONCE_SHARE: Final = 0.02
_AT_ONCE_AT_MOST: Final = 0.25

NO_RECORD: Final = -1


class Server:
    def __init__(self, cores: int, parallel_workers: int) -> None:
        self.cores = cores
        self.parallel_workers = parallel_workers  # for all statements together


class Sender:
    """A connection as routing saw it. It becomes another when its client changes a setting."""

    def __init__(
        self,
        connection: int,
        user: str,
        roles: frozenset[str],
        superuser: bool,
        database: str,
        application_name: str,
        settings: dict[str, str],
    ) -> None:
        self.connection = connection
        self.user = user
        self.roles = roles
        self.superuser = superuser
        self.database = database
        self.application_name = application_name
        self.settings = settings  # query_group included


class Record:
    def __init__(
        self,
        sender: Sender,
        statement: Statement,
        arrived_at: float,
        ended_at: float,
        waited: float,
        ran: float,
        outcome: int,
    ) -> None:
        self.sender = sender
        self.statement = statement
        self.arrived_at = arrived_at
        self.ended_at = ended_at
        self.waited = waited
        self.ran = ran
        self.outcome = outcome
        self.text = b""  # only if a policy selects by it
        self.queue_name = ""  # its last
        self.rows = 0
        self.bytes = 0
        self.peaks: dict[str, float] | None = None
        self.unsampled = 0.0  # from its last sample to its end
        self.estimated: dict[str, float] | None = None

        # What it asks of a server that is otherwise idle. `demand.recover` works these out.
        self.work = 0.0  # core-seconds
        self.rest = 0.0  # asleep, blocked, or waiting for its client
        self.width = 1.0  # the processes that share its work, on average
        self.workers = 0  # the parallel workers that it needs for that


class History:
    """The lists go by position in `records`, which are in order of arrival."""

    def __init__(
        self, records: list[Record], skipped: int = 0, lost: int = 0, epoch: float = 0.0
    ) -> None:
        self.epoch = epoch  # the Unix time from which the records count theirs
        self.records = records
        self.skipped = skipped
        self.lost = lost
        self.following = [NO_RECORD] * len(records)  # the next one on the same connection
        self.closed_loop = [False] * len(records)  # sent because the one before was answered
        self.metrics: set[str] = set()  # those that were sampled or estimated at least once
        self.seconds = 0.0
        latest: dict[int, int] = {}
        for index, record in enumerate(records):
            before = latest.get(record.sender.connection, NO_RECORD)
            latest[record.sender.connection] = index
            if before != NO_RECORD:
                self.following[before] = index
                self.closed_loop[index] = _follows_at_once(records[before], record)
            if record.peaks is not None:
                self.metrics.update(record.peaks)
            if record.estimated is not None:
                self.metrics.update(record.estimated)
            self.seconds = max(self.seconds, record.ended_at - records[0].arrived_at)


def in_order(records: list[Record], keys: list[float]) -> list[Record]:
    return [records[index] for index in order_of(keys)]


def order_of(keys: list[float]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


def percentile(ascending: list[float], percent: float) -> float:
    return ascending[min(len(ascending) - 1, int(len(ascending) * percent / 100))]


def _follows_at_once(before: Record, record: Record) -> bool:
    patience = _AT_ONCE + _AT_ONCE_SHARE * (before.ended_at - before.arrived_at)
    return record.arrived_at - before.ended_at <= min(patience, _AT_ONCE_AT_MOST)
