"""A client's side of the login: encryption, the startup packet, and proving who it is."""

import time
from contextlib import suppress

from pgwlm.relay import proxy_protocol
from pgwlm.relay.access import Visitor, needs_password
from pgwlm.relay.backend import Backend, log_in
from pgwlm.relay.certificate import ALPN, Certificate
from pgwlm.relay.channel import Channel
from pgwlm.relay.credentials import Credentials
from pgwlm.relay.refusal import INVALID_AUTHORIZATION, Refusal, unsuitable
from pgwlm.relay.upstream import Upstream
from pgwlm.wire import authentication
from pgwlm.wire.messages import ProtocolError, message
from pgwlm.wire.redshift_driver import (
    greeting_for_driver,
    is_redshift_driver,
    request_for_driver,
    startup_for_server,
)
from pgwlm.wire.startup import (
    GSSENC_REQUEST,
    SSL_REQUEST,
    TLS_HANDSHAKE,
    CancelRequest,
    Startup,
    packet_length,
    parse_packet,
)

# The client chose the search path, so every name is qualified.
_IS_SUPERUSER = (
    b"SELECT rolsuper FROM pg_catalog.pg_roles"
    b" WHERE rolname OPERATOR(pg_catalog.=) E'%s'::pg_catalog.name"
)


class Login:
    def __init__(self, client: Channel, visitor: Visitor, certificate: Certificate | None) -> None:
        self.client = client
        self.visitor = visitor
        self.arrived_at = time.monotonic()
        self.credentials: Credentials | None = None  # only if the client gave us its password
        self.awaits_password = False
        self._certificate = certificate
        self._user = b""
        self._redshift_driver = False

    async def read_proxy_header(self) -> None:
        has_header = proxy_protocol.starts_header(await self.client.peek(4))
        source = await proxy_protocol.read_source(self.client) if has_header else None
        if has_header != self.visitor.is_balancer:
            with suppress(OSError, ProtocolError):
                await self.read_request()  # libpq shows no error that answers its SSL request
            raise ProtocolError(proxy_protocol.UNWANTED if has_header else proxy_protocol.MISSING)
        if source:
            self.visitor = self.visitor.on_behalf_of(source)

    async def read_request(self) -> Startup | CancelRequest:
        """Settle the encryption, then read what the client has come for."""
        client, certificate = self.client, self._certificate
        unasked = {SSL_REQUEST, GSSENC_REQUEST}
        if (await client.peek(1))[0] == TLS_HANDSHAKE:
            if certificate is None:
                raise ProtocolError("the client began TLS, but pgwlm has no certificate")
            await client.start_tls(certificate.context, direct=True)
            # Otherwise a browser could be led to talk to this port (RFC 7301).
            if not client.tls or client.tls.state.selected_alpn_protocol() != ALPN:
                raise ProtocolError(f'direct TLS needs the ALPN protocol "{ALPN}"')
        while True:
            packet = await client.read(packet_length(await client.peek(4)))
            if client.tls or packet not in unasked:
                request = parse_packet(packet)
                if isinstance(request, Startup) and is_redshift_driver(request):
                    self._redshift_driver = True
                    return startup_for_server(request)
                return request
            unasked.remove(packet)
            if packet == SSL_REQUEST and certificate and not client.has_input:
                client.write(b"S")
                await client.start_tls(certificate.context)
            elif client.has_input:
                raise ProtocolError("received unencrypted data after an encryption request")
            else:
                client.write(b"N")

    async def log_in(self, upstream: Upstream, startup: Startup) -> Backend:
        """Raises Refusal. On return the client lacks only its first ReadyForQuery."""
        self._user = startup.user
        self._check_encryption(server_tls=upstream.requires_tls)
        backend = await log_in(upstream, startup, self._authenticate)
        try:
            if not upstream.suits(backend.parameters):
                upstream.findings.unsuitable_at = time.monotonic()
                raise unsuitable(upstream.place, upstream.target)
            if not self.visitor.may_be_superuser:
                self.visitor.check_superuser(await _is_superuser(backend, startup))
        except BaseException:
            backend.channel.close()
            raise
        greeting = backend.take_greeting()
        self.client.write(greeting_for_driver(greeting) if self._redshift_driver else greeting)
        return backend

    def _check_encryption(self, server_tls: bool) -> None:
        self.visitor.check_encryption(client_tls=bool(self.client.tls), server_tls=server_tls)

    async def _authenticate(self, backend: Backend, request: bytes) -> None:
        self._check_encryption(server_tls=bool(backend.channel.tls))
        if request == authentication.OK:
            self.visitor.check_passwordless(backend.channel.host)
        elif needs_password(
            request,
            client_tls=bool(self.client.tls),
            same_certificate=bool(
                self._certificate and self._certificate.der == backend.certificate
            ),
            has_replicas=bool(self.visitor.settings.replica),
        ):
            self.credentials = Credentials(self._user, await self._ask_password(backend))
            await self.credentials.authenticate(backend, request)
        else:
            await self._relay(backend, request)
        # Sent now, so that libpq takes no later error as a cue to try again without TLS.
        self.client.write(backend.take_greeting())

    async def _relay(self, backend: Backend, request: bytes) -> None:
        if not self.client.tls:
            request = authentication.without_channel_binding(request)
        if self._redshift_driver:
            request = request_for_driver(request)
        while request != authentication.OK:
            if response := await self._prompt(backend, request):
                backend.channel.write(response)
            request = await backend.next_request()

    async def _ask_password(self, backend: Backend) -> bytes:
        self.awaits_password = True
        response = await self._prompt(backend, authentication.CLEARTEXT)
        self.awaits_password = False
        if response is None:
            await backend.next_request()  # raises the reason why the server gave up
            raise ProtocolError("the server did not wait for the password")
        password, terminator, rest = response[5:].partition(b"\0")
        if not terminator or rest:
            raise ProtocolError("invalid password packet size")
        if not password:
            raise Refusal("authentication", "28P01", "empty password returned by client")
        return password

    async def _prompt(self, backend: Backend, request: bytes) -> bytes | None:
        """Pass a request on. Returns the client's response, or None if the server speaks first."""
        client, server = self.client, backend.channel
        client.write(backend.take_greeting() + message(b"R", request))
        if request[:4] == authentication.SASL_FINAL:
            return None
        while not (client.has_input or client.ended):
            if server.has_input or server.ended:
                return None
            await client.wait(server)
        tag, body = await client.read_message(authentication.MAX_RESPONSE)
        if tag == b"X":
            raise ConnectionResetError
        if tag != b"p":
            raise ProtocolError(f"expected password response, got message type {tag[0]}")
        return message(tag, body)


async def _is_superuser(backend: Backend, startup: Startup) -> bool:
    if backend.parameters.get("is_superuser") == "on":
        return True
    # That parameter describes the current role, which a superuser can choose at login and drop
    # afterwards. Only the catalog knows about the login's own.
    if not startup.speaks_sql:
        return startup.may_set("role") or startup.may_set("session_authorization")
    row = await backend.ask(_IS_SUPERUSER % b"".join(b"\\x%02x" % byte for byte in startup.user))
    if not row:
        raise Refusal("superuser", INVALID_AUTHORIZATION, "pgwlm cannot find the role in pg_roles")
    return row != [b"f"]
