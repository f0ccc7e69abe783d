"""Who is at the head of each chain of lock waits."""

from collections.abc import Iterable

from pgwlm.wlm.query import Query


def victims_by_holder(live: Iterable[Query]) -> dict[int, list[Query]]:
    """Blocked statements, under the pid that they wait for in the end. Most victims first."""
    blocked = {query.client.pid: query for query in live if query.run.blocked_by}
    heads: dict[int, int] = {}
    victims: dict[int, list[Query]] = {}
    for pid, query in blocked.items():
        chain: dict[int, None] = {}
        while pid in blocked and pid not in heads and pid not in chain:  # a deadlock is a ring
            chain[pid] = None
            pid = blocked[pid].run.blocked_by[0]
        head = heads.get(pid, pid)
        heads.update(dict.fromkeys(chain, head))
        victims.setdefault(head, []).append(query)
    return dict(sorted(victims.items(), key=lambda entry: -len(entry[1])))
