"""A logged-in server connection, as a session uses it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from pgwlm.relay.backend import Backend
from pgwlm.relay.oversight import Oversight
from pgwlm.wire.messages import TERMINATE_MESSAGE

OVERSIGHT_TIMEOUT = 3.0
GOODBYE_TIMEOUT = 2.0


class Host(Protocol):
    """What a connection needs of the listener."""

    @property
    def oversight(self) -> Oversight: ...

    @property
    def places(self) -> set[str]: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...

    def count_backend(self, backend: Backend) -> None: ...


def report(where: str, error: Exception) -> None:
    asyncio.get_running_loop().call_exception_handler({"message": where, "exception": error})


class BackendSocket:
    """Implements `ServerSocket`."""

    def __init__(self, backend: Backend, host: Host) -> None:
        self.pid, self.parameters = backend.pid, backend.parameters
        channel = self._channel = backend.channel
        # A side that has ended already refuses `send` before the session can be told.
        self.write = channel.write if channel.ended else channel.send
        self.set_reading = channel.set_reading
        self.shut = channel.shut
        self.drop = channel.abort
        self.cancel_landed = backend.cancel_landed
        self._backend = backend
        self._host = host

    def attach(
        self,
        receive: Callable[[bytes], None],
        writable: Callable[[bool], None],
        closed: Callable[[], None],
    ) -> None:
        self._channel.on_end = lambda _error: self._tell(closed)
        self._channel.on_writable = partial(self._tell, writable)
        if unread := self._channel.hand_over(receive):
            receive(unread)
        if self._channel.ended:
            closed()

    def close(self) -> None:
        """The server closes first, so its connection is known to be free when this one has gone."""
        channel = self._channel
        channel.set_reading(True)
        channel.write(TERMINATE_MESSAGE)
        timer = asyncio.get_running_loop().call_later(GOODBYE_TIMEOUT, channel.abort)
        channel.gone.add_done_callback(lambda _: timer.cancel())

    def cancel(self, is_own: bool, settled: Callable[[], None]) -> None:
        async def wanted() -> bool:
            return not (is_own and await self._ask(self._host.oversight.awaits_standby))

        async def cancel() -> None:
            if await self._cancel_in_sql(wanted) or await self._backend.cancel(wanted, is_own):
                self._tell(settled)
            else:  # it could still hit whatever this backend runs next
                self.drop()

        self._host.spawn(cancel())

    def terminate(self, tried: Callable[[bool], None]) -> None:
        async def terminate() -> None:
            spared = await self._ask(self._host.oversight.awaits_standby)
            # Once the backend has gone, its pid may be another's.
            if not spared and not self._channel.ended:
                await self._ask(self._host.oversight.terminate)
            self._tell(tried, spared)

        self._host.spawn(terminate())

    async def _cancel_in_sql(self, wanted: Callable[[], Awaitable[bool]]) -> bool:
        """Behind a gateway, only this way says when the cancel has landed. True if that is all."""
        if not (self._backend.is_behind_gateway and self._is_watched()):
            return False
        if not await wanted() or self._channel.ended:
            return True
        # With no time limit but the control connection's own: one that was sent may yet land.
        return await self._host.oversight.cancel(self.pid)

    def _is_watched(self) -> bool:
        backend, host = self._backend, self._host
        is_at_address = backend.upstream.place in host.places
        return is_at_address and host.oversight.watches(backend.server)

    def _tell(self, event: Callable[..., None], *arguments: object) -> None:
        """A fault in the session that has this backend costs the backend, and so that session."""
        try:
            event(*arguments)
        except Exception as error:
            report(f"in the session of backend {self.pid}", error)
            self.drop()

    async def _ask(self, question: Callable[[int], Coroutine[Any, Any, bool]]) -> bool:
        """False where the control connection is slow, or watches another server."""
        if not self._is_watched():
            return False
        try:
            return await asyncio.wait_for(question(self.pid), OVERSIGHT_TIMEOUT)
        except TimeoutError:
            return False
