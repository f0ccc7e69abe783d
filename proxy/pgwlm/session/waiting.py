"""The one way to wait: a generator that is resumed whenever something happens to its session.

It yields the most seconds that may pass until then, or EVENT, and checks its own condition again.
"""

from collections.abc import Callable, Generator
from typing import Final, TypeVar

from pgwlm.session.link import Link
from pgwlm.wlm.queues.rule_set import NEVER

EVENT: Final = 0.0

T = TypeVar("T")
Step = Generator[float, None, T]


class Woken:
    """The sessions that are to proceed once the event in hand has been dealt with."""

    def __init__(self) -> None:
        self._wakers: list[Waker] = []
        self._will_run = False

    def add(self, waker: "Waker") -> None:
        self._wakers.append(waker)
        if not self._will_run:
            waker.link.call_later(0, self.run)

    def expect(self) -> bool:
        """Whether the caller is to `run` them after its event, and not a turn of the loop later."""
        was_expected, self._will_run = self._will_run, True
        return not was_expected

    def run(self) -> None:
        self._will_run = True
        for waker in self._wakers:  # grows as they wake others
            try:
                waker.ring()
            except Exception as error:
                waker.link.fail(error)
        self._wakers.clear()
        self._will_run = False


class Waker:
    def __init__(
        self, link: Link, woken: Woken, clock: Callable[[], float], proceed: Callable[[], None]
    ) -> None:
        self.link = link
        self.woken = woken
        self.clock = clock
        self.proceed = proceed  # only for events that the relay reports on the session's own stack
        self._is_soon = False
        self._due = NEVER

    def soon(self) -> None:
        """Never at once, so that one session's fault cannot come out of another's call."""
        if not self._is_soon:
            self._is_soon = True
            self.woken.add(self)

    def resume(self, step: Step[None]) -> bool:
        """Returns whether the step still waits."""
        seconds = next(step, None)
        if seconds:
            self.within(seconds)
        return seconds is not None

    def within(self, seconds: float) -> None:
        due = self.clock() + seconds
        if due < self._due:
            self._due = due
            self.link.call_later(seconds, lambda: self._ring(due))

    def sleep(self, seconds: float) -> Step[None]:
        until = self.clock() + seconds
        while (left := until - self.clock()) > 0:
            yield max(left, 0.001)

    def until_called(self, start: Callable[[Callable[[], None]], None]) -> Step[None]:
        """For work outside the session, which `start` begins and gives a callback."""
        done: list[bool] = []

        def finished() -> None:
            done.append(True)
            self.soon()

        start(finished)
        while not done:
            yield EVENT

    def ring(self) -> None:
        self._is_soon = False
        self.proceed()

    def _ring(self, due: float) -> None:
        if due == self._due:
            self._due = NEVER
            self.proceed()
