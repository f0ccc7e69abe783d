"""The ways in which a login ends without a session."""

import os
import re
import socket

from pgwlm.wire.messages import TOO_MANY_CONNECTIONS, error_fields, error_response, message

CANNOT_CONNECT_NOW = "57P03"
INVALID_AUTHORIZATION = "28000"

_OWN_LIMITS = ("InitializeSessionUserId", "CheckMyDatabase")  # check a role's or a database's limit
_ERRNO = re.compile(r"\[Errno (\d+)\]")


class Refusal(Exception):
    """`reason` is one of a few fixed words, fit for a metric's label."""

    def __init__(self, reason: str, sqlstate: str, text: str, hint: str = "") -> None:
        super().__init__(f"{text}. {hint}" if hint else text)
        self.reason = reason
        self.sqlstate = sqlstate
        self.response = error_response(sqlstate, text, hint=hint, severity="FATAL")


class ServerRefusal(Refusal):
    """The server's own error, which reaches the client unchanged."""

    def __init__(self, body: bytes) -> None:
        fields = {
            code: value.decode(errors="replace") for code, value in error_fields(body).items()
        }
        super().__init__("server", fields.get("C", ""), fields.get("M", ""))
        self.response = message(b"E", body)
        self.is_full = self.sqlstate == TOO_MANY_CONNECTIONS and fields.get("R") not in _OWN_LIMITS


def network_cause(failure: BaseException) -> str:
    """In the system's few words, without the numbers and tuples that Python puts around them."""
    if isinstance(failure, socket.gaierror):
        return "the host's name could not be looked up"
    # Where a name has several addresses, their errors are only in the text.
    if number := _ERRNO.search(str(failure)):
        return os.strerror(int(number[1])).lower()
    return str(failure) or "no answer in time"


def unreachable(place: str, cause: Exception) -> Refusal:
    return Refusal(
        "unreachable",
        CANNOT_CONNECT_NOW,
        f"pgwlm cannot reach the PostgreSQL server at {place}: {network_cause(cause)}",
        "Try again shortly. If it lasts, check that the server is running, and that pgwlm's "
        "upstream setting has its host and port.",
    )


def unsuitable(place: str, target: str) -> Refusal:
    kind = "primary" if target == "standby" else "standby"
    return Refusal(
        "unreachable",
        CANNOT_CONNECT_NOW,
        f"the PostgreSQL server at {place} is a {kind}, and pgwlm's upstream setting asks for "
        f"target_session_attrs={target}",
        "Try again shortly, since pgwlm moves to another listed host if one will do. If it lasts, "
        "see what pgwlm's log says about the other hosts.",
    )


def shutting_down() -> Refusal:
    return Refusal("shutting_down", CANNOT_CONNECT_NOW, "pgwlm is shutting down")
