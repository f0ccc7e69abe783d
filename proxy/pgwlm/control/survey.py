"""One look at a server, to tell how a policy would fare there."""

from contextlib import suppress
from dataclasses import dataclass

import asyncpg

from pgwlm.control.channel import Channel
from pgwlm.control.facts import Facts, find_access, read_facts
from pgwlm.control.host import SHORT_OF_MEMORY, Host
from pgwlm.control.roles import RoleWatcher
from pgwlm.control.sources import dead_rules, metric_sources
from pgwlm.control.store.changes import read_changes
from pgwlm.control.store.harm import neighbours
from pgwlm.policy.model import Policy
from pgwlm.wlm.queues.changes import Change, Changes
from pgwlm.wlm.queues.selectors import Names


@dataclass(frozen=True, slots=True)
class Survey:
    server_version: int
    cores: int
    cores_source: str
    sources: dict[str, str]
    problems: list[str]
    warnings: list[str]
    changes: Changes
    policy: Policy  # with the stored service classes


async def survey(
    url: str, policy: Policy, cores: int | None = None, fleet: str | None = None
) -> Survey:
    channel = await Channel.open(url)
    try:
        facts = await read_facts(channel)
        access = await find_access(channel, facts)
        host = await access.processes.read_host(channel) if access.processes else Host()
        roles = await RoleWatcher(facts.version).changes(channel) or {}
        harms = (await neighbours(channel.fetch)).harms()
        stored: list[Change] = []
        with suppress(asyncpg.UndefinedTableError, asyncpg.InsufficientPrivilegeError):
            stored = await read_changes(channel.fetch, fleet)
    finally:
        channel.close()
    sources, changes = metric_sources(access), Changes()
    changes.take_stored(stored)
    whole = changes.lay_over(policy)
    warnings = [each for each in whole.warnings if each not in policy.warnings]
    warnings += [changes.current[key].summary() + changes.caveat(key) for key in changes.problems]
    warnings += missing_privileges(facts) + dead_rules(whole, sources, guards=False)
    warnings += [SHORT_OF_MEMORY] if host.memory_pressure else []
    return Survey(
        facts.version,
        *facts.size(cores, host.cores),
        sources,
        dead_rules(policy, sources, guards=True),
        harms + warnings + missing_groups(whole, frozenset(roles)),
        changes,
        whole,
    )


def missing_privileges(facts: Facts) -> list[str]:
    needs = [
        (facts.sees_activity, "pg_monitor", "pgwlm can't measure statements' CPU time or locks"),
        (facts.may_signal, "pg_signal_backend", "a backend that ignores a cancel can't be ended"),
    ]
    return [
        f"the control role (the one in --upstream) lacks {role}, so {loss}. As an administrator,"
        f" GRANT {role} to it."
        for held, role, loss in needs
        if not held
    ]


def missing_groups(policy: Policy, roles: frozenset[str]) -> list[str]:
    warnings = [
        f'superuser_queue_roles: "{name}" matches no role on this server.'
        for name in policy.superuser_queue_roles
        if Names((name,), True).first_of(roles) is None
    ]
    for queue in policy.queues:
        wanted = [("restrict_to", name, True) for name in queue.restrict_to]
        for each in queue.selectors:
            wanted += [("user_group", name, each.wild_card) for name in each.user_group]
            wanted += [("user_role", name, each.wild_card) for name in each.user_role]
        warnings += [
            f'queue "{queue.name}": {key} "{name}" matches no role on this server.'
            for key, name, wild_card in dict.fromkeys(wanted)
            if Names((name,), wild_card).first_of(roles) is None
        ]
    return warnings
