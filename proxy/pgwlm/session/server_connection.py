"""A backend that can pass between clients, and a client that can hold one."""

from typing import Final

from pgwlm.session.link import ServerSocket
from pgwlm.session.request import Prepared
from pgwlm.wlm.query import Client

NO_NAMES: Final[frozenset[str]] = frozenset()


class Contents:
    """What a client has left on a backend."""

    def __init__(self, application_name: str, parameters: dict[str, str]) -> None:
        self.application_name = application_name  # the one that RESET brings back there
        self.parameters = parameters  # as the backend last reported them; replaced on any change
        self.settings: dict[str, str] = {}
        self.statements: dict[bytes, Prepared] = {}
        self.names = NO_NAMES  # custom parameters, whose existence no reset undoes
        self.has_begun = False  # a transaction that has run nothing
        self.traces: object = None  # stands for what a client may have left, such as its lastval

    def define(self, names: frozenset[str]) -> None:
        if names and names != self.names:
            self.names |= names


class Keeper:
    """A pool, as its backends see it."""

    def close(self, connection: "ServerConnection") -> None:
        raise NotImplementedError

    def remove(self, connection: "ServerConnection") -> None:
        raise NotImplementedError


class ServerConnection:
    """One backend of the primary. It passes what happens on its socket to its holder."""

    def __init__(self, socket: ServerSocket, application_name: str) -> None:
        self.socket = socket
        self.pid = socket.pid
        self.contents = Contents(application_name, socket.parameters)
        self.holder: Tenant | None = None
        self.pool: Keeper | None = None
        self.is_warm = False  # it has run long work, so its caches are filled

    def pass_to(self, holder: "Tenant | None") -> None:
        self.holder = holder

    def listen(self) -> None:
        self.socket.attach(self._receive, self._set_writable, self._lost)

    def _receive(self, data: bytes) -> None:
        if self.holder is not None:
            self.holder.receive(data)
        elif self.pool is not None:  # a free backend speaks only to say that it is ending
            self.pool.close(self)

    def _set_writable(self, writable: bool) -> None:
        if self.holder is not None:
            self.holder.set_writable(writable)

    def _lost(self) -> None:
        holder = self.holder
        if self.pool is not None:
            self.pool.remove(self)
        if holder is not None:
            holder.lost()


class Tenant:
    """A client, as its pool sees it."""

    def __init__(self, client: Client, login: str) -> None:
        self.client = client
        self.login = login
        self.connection: ServerConnection | None = None
        self.names = NO_NAMES  # the custom parameters that it has set, or is about to
        self.foreign = NO_NAMES  # those that only its backend has, so it must read no setting there
        self.may_read_settings = True  # in what it last claimed a backend for
        self.wants = 0  # the kind of work that it last claimed a backend for
        self.pinned_by = ""  # why it can't leave its backend

    def receive(self, data: bytes) -> None:
        raise NotImplementedError

    def set_writable(self, writable: bool) -> None:
        raise NotImplementedError

    def lost(self) -> None:
        raise NotImplementedError

    def can_move(self) -> bool:
        raise NotImplementedError

    def can_open(self) -> bool:
        """Whether the proxy can log in as this client again by itself."""
        raise NotImplementedError

    def move_in(self, connection: ServerConnection) -> None:
        raise NotImplementedError

    def move_out(self) -> None:
        raise NotImplementedError

    def wake(self) -> None:
        raise NotImplementedError

    def wake_within(self, seconds: float) -> None:
        raise NotImplementedError
