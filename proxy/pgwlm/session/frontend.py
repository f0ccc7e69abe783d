"""The client's side: what the proxy itself says to it, flow control, and whether it is there."""

from typing import Final

from pgwlm.session.waiting import Step, Waker
from pgwlm.wire import messages
from pgwlm.wire.outbox import Outbox
from pgwlm.wlm.query import Verdict
from pgwlm.wlm.queues.rule_set import NEVER

MAX_BUFFERED: Final = 2 << 20  # more than the longest message that is read whole
PATIENCE: Final = 1.0  # a client that waits longer than this before it leaves has given up
RESET_SECONDS: Final = 0.05  # for a dead peer's reset to come back


class Frontend:
    def __init__(self, waker: Waker, server_version: str) -> None:
        self.own_outbox = Outbox(waker.link.write_client)  # for its own backend's replies
        self.outbox = self.own_outbox  # that of the backend which is answering it
        self.reading = True
        self.at_eof = False  # it will send no more, but may still be listening
        self.gone = False
        self.left_at = NEVER  # if it proves to be gone
        self.heard_at = waker.clock()
        self.full_since = NEVER  # it takes replies more slowly than they come
        self._waker = waker
        self._server_version = server_version
        self._probe_due = 0.0
        self._has_finished = False  # so all that is left to read is in the kernel's buffer

    def write(self, data: bytes) -> None:
        self.own_outbox.write(data)

    def listen_to(self, outbox: Outbox) -> None:
        self.outbox = outbox

    def tell(self, verdict: Verdict, severity: str, encoding: str) -> None:
        code, text, detail, hint = verdict.sqlstate, verdict.message, verdict.detail, verdict.hint
        error = messages.error_response(
            code, text, detail, hint, severity, encoding, verdict.routine
        )
        self.outbox.say(error)

    def heard(self, now: float) -> None:
        self.heard_at = now

    def set_writable(self, writable: bool) -> None:
        self.full_since = NEVER if writable else self._waker.clock()

    def regulate(self, buffered: int, server_accepts: bool) -> None:
        reading = buffered <= MAX_BUFFERED and (server_accepts or buffered == 0)
        reading = reading or self._has_finished
        if reading != self.reading and not self.at_eof:
            self.reading = reading
            self.heard_at = self._waker.clock()  # a pause is not the client's doing
            self._waker.link.read_client(reading)

    def look_for_end(self) -> bool:
        """While it is not being read."""
        if self._waker.link.client_has_finished():
            self._has_finished = True
            self._waker.soon()
        return self._has_finished

    def input_ended(self) -> None:
        if not self.at_eof:
            self.at_eof = True
            self.left_at = self._waker.clock()

    def close(self) -> None:
        """It has gone, or is to hear no more."""
        self.input_ended()
        self.gone = True
        self.full_since = NEVER
        self.own_outbox.close()

    def gave_up_on(self, sent_at: float) -> bool:
        return self.gone and self.left_at > sent_at + PATIENCE

    def look(self) -> None:
        """End-of-file may mean only that it has shut its sending side, or may be stuck behind
        unread data. A write draws a reset if it has gone, and this one is harmless if it hasn't."""
        now = self._waker.clock()
        if self.gone or self._waker.link.client_has_left():
            self.close()
        elif now >= self._probe_due:
            if self._probe_due or not self.at_eof:
                self.left_at = now
            self._probe_due = now + PATIENCE
            status = f"server_version\0{self._server_version}\0"
            self.outbox.say(messages.message(b"S", status.encode()))

    def catch_up(self) -> Step[None]:
        """Until all that it has done so far is known, since leaving may be the last of it."""
        while not self.at_eof and (
            self._waker.link.client_has_input() if self.reading else self.look_for_end()
        ):
            yield 0.001
        if (self.at_eof or not self.reading) and not self.gone:
            self._probe_due = min(self._probe_due, self._waker.clock())
            self.look()
            yield from self._waker.sleep(RESET_SECONDS)
            self.look()
