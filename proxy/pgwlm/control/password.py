"""The control role's password. It is looked up for each connection, since a token expires."""

import logging
import os
import re
import signal
import stat
import subprocess
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Final

from pgwlm.policy.errors import ConfigError
from pgwlm.policy.url import Options

log = logging.getLogger(__name__)

COMMAND_SECONDS: Final = 10.0
_REUSE_SECONDS: Final = 5.0  # or an outage would have the command run several times a second
_FIELD: Final = r"((?:\\.|[^\\:])*)"
_PASSFILE_LINE: Final = re.compile(":".join([_FIELD] * 5))

_outputs: dict[tuple[str, ...], tuple[float, bytes]] = {}


def find_password(server: Options) -> str:
    """Empty if there is none. It blocks, and raises ConfigError."""
    if command := server.get("password_command"):
        return _first_line(_run(command, server), "password_command")
    if path := server.get("password_file"):
        try:
            return _first_line(Path(path).read_bytes(), f"password_file {path}")
        except OSError as error:
            raise ConfigError(f"password_file {path} can't be read: {error.strerror}") from None
    return server.get("password") or _from_passfile(server)


def _run(command: str, server: Options) -> bytes:
    asked_for = {"PGHOST": server["host"], "PGPORT": server["port"], "PGUSER": server["user"]}
    key = (command, *asked_for.values())
    if key in _outputs and time.monotonic() < _outputs[key][0]:
        return _outputs[key][1]
    with subprocess.Popen(
        command,
        shell=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | asked_for,
        start_new_session=True,  # so that what the shell starts can be killed with it
    ) as shell:
        try:
            output, errors = shell.communicate(timeout=COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(shell.pid, signal.SIGKILL)
            raise ConfigError(f"password_command took more than {COMMAND_SECONDS:g} s") from None
    if shell.returncode:
        said = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise ConfigError(f"password_command ended with status {shell.returncode}: {said}")
    _outputs[key] = (time.monotonic() + _REUSE_SECONDS, output)
    return output


def _first_line(data: bytes, source: str) -> str:
    if line := _lines(data)[0]:
        return line
    raise ConfigError(f"{source} gave no password on its first line")


def _lines(data: bytes) -> list[str]:
    return re.split(r"\r?\n", data.decode("utf-8-sig", "surrogateescape"))


def _from_passfile(server: Options) -> str:
    """libpq's ~/.pgpass."""
    path = Path(server.get("passfile") or os.path.expanduser("~/.pgpass"))
    try:
        if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            _warn_of_access(path)
            return ""
        lines = _lines(path.read_bytes())
    except OSError:
        return ""
    host = server["host"]
    hosts = (host, "localhost") if not host or host.startswith("/") else (host,)
    wanted = [hosts, [server["port"]], [server["dbname"]], [server["user"]]]
    for match in filter(None, map(_PASSFILE_LINE.match, lines)):
        *fields, password = (re.sub(r"\\(.)", r"\1", field) for field in match.groups())
        if all(field in ("*", *names) for field, names in zip(fields, wanted, strict=True)):
            return password
    return ""


@cache
def _warn_of_access(path: Path) -> None:
    log.warning("%s is ignored, because others may open it. Run: chmod 600 %s", path, path)
