"""Joins and leaves fleets as the settings say. With no fleet and no restart, nothing runs."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Final

from pgwlm.control.connect import FAILURES
from pgwlm.control.fleet.board import Board, BoardCoordinator
from pgwlm.control.fleet.coordinator import Coordinator, NotInstalledError, open_checked
from pgwlm.control.fleet.member import Join, Member
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.settings import Settings
from pgwlm.relay.listener import Listener
from pgwlm.session.shared import Shared
from pgwlm.wire.startup import CancelRequest

_WAIT_SECONDS: Final = 2.0  # for a server that may be down, at a start, a reload or an exit


class Membership:
    def __init__(self, shared: Shared, listener: Listener) -> None:
        self.member: Member | None = None
        self._place: tuple[str, str] | Board | None = None  # where the members meet
        self._shared = shared
        self._listener = listener
        self._running: asyncio.Task[None] | None = None
        listener.on_unknown_cancel = self._forward_cancel

    async def check(self, settings: Settings) -> None:
        """Raises ConfigError if the server is there and can't coordinate the fleet to be joined."""
        if settings.fleet is None or self._place == (settings.upstream, settings.fleet):
            return
        try:
            with suppress(*FAILURES):
                (await asyncio.wait_for(open_checked(settings.upstream), _WAIT_SECONDS)).terminate()
        except NotInstalledError as error:
            raise ConfigError(str(error)) from None

    async def follow(self, settings: Settings, board: Board | None) -> None:
        """The `board` of a restart is used only where no fleet unites its processes anyway."""
        place = (settings.upstream, settings.fleet) if settings.fleet else board
        if place == self._place:
            return
        old, self._place = self.member, place
        await self.leave()
        self.member = None
        if place is not None:
            join: Join = (
                partial(BoardCoordinator.open, place)
                if isinstance(place, Board)
                else partial(Coordinator.open, *place)
            )
            self.member = Member(join, settings.fleet, self._shared, self._listener)
            self._running = asyncio.create_task(self.member.run())
            with suppress(TimeoutError):
                await asyncio.wait_for(self.member.contacted.wait(), _WAIT_SECONDS)
        elif old is not None:
            old.fleet.disband(time.monotonic())

    def reconnect(self) -> None:
        """The same address may lead to another server now."""
        if self.member is not None and self.member.fleet_name:
            self.member.reconnect()

    async def leave(self) -> None:
        """Hand every slot back. If that takes too long, the leases expire by themselves."""
        running, self._running = self._running, None
        if self.member is not None and running is not None:
            self.member.leave()
            with suppress(TimeoutError):
                await asyncio.wait_for(running, _WAIT_SECONDS)

    async def _forward_cancel(self, request: CancelRequest) -> None:
        if self.member is not None and self.member.connected:
            await self.member.cancels.forward(request)
