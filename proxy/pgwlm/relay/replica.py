"""Opening a replica as the client, for concurrency scaling."""

import asyncio
import logging
import time
from functools import lru_cache

from pgwlm.policy.errors import ConfigError
from pgwlm.relay.backend import Backend, log_in
from pgwlm.relay.credentials import Credentials
from pgwlm.relay.refusal import Refusal
from pgwlm.relay.upstream import Upstream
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


async def open_replica(url: str, startup: Startup, credentials: Credentials) -> Backend | None:
    upstream = replica_at(url)
    try:
        async with asyncio.timeout(LOGIN_TIMEOUT):
            return await log_in(upstream, startup, credentials.authenticate)
    except (Refusal, TimeoutError) as error:
        if time.monotonic() >= _logged_at.get(url, -_LOG_INTERVAL) + _LOG_INTERVAL:
            _logged_at[url] = time.monotonic()
            reason = str(error) or "no answer in time"
            log.warning("cannot use replica %s:%d: %s", upstream.host, upstream.port, reason)
        return None
