"""What the server says of backends that others wait for, clients of the proxy or not."""

from collections.abc import Mapping
from typing import Final

from pgwlm.control.channel import Channel
from pgwlm.sql.encoding import python_codec
from pgwlm.wlm.cause import Holder

_MOST: Final = 64
_PREPARED: Final = 0  # the pid that the server gives for a prepared transaction

# As bytes, because the text is in the encoding of its own database. A backend that the role may
# not look at has no type.
_HOLDERS: Final = """
    SELECT pid, coalesce(usename, ''), coalesce(nullif(application_name, ''),
                                                nullif(backend_type, 'client backend'), ''),
           CASE WHEN wait_event_type = 'Lock' THEN 'blocked'
                WHEN state = 'active' THEN 'running' ELSE coalesce(state, 'unknown') END,
           textsend(CASE WHEN backend_type IS NULL THEN '' ELSE query END),
           coalesce(pg_encoding_to_char(encoding), 'UTF8')
    FROM pg_stat_activity LEFT JOIN pg_database ON pg_database.oid = datid
    WHERE pid = ANY ($1::int[])"""


async def read_holders(
    channel: Channel,
    waiters: list[int],
    blockers: Mapping[int, tuple[int, ...]],
    heads: Mapping[int, list[int]],
) -> list[Holder]:
    """The heads of the waiters' chains, and whoever is next in front of each waiter."""
    wanted = [pid for waiter in waiters for pid in heads[waiter]]
    wanted += [blockers[waiter][0] for waiter in waiters]
    pids = list(dict.fromkeys(wanted))[:_MOST]
    rows = await channel.fetch_if_able(_HOLDERS, pids) if pids else []
    seen = {
        pid: Holder(pid, user, application, state, text or b"", python_codec(encoding))
        for pid, user, application, state, text, encoding in rows or ()
    }
    return [
        seen.get(pid)
        or Holder(pid, "", "", "prepared" if pid == _PREPARED else "unknown", b"", "utf-8")
        for pid in pids
    ]
