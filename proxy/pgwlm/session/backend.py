"""One server connection, primary or replica: the only writer to it, and the reader of its replies.

Invariants:
- One batch is upstream at a time, and nothing new is sent while a cancel is on its way.
- The proxy's own SQL goes only where `can_ask` says, and the client sees no reply to it.
"""

from collections.abc import Callable
from typing import Final

from pgwlm.session.canceller import Canceller
from pgwlm.session.link import ServerSocket
from pgwlm.session.waiting import Waker
from pgwlm.wire import messages
from pgwlm.wire.messages import (
    BIND_COMPLETE,
    CLOSE_COMPLETE,
    COMMAND_COMPLETE,
    COPY_IN_RESPONSE,
    DATA_ROW,
    EMPTY_QUERY,
    ERROR,
    FAILED_TRANSACTION,
    FLUSH_MESSAGE,
    HEADER,
    NO_DATA,
    NOTICE,
    NOTIFICATION,
    PARAMETER_DESCRIPTION,
    PARAMETER_STATUS,
    PARSE_COMPLETE,
    PORTAL_SUSPENDED,
    READY_FOR_QUERY,
    ROW_DESCRIPTION,
)
from pgwlm.wire.outbox import Outbox, Reader, discard

IDLE: Final = 0
ASKING: Final = 1  # it runs the proxy's own SQL
OPEN: Final = 2  # it has part of a batch
COPY_IN: Final = 3
AWAITING_READY: Final = 4  # it has the whole batch
CLOSED: Final = 5

STATES: Final = ("IDLE", "ASKING", "OPEN", "COPY_IN", "AWAITING_READY", "CLOSED")
TRANSITIONS: Final[list[list[int]]] = [
    [AWAITING_READY, OPEN, ASKING, CLOSED],
    [IDLE, CLOSED],
    [OPEN, AWAITING_READY, COPY_IN, ASKING, IDLE, CLOSED],  # IDLE: an unforeseen COPY has failed
    [OPEN, AWAITING_READY, CLOSED],
    [IDLE, COPY_IN, CLOSED],
    [],
]


class Answer:
    """The replies to the proxy's own SQL."""

    def __init__(self) -> None:
        self.rows: list[list[bytes]] = []  # of all the statements, as text
        self.error: dict[str, bytes] | None = None
        self.description = b""  # the whole replies to a Describe
        self.remarks: list[bytes] = []  # whole notices and errors
        self.completed = 0  # statements

    def read(self, tag: int, data: bytes, at: int, end: int) -> None:
        if end > len(data):
            self.error = {"M": b"reply too long"}
        elif tag == DATA_ROW:
            self.rows.append(messages.row_values(data[at + HEADER : end]))
        elif tag in (PARAMETER_DESCRIPTION, ROW_DESCRIPTION):
            self.description += data[at:end]
        elif tag == ERROR:
            self.error = self.error or messages.error_fields(data[at + HEADER : end])
            self.remarks.append(data[at:end])
        elif tag == COMMAND_COMPLETE:
            self.completed += 1
        elif tag == NOTICE:
            self.remarks = [*self.remarks[-99:], data[at:end]]


class Listener:
    """Is shown the replies to a client's batch. A bool says whether the client gets the message."""

    def rows(self, data: bytes, at: int) -> int:
        """As `Reader.read_rows`."""
        raise NotImplementedError

    def reply(self, tag: int, data: bytes, at: int, end: int) -> bool:
        raise NotImplementedError

    def drained(self) -> None:
        """The server has answered everything so far, and waits for more of the batch."""
        raise NotImplementedError

    def ready(self, end: int) -> bool:
        raise NotImplementedError

    def unasked(self, backend: "Backend", tag: int, body: bytes) -> bool:
        """A message that may come at any time: a ParameterStatus, a notification, a FATAL error."""
        raise NotImplementedError

    def lost(self, backend: "Backend") -> None:
        raise NotImplementedError


class Backend(Reader):
    def __init__(self, socket: ServerSocket, outbox: Outbox, waker: Waker) -> None:
        super().__init__()
        self.socket: ServerSocket | None = socket  # None while another client has it
        self.outbox = outbox
        self.canceller = Canceller(socket, waker)
        self.listener = Listener()
        self.state = IDLE
        self.status = messages.IDLE  # of the transaction, at the last ReadyForQuery
        self.writable = True
        self.wrapped = False  # the open transaction is the proxy's, around an autocommit batch
        self.outstanding = 0  # replies still to come to extended messages
        self.must_drain = False  # more of the batch must wait for the replies so far
        self.executed = False  # from here on, a Sync of the proxy's own could commit half a batch
        self.failed = False  # it answered this batch with an error
        self.tap: Callable[[bytes], None] | None = None  # gets a copy of the replies to this batch
        self._waker = waker
        self._write = socket.write
        self._reading = True
        self._answer = Answer()
        self._timers_stopped = False

    def listen(self, listener: Listener) -> None:
        self.listener = listener

    def use(self, socket: ServerSocket | None) -> None:
        """Change sockets while idle. The transaction's status stays the client's."""
        self.set_reading(True)
        self.socket, self._write = socket, discard if socket is None else socket.write
        self.writable, self._timers_stopped = True, False
        self.canceller.use(socket)

    def set_reading(self, reading: bool) -> None:
        if self.socket is not None and self.state != CLOSED and reading != self._reading:
            self._reading = reading
            self.socket.set_reading(reading)

    def drop(self) -> None:
        if self.socket is not None:
            self.socket.drop()

    def is_busy(self) -> bool:
        """With a client's messages."""
        return self.state == AWAITING_READY or self.state == COPY_IN or self.outstanding > 0

    def is_occupied(self) -> bool:
        """With the proxy's own business, so that nothing may be sent."""
        return self.state == ASKING or self.canceller.in_flight > 0

    def can_ask(self) -> bool:
        """Whether a Sync would neither commit anything nor be confused with the client's."""
        return self.is_between_statements() and self.status != FAILED_TRANSACTION

    def is_between_statements(self) -> bool:
        return not (self.executed or self.failed or self.is_busy() or self._write is discard)

    def ask(self, request: bytes, wraps: bool = False) -> Answer:
        """`request` must get exactly one ReadyForQuery, by when the answer is whole."""
        self._answer = Answer()
        self._enter(ASKING)
        self.wants_whole_rows = True
        self.wrapped = self.wrapped or wraps
        self._write(request)
        return self._answer

    def forward(self, data: bytes, replies: int, runs: bool, ends: bool, whole: bool) -> None:
        """A client's messages. `ends` if the last ends the batch; `whole` if none is cut short."""
        self._enter(AWAITING_READY if ends else OPEN)
        self.outstanding += replies
        self.executed = self.executed or runs
        self.send_more(data, whole)

    def send_more(self, data: bytes, whole: bool) -> None:
        # The server buffers its replies, and they are how the proxy learns that it is idle.
        flushes = whole and self.state == OPEN and self.outstanding > 0
        # In the proxy's own transaction, it also stops the timer while a slow client reads.
        flushes = flushes or (whole and self.wrapped)
        self._write(data + FLUSH_MESSAGE if flushes else data)

    def drain_first(self) -> None:
        self.must_drain = True

    def end_copy(self) -> None:
        """Only after a simple Query is nothing outstanding, and no Sync to come."""
        self.must_drain = False
        self._enter(AWAITING_READY if self.outstanding == 0 else OPEN)

    def fail_copy(self, reason: bytes) -> None:
        self.end_copy()
        self.send_more(messages.message(b"f", reason + b"\0"), True)

    def copy_replies_to(self, tap: Callable[[bytes], None]) -> None:
        self.tap = tap

    def begin_batch(self) -> None:
        self.executed = self.failed = False

    def stop_idle_timers(self) -> None:
        """Any message stops the server's idle timeouts until its next ReadyForQuery."""
        if self.state == IDLE and not self._timers_stopped:
            self._timers_stopped = True
            self._write(FLUSH_MESSAGE)

    def shut(self) -> None:
        if self._write is not discard and self.socket is not None:
            self._write = discard
            self.socket.shut()

    def close(self, between_messages: bool) -> None:
        """Unless the proxy has stopped in the middle of something, the server gets a goodbye."""
        if self.state != CLOSED:
            is_idle = between_messages and self._write is not discard and not self.is_busy()
            if is_idle and self.socket is not None:
                self.socket.close()
            else:
                self.drop()
            self._write = discard
            self._enter(CLOSED)
            self.canceller.desist()

    def read_rows(self, data: bytes, at: int) -> int:
        return at if self.state == CLOSED else self.listener.rows(data, at)

    def read(self, tag: int, data: bytes, at: int, end: int) -> bool:
        if tag == NOTICE:
            self.canceller.note_notice(data, at, end)
            if self.canceller.left_commit_unconfirmed:
                self.close(False)
        state = self.state
        if state == CLOSED:
            return False
        if tag == READY_FOR_QUERY:
            self._ready(data[at + HEADER])
            return state != ASKING and self.listener.ready(end)
        if tag in (PARAMETER_STATUS, NOTIFICATION) or state == IDLE or _is_fatal(data, at, end):
            return self.listener.unasked(self, tag, data[at + HEADER : end])
        if tag == ERROR:
            self.canceller.note_error(data, at, end)
        if state == ASKING:
            self._answer.read(tag, data, at, end)
            return False
        if tag == ERROR:
            self.canceller.desist()
            self.failed = True
            if state == COPY_IN:
                self.end_copy()
            self.outstanding = 0
        elif tag == COPY_IN_RESPONSE:
            self._enter(COPY_IN)
        elif self.outstanding and _answers_a_message(tag):
            self.outstanding -= 1
        passes = self.listener.reply(tag, data, at, end)
        if self.state == OPEN and self.outstanding == 0:
            self.must_drain = False
            self.listener.drained()
        return passes

    def _enter(self, state: int) -> None:
        for allowed in TRANSITIONS[self.state]:
            if allowed == state:
                self.state = state
                return
        raise RuntimeError(f"a backend cannot go from {STATES[self.state]} to {STATES[state]}")

    def _ready(self, status: int) -> None:
        self._enter(IDLE)
        self.status = status
        self.wrapped = self.wrapped and status != messages.IDLE
        self.outstanding = 0
        self.must_drain = self.wants_whole_rows = self._timers_stopped = False
        self.tap = None
        self.canceller.desist()

    def receive(self, data: bytes) -> None:
        woken = self._waker.woken
        is_outermost = woken.expect()
        try:
            if self.state != CLOSED:
                if self.tap is not None:
                    self.tap(data)
                self.outbox.feed(data, self)
                self._waker.proceed()
        finally:
            if is_outermost:
                woken.run()

    def set_writable(self, writable: bool) -> None:
        self.writable = writable
        self._waker.soon()

    def lost(self) -> None:
        if self.state != CLOSED:
            self.close(False)
            self.listener.lost(self)
            self._waker.proceed()


def _is_fatal(data: bytes, at: int, end: int) -> bool:
    if data[at] != ERROR:
        return False
    return messages.error_fields(data[at + HEADER : end]).get("V", b"ERROR") != b"ERROR"


def _answers_a_message(tag: int) -> bool:
    """Each extended message gets exactly one of these, unless it fails."""
    return tag in (
        PARSE_COMPLETE,
        BIND_COMPLETE,
        ROW_DESCRIPTION,
        NO_DATA,
        COMMAND_COMPLETE,
        PORTAL_SUSPENDED,
        EMPTY_QUERY,
        CLOSE_COMPLETE,
    )
