"""Answering a server's password request on a client's behalf.

The SCRAM exchange (RFC 5802) is spelt out here because scramp's client can't start from stored
keys, and refuses passwords and iteration counts that PostgreSQL accepts.
"""

import asyncio
import hashlib
import hmac
import re
import secrets
from base64 import b64decode, b64encode

from scramp.core import CBindData  # type: ignore[import-untyped]
from scramp.utils import ScramException, saslprep, xor  # type: ignore[import-untyped]

from pgwlm.relay.backend import Backend
from pgwlm.relay.refusal import INVALID_AUTHORIZATION, Refusal
from pgwlm.wire import authentication
from pgwlm.wire.messages import message

_SERVER_FIRST = re.compile(
    rb"r=([^,]+),s=((?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?),i=([1-9]\d{0,6})"
)


class Credentials:
    """One client's secret, in memory only.

    After a SCRAM or MD5 login only the derived keys remain. They open a physical replica too,
    since it holds the same verifier.
    """

    def __init__(self, user: bytes, password: bytes) -> None:
        self._user = user
        self._password: bytes | None = password
        self._md5: bytes | None = None
        self._salted: dict[tuple[bytes, int], bytes] = {}

    async def authenticate(self, backend: Backend, request: bytes) -> None:
        """Answer `request` and those that follow it. Raises Refusal."""
        if request == authentication.OK:
            return
        if authentication.SCRAM in authentication.mechanisms(request):
            await self._scram(backend, request)
        elif request[:4] == authentication.MD5:
            self._md5 = self._md5 or _md5(self._take_password() + self._user)
            backend.channel.write(message(b"p", b"md5" + _md5(self._md5 + request[4:]) + b"\0"))
        elif request == authentication.CLEARTEXT and self._password is not None:
            backend.channel.write(message(b"p", self._password + b"\0"))
        else:
            raise _failure("the server asks for another kind of credentials")
        if await backend.next_request() != authentication.OK:
            raise _failure("the server asks for more than a password")

    async def _scram(self, backend: Backend, request: bytes) -> None:
        binding = channel_binding(backend, request)
        mechanism = authentication.SCRAM_PLUS if binding else authentication.SCRAM
        header = b"p=tls-server-end-point,," if binding else b"n,,"
        nonce = b64encode(secrets.token_bytes(18))
        first = b"n=,r=" + nonce  # the server takes the name from the startup packet
        backend.channel.write(authentication.sasl_initial_response(mechanism, header + first))

        reply = await backend.next_request()
        challenge = _SERVER_FIRST.fullmatch(reply, 4)
        if not (
            reply[:4] == authentication.SASL_CONTINUE
            and challenge
            and challenge[1].startswith(nonce)
        ):
            raise _failure("the server's SCRAM challenge is not valid")
        salted = await self._salted_password(b64decode(challenge[2]), int(challenge[3]))
        final = b"c=" + b64encode(header + binding) + b",r=" + challenge[1]
        transcript = b",".join((first, challenge[0], final))
        client_key = _sign(salted, b"Client Key")
        proof = xor(client_key, _sign(hashlib.sha256(client_key).digest(), transcript))
        backend.channel.write(message(b"p", final + b",p=" + b64encode(proof)))

        signature = b64encode(_sign(_sign(salted, b"Server Key"), transcript))
        expected = authentication.SASL_FINAL + b"v=" + signature
        if not hmac.compare_digest(await backend.next_request(), expected):
            raise _failure("the server did not prove that it knows the password")

    async def _salted_password(self, salt: bytes, iterations: int) -> bytes:
        if (salt, iterations) not in self._salted:
            password = self._take_password()
            self._salted[salt, iterations] = await asyncio.to_thread(
                lambda: hashlib.pbkdf2_hmac("sha256", _normalized(password), salt, iterations)
            )
        return self._salted[salt, iterations]

    def _take_password(self) -> bytes:
        password, self._password = self._password, None
        if password is None:
            raise _failure("the password on this server is not the one the client logged in with")
        return password


def scram_verifier(password: bytes) -> str:
    """What the server stores for a password."""
    salt, iterations = secrets.token_bytes(16), 4096
    salted = hashlib.pbkdf2_hmac("sha256", _normalized(password), salt, iterations)
    stored_key = hashlib.sha256(_sign(salted, b"Client Key")).digest()
    parts = [b64encode(each).decode() for each in (salt, stored_key, _sign(salted, b"Server Key"))]
    return "SCRAM-SHA-256${}:{}${}:{}".format(iterations, *parts)


def channel_binding(backend: Backend, request: bytes) -> bytes:
    """The hash of the server's certificate; empty where SCRAM can't be bound to one."""
    certificate = backend.certificate
    if not certificate or authentication.SCRAM_PLUS not in authentication.mechanisms(request):
        return b""
    try:
        return bytes(CBindData.from_der(certificate))
    except ScramException:
        return b""


def _normalized(password: bytes) -> bytes:
    """Like the server, take as it is a password that SASLprep rejects."""
    try:
        return saslprep(password.decode()).encode() or password
    except (UnicodeError, ScramException):
        return password


def _sign(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data).hexdigest().encode()


def _failure(cause: str) -> Refusal:
    return Refusal("authentication", INVALID_AUTHORIZATION, f"pgwlm could not log in: {cause}")
