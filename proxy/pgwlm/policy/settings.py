"""How the proxy itself runs: everything in the configuration that is not a queue."""

from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Literal, NamedTuple

Network = IPv4Network | IPv6Network
HistoryText = Literal["normalized", "full", "none"]


class Address(NamedTuple):
    host: str
    port: int

    def netloc(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


_DEFAULT_LISTEN = Address("127.0.0.1", 5439)
_DEFAULT_HTTP = Address("127.0.0.1", 9439)


@dataclass(frozen=True, slots=True)
class Settings:
    """Times are seconds and sizes are bytes."""

    upstream: str = field(default="", repr=False)
    listen: Address = _DEFAULT_LISTEN
    http: Address = _DEFAULT_HTTP
    http_token: str | None = field(default=None, repr=False)
    password_file: Path | None = None  # these two also travel inside `upstream`
    password_command: str | None = field(default=None, repr=False)

    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_from: tuple[Network, ...] = ()
    allow_superuser_from: tuple[Network, ...] = ()
    allow_passwordless_from: tuple[Network, ...] = ()
    allow_plaintext_from: tuple[Network, ...] = ()
    proxy_protocol_from: tuple[Network, ...] = ()
    login_timeout: float = 60.0
    max_connections: int | None = None
    reserved_connections: int = 5
    pool_mode: Literal["auto", "transaction", "session"] = "auto"
    pool_size: int | None = None

    memory: int | None = None
    cores: int | None = None
    observe: bool = False
    cpu_priority: bool | None = None  # None: wherever it can work
    memory_guard: bool = True
    relieve_after: float = 1.0  # 0 for never
    sample_interval: float = 0.5
    wait_notice_after: float = 5.0  # 0 for never
    cancel_grace: float = 3.0
    drain_timeout: float = 25.0
    restart_timeout: float = 3600.0
    history_days: float = 7.0
    history_text: HistoryText = "normalized"

    webhook: str | None = field(default=None, repr=False)
    timezone: str | None = None  # of schedules; None for the host's

    fleet: str | None = None
    replica: tuple[str, ...] = field(default=(), repr=False)
    cache_memory: int = 64 << 20

    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
