"""Where clients' connections go, and how they are encrypted on the way.

Only the address and the checks on the server are taken from the URL. Its role, password and
client certificate belong to the control connection and are never read here.
"""

import asyncio
import math
import os
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pgwlm.policy.errors import ConfigError
from pgwlm.policy.url import Options, place, servers
from pgwlm.relay.addresses import look_up, try_each
from pgwlm.relay.certificate import ALPN
from pgwlm.relay.channel import Channel
from pgwlm.wire.messages import ProtocolError
from pgwlm.wire.startup import SSL_REQUEST

CONNECT_TIMEOUT = 10.0

# For each sslmode, whether each attempt in turn uses TLS.
_ATTEMPTS = {
    "disable": (False,),
    "allow": (False, True),
    "prefer": (True, False),
    "require": (True,),
    "verify-ca": (True,),
    "verify-full": (True,),
}
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_TLS_VERSIONS = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}
_VERIFY_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME
_SOCKET_DIRECTORIES = ("/run/postgresql", "/var/run/postgresql", "/tmp")


@dataclass(slots=True)
class Findings:
    """What logins have shown about a server."""

    gives_real_pids: bool = False
    unreachable_at: float = -math.inf
    unsuitable_at: float = -math.inf  # it was not of the kind that was asked for


@dataclass(frozen=True, slots=True)
class Upstream:
    host: str  # a name, an address, a socket's directory, or empty for this machine's default
    port: int
    attempts: tuple[bool, ...]
    context: ssl.SSLContext | None = None
    direct_tls: bool = False
    address: str = ""  # libpq's hostaddr: then `host` is only the name in the certificate
    connect_timeout: float = 0.0  # 0 for the caller's default
    target: str = ""  # target_session_attrs
    socket_options: tuple[tuple[int, int, int], ...] = ()
    findings: Findings = field(default_factory=Findings, compare=False)

    @classmethod
    def from_url(cls, url: str, environ: Mapping[str, str] = os.environ) -> "Upstream":
        """Raises ConfigError, whose text never holds the URL's password."""
        try:
            server, *others = servers(url, environ)
            if others:
                raise ConfigError("it names several hosts; give one URL for each")
            return cls.from_options(server)
        except ConfigError as error:
            raise ConfigError(f"upstream: {error}") from None

    @classmethod
    def from_options(cls, server: Options) -> "Upstream":
        host, system_roots = server["host"], server.get("sslrootcert") == "system"
        mode = server.get("sslmode", "verify-full" if system_roots else "prefer")
        if host.startswith("/"):
            mode = "disable"
        direct = mode != "disable" and server.get("sslnegotiation") == "direct"
        if system_roots and mode not in ("disable", "verify-full"):
            raise ConfigError("sslrootcert=system needs sslmode=verify-full.")
        if direct and not all(_ATTEMPTS[mode]):
            raise ConfigError("sslnegotiation=direct needs sslmode=require or stricter.")
        return cls(
            host,
            int(server["port"]),
            _ATTEMPTS[mode],
            None if mode == "disable" else _tls_context(mode, server),
            direct,
            server["hostaddr"],
            max(0, int(server.get("connect_timeout", 0))),
            server["target_session_attrs"],
            _socket_options(server),
        )

    @property
    def requires_tls(self) -> bool:
        return all(self.attempts)

    @property
    def place(self) -> str:
        return place({"host": self.host, "hostaddr": self.address, "port": str(self.port)})

    def suits(self, parameters: Mapping[str, str]) -> bool:
        """Whether a server that says this at login is of the kind that was asked for.

        Only recovery counts, since a client's own role may well be read-only on a primary.
        """
        if parameters.get("in_hot_standby") == "on":
            return self.target not in ("primary", "read-write")
        return self.target != "standby"

    async def connect(self, tls: bool, address: str | None = None) -> Channel:
        """A socket ready for a startup packet; to `address`, if the name is not to be looked up.

        It lacks the TLS that was asked for only where the server declines and sslmode permits.
        """
        host, seconds = self.host or self.default_host(), self.connect_timeout or CONNECT_TIMEOUT
        name = host if host.startswith("/") else address or self.address or host
        return await try_each(await look_up(name, seconds), partial(self._dial, host, tls), seconds)

    async def _dial(self, host: str, tls: bool, address: str) -> Channel:
        loop = asyncio.get_running_loop()
        if address.startswith("/"):
            return (await loop.create_unix_connection(Channel, self._socket_path(address)))[1]
        _, channel = await loop.create_connection(Channel, address, self.port)
        try:
            for option in self.socket_options:
                channel.transport.get_extra_info("socket").setsockopt(*option)
            if tls and self.context and await self._agrees_to_tls(channel):
                await channel.start_tls(self.context, host)
        except BaseException:
            channel.abort()
            raise
        return channel

    async def _agrees_to_tls(self, channel: Channel) -> bool:
        if self.direct_tls:
            return True
        channel.write(SSL_REQUEST)
        answer = await channel.read(1)
        if answer not in (b"S", b"N"):
            raise ProtocolError("the server gave no valid answer to the SSL request")
        if answer == b"N" and self.requires_tls:
            raise ConnectionError("the server does not support TLS, which sslmode requires")
        return answer == b"S"

    def _socket_path(self, directory: str) -> str:
        return f"{directory}/.s.PGSQL.{self.port}"

    def default_host(self) -> str:
        found = (each for each in _SOCKET_DIRECTORIES if os.path.exists(self._socket_path(each)))
        return next(found, "localhost")


class _ClientContext(ssl.SSLContext):
    """Names the server itself, because asyncpg would name whatever address it dialled."""

    server_name = ""

    def wrap_bio(self, incoming: Any, outgoing: Any, *_: Any, **__: Any) -> ssl.SSLObject:
        return super().wrap_bio(incoming, outgoing, server_hostname=self.server_name)


def pinned_context(host: str, certificate: bytes) -> ssl.SSLContext:
    """Trusts this one certificate, whoever signed it and whatever its dates."""
    context = _client_context(host)
    context.load_verify_locations(cadata=certificate)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN | _VERIFY_NO_CHECK_TIME
    return context


def _client_context(host: str) -> ssl.SSLContext:
    context = _ClientContext(ssl.PROTOCOL_TLS_CLIENT)
    context.server_name = host or "localhost"
    context.check_hostname = False
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols([ALPN])
    return context


def _socket_options(server: Options) -> tuple[tuple[int, int, int], ...]:
    """Each is tried out, since only the kernel knows its range."""
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(server.get("keepalives") != "0"))]
    for name, constant in _TCP_OPTIONS.items():
        if (value := int(server.get(name, 0))) > 0 and hasattr(socket, constant):
            options.append((socket.IPPROTO_TCP, getattr(socket, constant), value))
            with socket.socket() as trial:
                try:
                    trial.setsockopt(*options[-1])
                except OSError:
                    raise ConfigError(f"this system refuses {name}={value}; lower it") from None
    return tuple(options)


def _tls_context(mode: str, options: Options) -> ssl.SSLContext:
    context = _client_context(options["host"])
    context.check_hostname = mode == "verify-full"
    if version := _TLS_VERSIONS.get(options.get("ssl_min_protocol_version", "")):
        context.minimum_version = version
    if version := _TLS_VERSIONS.get(options.get("ssl_max_protocol_version", "")):
        context.maximum_version = version
    home = Path(os.path.expanduser("~/.postgresql"))
    roots = options.get("sslrootcert", str(home / "root.crt"))
    revoked = options.get("sslcrl", str(home / "root.crl"))
    try:
        if roots == "system":
            context.load_default_certs()
        elif mode.startswith("verify") or os.path.exists(roots):  # as libpq: any mode uses them
            context.load_verify_locations(roots)
            if "sslcrldir" in options:
                context.load_verify_locations(capath=options["sslcrldir"])
                context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
            if "sslcrl" in options or os.path.exists(revoked):
                context.load_verify_locations(revoked)
                context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        else:
            context.verify_mode = ssl.CERT_NONE
    except OSError as error:
        if context.cert_store_stats()["x509"]:
            raise ConfigError(
                f"cannot load {revoked}: {error}. Point sslcrl at a PEM revocation list."
            ) from error
        raise ConfigError(
            f"cannot load {roots}: {error}. Point sslrootcert at the PEM certificate of "
            "the server's authority, or use sslrootcert=system."
        ) from error
    return context
