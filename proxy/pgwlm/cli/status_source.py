"""A running proxy's JSON API, for `pgwlm status`, `block` and `unblock`."""

import json
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from pgwlm.policy.load import load

TIMEOUT_SECONDS = 10


class NoAnswer(Exception):
    """Its text is the whole message."""


class StatusSource:
    def __init__(
        self,
        http: str | None,
        config: Path | None,
        environ: Mapping[str, str],
        **filters: str | None,
    ) -> None:
        address, _, token = (http or "").removeprefix("http://").partition("#token=")
        settings, _ = load(config, {"http": address.rstrip("/"), "http_token": token}, environ)
        self._address = settings.http
        self._headers = {}
        if settings.http_token:
            self._headers["Authorization"] = f"Bearer {settings.http_token}".encode()
        self._queue = filters.get("queue")
        wanted = {name: value for name, value in filters.items() if value is not None}
        self._path = f"/api/state?{urlencode(wanted)}"

    def read(self) -> dict[str, Any]:
        state = self._ask("GET", self._path, None, "queues")
        names = [queue["name"] for queue in state["queues"]]
        if self._queue not in (None, *names):
            raise NoAnswer(f'--queue: there is no "{self._queue}"; there are: {", ".join(names)}')
        return state

    def post(self, path: str, body: Mapping[str, object]) -> dict[str, Any]:
        return self._ask("POST", path, json.dumps(body, ensure_ascii=False).encode(), "done")

    def _ask(self, method: str, path: str, body: bytes | None, expected: str) -> dict[str, Any]:
        host, port = self._address
        connection = HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)
        try:
            connection.request(method, path, body, self._headers)
            response = connection.getresponse()
            answer: dict[str, Any] = json.load(response)
            if response.status != 200:
                advice = " Give it in PGWLM_HTTP_TOKEN." if response.status == 401 else ""
                raise NoAnswer(f"{answer['error']}{advice}")
            if expected not in answer:
                raise LookupError(expected)
            return answer
        except (HTTPException, ValueError, LookupError, TypeError):
            raise NoAnswer(
                f"port {port} of {host} is not pgwlm's HTTP port. Give that with --http."
            ) from None
        except OSError as error:
            raise NoAnswer(
                f"no answer from port {port} of {host}: {error.strerror or error}. "
                "Is `pgwlm serve` running? Give its HTTP address with --http."
            ) from None
        finally:
            connection.close()
