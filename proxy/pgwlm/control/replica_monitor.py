"""Samples the statements that run on replicas, so that every rule holds there too."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

from pgwlm.control.channel import Channel
from pgwlm.control.connect import FAILURES
from pgwlm.control.facts import find_access, read_facts
from pgwlm.control.reconnect import reconnecting
from pgwlm.control.sampler import FAST_INTERVAL, Sampler
from pgwlm.control.sources import dead_rules, metric_sources
from pgwlm.policy.url import format_url, parse_url, place, servers
from pgwlm.wlm.admission.scaling import Replica
from pgwlm.wlm.manager import WorkloadManager

log = logging.getLogger(__name__)

_WRITTEN: Final = "SELECT pg_current_wal_insert_lsn(), system_identifier FROM pg_control_system()"
_REPLAYED: Final = "SELECT pg_last_wal_replay_lsn(), system_identifier FROM pg_control_system()"


async def watch_replicas(manager: WorkloadManager) -> None:
    """Runs until cancelled, and follows reloads."""
    watching: dict[Replica, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            for replica in watching.keys() - manager.scaling.replicas:
                watching.pop(replica).cancel()
            for replica in manager.scaling.replicas:
                if replica not in watching:
                    watching[replica] = tasks.create_task(_keep_watching(manager, replica))
            await asyncio.sleep(1.0)


async def _keep_watching(manager: WorkloadManager, replica: Replica) -> None:
    where = place(servers(replica.url)[0])
    await reconnecting(
        partial(_watch, manager, replica),
        lambda cause: f"no control connection to replica {where}: {cause}",
    )


async def _watch(manager: WorkloadManager, replica: Replica, connected: Callable[[], None]) -> None:
    channel = await Channel.open(_control_url(replica.url, manager.settings.upstream))
    try:
        sampler = Sampler(manager, lambda _client: True, replica.url)
        facts = await read_facts(channel)
        sampler.access = await find_access(channel, facts)
        sampler.cores = facts.size(manager.settings.cores, None).cores
        sources = metric_sources(sampler.access)
        if obstacle := await _obstacle(channel, manager.settings.upstream):
            log.warning(
                "replica %s will take no statements, because %s. pgwlm needs the WAL positions of a"
                " primary and its streaming replica to keep reads current. Remove --replica.",
                *(place(servers(replica.url)[0]), obstacle),
            )
        connected()
        checked = None
        while True:
            if checked is not manager.policy:
                checked = manager.policy
                replica.sampled = not dead_rules(checked, sources, guards=True)
            await sampler.sample_if_due(channel, manager.settings.sample_interval)
            sampler.forget_ended()
            await asyncio.sleep(2 * FAST_INTERVAL)
    finally:
        replica.sampled = False
        channel.close()


async def _obstacle(replica: Channel, upstream_url: str) -> str:
    """Sessions make the same comparison for each statement, and just stay on the primary."""
    replayed = await replica.fetch_if_able(_REPLAYED)
    if not replayed or replayed[0][0] is None:
        return "it reports no WAL position, as on Aurora or on a server that is no standby"
    with suppress(*FAILURES):  # the monitor says so
        primary = await Channel.open(upstream_url)
        try:
            written = await primary.fetch_if_able(_WRITTEN)
        finally:
            primary.close()
        if not written:
            return "the upstream reports no WAL position, as on Aurora or on a standby"
        if written[0][1] != replayed[0][1]:
            return "it is a copy of another server than the upstream"
    return ""


def _control_url(replica_url: str, upstream_url: str) -> str:
    """A replica has the primary's roles, so its URL may leave out the role and the database."""
    replica, upstream = parse_url(replica_url), parse_url(upstream_url)
    login = ("user", "password", "passfile", "password_file", "password_command")
    shared = ("dbname",) if "user" in replica else ("dbname", *login)
    inherited = {name: upstream[name] for name in shared if name in upstream}
    return format_url(inherited | replica | {"target_session_attrs": ""})
