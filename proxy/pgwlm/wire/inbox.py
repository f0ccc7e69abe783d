"""What a client has sent and the proxy has not yet dealt with."""

from typing import Final

from pgwlm.wire.messages import BIND, HEADER, MAX_LENGTH, PARSE, SYNC, ProtocolError, int32_at

_NOTHING: Final = b""
_PEEKED_MESSAGES: Final = 500


class _Lookahead:
    """Reads chunks as if they were joined, and copies only what is asked for."""

    def __init__(self, first: bytes, later: list[bytes]) -> None:
        self._chunk = first
        self._begins = 0  # the offset of that chunk
        self._later = iter(later)

    def read(self, start: int, end: int) -> bytes:
        """Less if the chunks end first. A read may go back by one byte at most."""
        parts: list[bytes] = []
        while True:
            parts.append(self._chunk[max(0, start - self._begins) : end - self._begins])
            chunk_ends = self._begins + len(self._chunk)
            following = next(self._later, None) if chunk_ends < end else None
            if following is None:
                return b"".join(parts)
            self._chunk, self._begins = following, chunk_ends


class Inbox:
    """Messages are read in place from `data`, starting at `at`."""

    def __init__(self) -> None:
        self.data = _NOTHING
        self.at = 0
        self.rest = 0  # bytes still to come of a message that was taken before it was whole
        self._later: list[bytes] = []
        self._later_size = 0

    def add(self, chunk: bytes) -> None:
        if self.at == len(self.data) and self._later_size == 0:
            self.data = chunk
            self.at = 0
        else:
            self._later.append(chunk)
            self._later_size += len(chunk)

    def size(self) -> int:
        return len(self.data) - self.at + self._later_size

    def gather(self, wanted: int) -> bool:
        """Bring `wanted` bytes together in `data`, if they have come. This may move `at`."""
        if len(self.data) - self.at >= wanted:
            return True
        if self.size() < wanted:
            return False
        self.data = b"".join([self.data[self.at :], *self._later])
        self.at = self._later_size = 0
        self._later = []
        return True

    def message_size(self, at: int) -> int:
        """Of the message whose header is at `at`, tag included."""
        length = int32_at(self.data, at + 1)
        if length < 4 or length > MAX_LENGTH:
            raise ProtocolError("invalid message length")
        return length + 1

    def take(self, end: int) -> bytes:
        """Everything up to `end`. What lies past the end of `data` is left as `rest`."""
        data, start = self.data, self.at
        if end < len(data):
            self.at = end
            return data[start:end]
        self.rest = end - len(data)
        self.data = _NOTHING
        self.at = 0
        return data[start:] if start else data

    def peek_statements(self) -> list[bytes]:
        """The texts that are parsed and bound before the next Sync, as far as they have come."""
        ahead, size = _Lookahead(self.data, self._later), len(self.data) + self._later_size
        at = self.at + self.rest
        texts: list[bytes] = []
        for _ in range(_PEEKED_MESSAGES):
            header = ahead.read(at, at + HEADER)
            if len(header) < HEADER or header[0] == SYNC:
                break
            end = at + 1 + max(4, int32_at(header, 1))
            if header[0] == PARSE and end < size:
                body = ahead.read(at + HEADER, end + 1)  # with the next message's tag
                if body[-1] == BIND:
                    texts += body[:-1].split(b"\0", 2)[1:2]
            at = end
        return texts

    def take_rest(self) -> bytes:
        if not self.gather(1):
            return _NOTHING
        rest, self.rest = self.rest, 0
        return self.take(self.at + rest)
