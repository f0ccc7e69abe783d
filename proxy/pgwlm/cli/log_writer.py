"""Writes the log to a pipe, socket or terminal without ever waiting for its reader."""

import logging
import os
import select
import threading
from collections import deque
from contextlib import suppress

MAX_PENDING_BYTES = 1 << 20
EXIT_SECONDS = 2.0  # how long the last lines wait for a reader


class LogWriter(logging.Handler):
    """A thread does the writing. When the reader falls behind, the oldest lines are dropped."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped = 0
        self._descriptor = descriptor
        self._pending: deque[bytes] = deque()
        self._pending_bytes = 0
        self._reported = 0
        self._writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="pgwlm-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)
        except Exception:  # as in every handler: a faulty log call must not fail its caller
            self.handleError(record)
            return
        with self._changed:
            while self._pending and self._pending_bytes + len(line) > MAX_PENDING_BYTES:
                self._pending_bytes -= len(self._pending.popleft())
                self.dropped += 1
            self._pending.append(line)
            self._pending_bytes += len(line)
            self._changed.notify_all()

    def flush(self) -> None:
        """The logging module calls this at exit."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._pending or self._writing), EXIT_SECONDS)

    def _line(self, record: logging.LogRecord) -> bytes:
        return (self.format(record) + "\n").encode(errors="backslashreplace")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._pending)
                self._writing = True
                lines = self._take()
                gap, self._reported = self.dropped - self._reported, self.dropped
            if gap:
                text = f"dropped {gap} log lines, because nothing was reading standard error"
                record = logging.LogRecord(__name__, logging.WARNING, "", 0, text, None, None)
                self._write(self._line(record))
            self._write(lines)

    def _take(self) -> bytes:
        """Whole lines, as many as a pipe takes in one piece, since two processes may share it."""
        lines = self._pending.popleft()
        while self._pending and len(lines) + len(self._pending[0]) <= select.PIPE_BUF:
            lines += self._pending.popleft()
        self._pending_bytes -= len(lines)
        return lines

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # the reader has gone, so there is nobody to tell
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
