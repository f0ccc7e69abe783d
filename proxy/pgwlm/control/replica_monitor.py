"""Samples the statements that run on replicas, so that every rule holds there too."""

import asyncio
from collections.abc import Callable
from functools import partial

from pgwlm.control.channel import Channel
from pgwlm.control.facts import find_access, read_facts
from pgwlm.control.reconnect import reconnecting
from pgwlm.control.sampler import FAST_INTERVAL, Sampler
from pgwlm.control.sources import dead_rules, metric_sources
from pgwlm.policy.url import format_url, parse_url, place, servers
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.scaling import Replica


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
        sampler.cores = facts.cores(manager.settings.cores, None)
        sources = metric_sources(sampler.access)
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


def _control_url(replica_url: str, upstream_url: str) -> str:
    """A replica has the primary's roles, so its URL may leave out the role and the database."""
    replica, upstream = parse_url(replica_url), parse_url(upstream_url)
    login = ("user", "password", "passfile", "password_file", "password_command")
    shared = ("dbname",) if "user" in replica else ("dbname", *login)
    inherited = {name: upstream[name] for name in shared if name in upstream}
    return format_url(inherited | replica | {"target_session_attrs": ""})
