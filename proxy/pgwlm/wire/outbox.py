"""What the server sends, on its way to the client.

Runs of messages are passed on as they came, with no object per row. Rows and very long messages
stream through; any other message is shown to the reader whole before it is passed or dropped.
"""

from collections.abc import Callable
from typing import Final

from pgwlm.wire.messages import COPY_DATA, DATA_ROW, HEADER, int32_at

MAX_WHOLE: Final = 4 << 20
_NOTHING: Final = b""


def discard(_data: bytes) -> None:
    pass


class Reader:
    """Decides which of the server's messages the client gets."""

    def __init__(self) -> None:
        self.wants_whole_rows = False

    def read_rows(self, data: bytes, at: int) -> int:
        """Pass the rows from `at` on, and return where they end; `at` itself drops the first."""
        raise NotImplementedError

    def read(self, tag: int, data: bytes, at: int, end: int) -> bool:
        """Whether to pass this message. `end` is past the data's end if it is too long to show."""
        raise NotImplementedError


class Outbox:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.write = write
        self.boundary = 0  # in the data being fed: where the reader's own messages would go
        self._data = _NOTHING
        self._unsent = 0
        self._rest = 0  # bytes still to come of a message that streams
        self._rest_passes = True
        self._pieces: list[bytes] = []
        self._missing = 0  # bytes still to come before `_pieces` can be read
        self._deferred = _NOTHING

    def say(self, message: bytes) -> None:
        """Add a message of the proxy's own, at the next boundary between the server's."""
        if self.is_passing_part():
            self._deferred += message
        else:
            self.send_up_to(self.boundary)
            self.write(message)

    def is_between_messages(self) -> bool:
        return self._rest == 0 and self._missing == 0

    def is_passing_part(self) -> bool:
        """Whether the client has had the start of a message, and not its end."""
        return self._rest > 0 and self._rest_passes

    def close(self) -> None:
        """Send nothing more."""
        self.write = discard

    def feed(self, data: bytes, reader: Reader) -> None:
        if self._missing:
            self._pieces.append(data)
            self._missing = max(0, self._missing - len(data))
            if self._missing:
                return
            data = b"".join(self._pieces)
            self._pieces = []
        self._data = data
        self._unsent = self.boundary = 0
        size = len(data)
        at = self._continue_streaming(size) if self._rest else 0
        while at < size:
            if size - at < HEADER:
                self._await(at, at + HEADER)
                return
            tag = data[at]
            end = at + 1 + int32_at(data, at + 1)
            self.boundary = at
            if (tag in (DATA_ROW, COPY_DATA)) and not reader.wants_whole_rows:
                if at + HEADER + 2 > size and end > size:  # the column count is needed too
                    self._await(at, min(end, at + HEADER + 2))
                    return
                after = reader.read_rows(data, at)
                passes = after != at
                end = max(end, after)
            elif end > size and end - at <= MAX_WHOLE:
                self._await(at, end)
                return
            else:
                passes = reader.read(tag, data, at, end)
            if not passes:
                self.send_up_to(at)
                self._unsent = end
            self._rest_passes = passes
            at = end
        self._rest = at - size
        self.send_up_to(size)
        self._data = _NOTHING
        self.boundary = 0

    def _continue_streaming(self, size: int) -> int:
        at, self._rest = self._rest, 0
        if not self._rest_passes:
            self._unsent = at
        elif at <= size and self._deferred:
            self.send_up_to(at)
            self.write(self._deferred)
            self._deferred = _NOTHING
        return at

    def _await(self, at: int, end: int) -> None:
        self.send_up_to(at)
        self._pieces = [self._data[at:]]
        self._missing = end - len(self._data)
        self._data = _NOTHING
        self.boundary = 0

    def send_up_to(self, end: int) -> None:
        """Of the data being fed. A reader may call this for a message that it is about to pass."""
        if end > self._unsent:
            whole = self._unsent == 0 and end == len(self._data)
            self.write(self._data if whole else self._data[self._unsent : end])
            self._unsent = end
