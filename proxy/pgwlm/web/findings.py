"""What an operator should know first, in sentences, the most pressing at the top."""

from collections.abc import Iterator
from typing import Any, Final

from pgwlm.policy.durations import duration

Json = dict[str, Any]

NOTICEABLE_WAIT: Final = 0.1  # a busy queue always has someone waiting for a moment
NOTICEABLE_LOAD: Final = 0.5  # statements running, on average
NOTICEABLE_RUN: Final = 2.0
MAX_QUEUES: Final = 4
OTHER_PROCESS: Final = "clients of another pgwlm process"  # in a fleet, or left from a restart


def findings(state: Json) -> list[Json]:
    found = [*_trouble(state), *_load(state), *_waits(state), *_backends(state["pool"])]
    return [{"level": level, "text": text} for level, text in found]


def user_name(load: Json) -> str:
    return f"{load['user']} (user {load['end_user']})" if load["end_user"] else str(load["user"])


def alarms(state: Json) -> list[str]:
    """What is wrong with the proxy itself. The console keeps these in view."""
    found = []
    if not state["server_reachable"]:
        found.append("PostgreSQL can't be reached. The proxy keeps trying, and its log says why.")
    elif not state["control_connected"]:
        found.append(
            "PostgreSQL refuses the control connection, so locks, CPU and disk are not being"
            " measured. The proxy's log says why."
        )
    if not state["accepting"]:
        found.append("The proxy is shutting down and takes no new clients.")
    if state["refused_reload"]:
        found.append("A reload was refused, so an older configuration is in force.")
    return found


def _trouble(state: Json) -> Iterator[tuple[str, str]]:
    yield from (("bad", text) for text in state["alarms"])
    for blocker in state["blockers"]:
        victims = f"{counted(blocker['blocking'], 'statement')} in {', '.join(blocker['queues'])}"
        yield "bad", f"{backend_name(blocker)} holds a lock that blocks {victims}."
    for queue in state["queues"]:
        if queue["paused"]:
            waiting = counted(queue["waiting"], "statement")
            yield "bad", f"{queue['name']} is paused, with {waiting} waiting."
    if waiting := state["pool"]["waiting"]:
        pinned = counted(state["pool"]["pinned"], "backend")
        yield (
            "warn",
            f"The pool is full: {counted(waiting, 'client')} waiting, and {pinned} pinned.",
        )
    if (refused := state["refused_reload"]) and refused["error"]:
        ago = duration(max(1, round(state["time"] - refused["time"])))
        yield "warn", f"The reload was refused {ago} ago: {refused['error']}"


def _backends(pool: Json) -> Iterator[tuple[str, str]]:
    if not (pool["free"] or pool["pinned"] or pool["waiting"] or pool["handovers"]):
        return
    reasons = ", ".join(f"{count} by {reason}" for reason, count in pool["pinned_by"].items())
    yield (
        "warn" if pool["waiting"] and pool["pinned"] > pool["in_use"] else "info",
        f"Clients share backends: {pool['in_use']} in use, {pool['free']} free, "
        f"{pool['pinned']} pinned{f' ({reasons})' if reasons else ''}. "
        f"{counted(pool['waiting'], 'client')} waiting for one; "
        f"{pool['wait_seconds']:.1f} s waited so far.",
    )


def _load(state: Json) -> Iterator[tuple[str, str]]:
    for top in state["load"][:1]:
        if top["average_running"] >= NOTICEABLE_LOAD:
            yield (
                "info",
                f"{user_name(top)} is using the server most: "
                f"{top['share']:.0%} of recent run time, in {', '.join(top['queues'])}.",
            )
    longest = state["longest_running"]
    if longest and longest["execution_time"] >= NOTICEABLE_RUN:
        yield (
            "info",
            f"The longest-running statement is {longest['user']}'s (pid {longest['pid']}): "
            f"{duration(longest['execution_time'])}, in {longest['queue']}.",
        )


def _waits(state: Json) -> Iterator[tuple[str, str]]:
    full = [
        queue
        for queue in state["queues"]
        if queue["would_wait"] or (queue["oldest_wait"] >= NOTICEABLE_WAIT and not queue["paused"])
    ]
    for queue in full[:MAX_QUEUES]:
        if queue["observe"]:
            text = (
                f"{queue['name']} is only observed: "
                f"{counted(queue['would_wait'], 'statement')} now running would have waited."
            )
        else:
            text = (
                f"{queue['name']} has {counted(queue['waiting'], 'statement')} waiting, "
                f"for up to {duration(queue['oldest_wait'])}"
            )
            holders = [f"{user} ({count})" for user, count in queue["held_by"].items()]
            if queue["held_elsewhere"]:
                holders.append(f"{OTHER_PROCESS} ({queue['held_elsewhere']})")
            text += f", behind {', '.join(holders)}." if holders else "."
        yield "warn", text

    own = [queue for queue in state["queues"] if not queue["builtin"]]
    stuck = {name for blocker in state["blockers"] for name in blocker["queues"]}
    stuck |= {queue["name"] for queue in own if queue in full or queue["paused"]}
    clear = [queue["name"] for queue in own if queue["name"] not in stuck]
    if not state["server_reachable"]:
        return  # queues are empty because nobody can connect
    if len(clear) == len(own) and not full:
        yield "ok", "No queue has a backlog."
    elif 0 < len(clear) <= MAX_QUEUES:
        yield "ok", f"No backlog in {' or '.join(clear)}."


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def backend_name(holder: Json) -> str:
    if holder["state"] == "prepared":
        return "a prepared transaction (see pg_prepared_xacts)"
    way = "connected directly" if holder["direct"] else None
    facts = (holder.get("application_name"), f"pid {holder['pid']}", holder["state"], way)
    return f"{holder['user'] or 'a backend'} ({', '.join(filter(None, facts))})"
