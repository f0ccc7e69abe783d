"""What the server is, and what it lets the control role see."""

from dataclasses import dataclass
from typing import Final, NamedTuple

from pgwlm.control.channel import Channel
from pgwlm.control.probe import AS_MONITOR, AS_SUPERUSER, BY_FUNCTION, Probe
from pgwlm.session.steps.labels import SERVER

# The probe counts only if a superuser owns it: anyone else's code would run as the control role.
_FACTS: Final = f"""
    SELECT {SERVER}::text, pg_is_in_recovery(),
           current_setting('server_version_num')::int,
           current_setting('max_connections')::int
               - current_setting('superuser_reserved_connections')::int
               - coalesce(current_setting('reserved_connections', true)::int, 0),
           current_setting('synchronous_standby_names') <> '',
           current_setting('max_parallel_workers')::int,
           coalesce(current_setting('io_method', true), 'sync'),
           current_setting('is_superuser')::bool,
           pg_has_role('pg_read_all_stats', 'USAGE'),
           pg_has_role('pg_monitor', 'USAGE'),
           pg_has_role('pg_signal_backend', 'USAGE'),
           (SELECT count(*) = 3 AND bool_and(
                       prosecdef AND (SELECT rolsuper FROM pg_roles WHERE oid = proowner)
                       AND has_function_privilege(oid, 'EXECUTE')
                       AND has_schema_privilege(pronamespace, 'USAGE'))
            FROM pg_proc
            WHERE proname IN ('probe_processes', 'probe_temp_files', 'probe_host')
              AND pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'wlm'))"""


class Size(NamedTuple):
    cores: int
    source: str


class Facts(NamedTuple):
    server: str  # tells one from another
    standby: bool
    version: int
    connection_room: int
    synchronous_standbys: bool
    max_parallel_workers: int
    io_method: str
    superuser: bool
    sees_activity: bool
    lists_temp_files: bool
    may_signal: bool
    has_probe: bool

    def size(self, stated: int | None, seen: int | None, timed: int | None = None) -> Size:
        if stated:
            return Size(stated, "set by --cores")
        if seen:
            return Size(seen, "read from the server's /proc")
        if timed:
            return Size(timed, "measured by timing the server under load")
        guess = "guessed from max_parallel_workers, until the server can be timed under load"
        return Size(max(1, self.max_parallel_workers), guess)


@dataclass(frozen=True, slots=True)
class Access:
    """Which readings work."""

    activity: bool = False
    processes: Probe | None = None
    reads: bool = False  # a backend's own counters show what it reads
    temp_files: Probe | None = None


async def identify(url: str) -> str:
    """The server that the URL leads to, as `Facts.server`. Raises one of FAILURES."""
    channel = await Channel.open(url)
    try:
        return (await read_facts(channel)).server
    finally:
        channel.close()


async def read_facts(channel: Channel) -> Facts:
    return Facts(*(await channel.fetch(_FACTS))[0])


async def find_access(channel: Channel, facts: Facts) -> Access:
    """Tries each way in, because a privilege says nothing of whether the server has a /proc."""
    if not facts.sees_activity:
        return Access()
    probes = [AS_SUPERUSER] if facts.superuser else [BY_FUNCTION] if facts.has_probe else []
    own = (await probes[0].read_processes(channel, [channel.pid])) if probes else {}
    if facts.lists_temp_files:
        probes.append(AS_MONITOR)
    temp_files = None
    for probe in probes:
        if await probe.read_temp_files(channel) is not None:
            temp_files = probe
            break
    # With any other io_method, I/O workers or the kernel's ring do the reading.
    reads = facts.io_method == "sync" and any(each.read is not None for each in own.values())
    return Access(True, probes[0] if own else None, reads, temp_files)
