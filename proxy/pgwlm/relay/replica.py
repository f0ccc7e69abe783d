"""Logging in as a client without its help: on a replica, or for one more backend."""

import asyncio
import logging
import time
from functools import lru_cache

from pgwlm.policy.errors import ConfigError
from pgwlm.relay.backend import Backend, log_in
from pgwlm.relay.credentials import Credentials
from pgwlm.relay.refusal import INVALID_AUTHORIZATION, Refusal
from pgwlm.relay.upstream import Upstream
from pgwlm.wire import authentication
from pgwlm.wire.startup import Startup

log = logging.getLogger(__name__)

LOGIN_TIMEOUT = 5.0
_LOG_INTERVAL = 30.0
_logged_at: dict[str, float] = {}


@lru_cache(maxsize=64)
def replica_at(url: str) -> Upstream:
    try:
        return Upstream.from_url(url)
    except ConfigError as error:
        raise ConfigError(str(error).replace("upstream", "replica")) from None


async def open_again(
    upstream: Upstream, startup: Startup, credentials: Credentials | None
) -> Backend | None:
    """Without `credentials`, for a login that needed none."""
    authenticate = _expect_no_question if credentials is None else credentials.authenticate
    place = upstream.place
    try:
        async with asyncio.timeout(LOGIN_TIMEOUT):
            return await log_in(upstream, startup, authenticate)
    except (Refusal, TimeoutError) as error:
        if time.monotonic() >= _logged_at.get(place, -_LOG_INTERVAL) + _LOG_INTERVAL:
            _logged_at[place] = time.monotonic()
            reason = str(error) or "no answer in time"
            log.warning(
                "cannot log in to %s for a client: %s. Check that its pg_hba.conf lets clients in"
                " from pgwlm's host, and that it has connections to spare.",
                *(place, reason.removesuffix(".")),
            )
        return None


async def _expect_no_question(_backend: Backend, request: bytes) -> None:
    if request != authentication.OK:
        raise Refusal("authentication", INVALID_AUTHORIZATION, "the server now asks for a password")
