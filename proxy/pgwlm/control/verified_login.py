"""`channel_binding=require` and `require_auth`, which asyncpg does not have.

The relay's own login code meets those demands on a first connection. asyncpg's connection then
accepts only the certificate that the first one saw, and so reaches the same server.
"""

import os

from pgwlm.policy.errors import ConfigError
from pgwlm.policy.url import Options
from pgwlm.relay.backend import Backend, log_in
from pgwlm.relay.credentials import Credentials, channel_binding
from pgwlm.relay.upstream import Upstream
from pgwlm.wire import authentication
from pgwlm.wire.messages import TERMINATE_MESSAGE
from pgwlm.wire.startup import Startup

_METHODS = {
    authentication.OK: "none",
    authentication.CLEARTEXT: "password",
    authentication.MD5: "md5",
    authentication.SASL: "scram-sha-256",
}


def is_wanted(server: Options) -> bool:
    return server.get("channel_binding") == "require" or "require_auth" in server


async def verified_certificate(server: Options, upstream: Upstream, password: str) -> bytes | None:
    """None on a connection without TLS. Raises ConfigError or Refusal."""
    user, database = os.fsencode(server["user"]), os.fsencode(server["dbname"])

    async def authenticate(backend: Backend, request: bytes) -> None:
        _check(server, backend, request)
        await Credentials(user, os.fsencode(password)).authenticate(backend, request)

    startup = Startup(3 << 16, [(b"user", user), (b"database", database)])
    backend = await log_in(upstream, startup, authenticate)
    certificate = backend.certificate
    backend.channel.write(TERMINATE_MESSAGE)
    backend.channel.close()
    return certificate


def _check(server: Options, backend: Backend, request: bytes) -> None:
    if server.get("channel_binding") == "require" and not channel_binding(backend, request):
        raise ConfigError("channel_binding=require needs TLS and SCRAM, which the server lacks")
    if listed := server.get("require_auth"):
        method = _METHODS.get(request[:4], "another method")
        if (method in listed.replace("!", "").split(",")) == listed.startswith("!"):
            raise ConfigError(f"require_auth={listed} forbids the server's method, {method}")
        if backend.certificate is None and backend.channel.host is not None:
            raise ConfigError("require_auth needs TLS or a unix socket")
