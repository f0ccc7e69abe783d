"""How the proxies of a fleet divide one queue's slots.

Every proxy works out the same division from what all have published, and then moves only its own
part. A slot passes by being given up on one side and taken on the other.
"""

from typing import NamedTuple


class Share(NamedTuple):
    """One proxy's standing in one queue."""

    limit: int  # by its own policy
    held: int
    want: int  # the most that it could have used lately
    need: int  # its claim: what its first waiter lacks, once that has waited for a while
    rank: float  # of the claim; the lowest goes first
    taken_at: float  # when it last took a slot; among equals, the earliest has the next turn
    stays: bool  # it is not draining, so it keeps idle slots for statements to come


def common_limit(shares: list[Share]) -> int:
    return min([share.limit for share in shares])


def unleased(shares: list[Share]) -> int:
    """Negative after a resize, a rejoin or an admission over the limit."""
    return common_limit(shares) - sum([share.held for share in shares])


def owed(before: list[Share], after: list[Share], rank: float, free: int) -> int:
    """Slots to give up before a waiter of this rank may start. The fleet's order breaks ties."""
    ahead = sum([share.need for share in before if share.rank <= rank])
    ahead += sum([share.need for share in after if share.rank < rank])
    return max(0, ahead - free) if ahead else 0


def allowance(shares: list[Share], at: int, in_use: int, rank: float) -> int:
    """How many slots the proxy at this index is to have. `rank` is its first waiter's."""
    mine, free = shares[at], unleased(shares)
    if free < 0:
        return max(0, mine.held + free)
    held = _with_free_slots_taken(shares, free)
    if held[at] > mine.held:
        return held[at]
    others = [(share, held[index]) for index, share in enumerate(shares) if index != at]
    even = common_limit(shares) // max(1, len([share for share in shares if share.stays]))
    hunger = sum([max(0, share.want - has) for share, has in others])
    below_even = sum([max(0, even - has) for share, has in others if share.stays])
    spare = mine.held - mine.want
    gifts = [
        0,
        min(spare, hunger) if mine.stays else spare,
        min(spare, mine.held - even, below_even),
        min(mine.held - in_use, owed(shares[:at], shares[at + 1 :], rank, free)),
    ]
    if not mine.need:  # brief statements never come to a claim, so busy proxies level out
        gifts += [min((mine.held - has) // 2, share.want - has) for share, has in others]
    return mine.held - max(gifts)


def _with_free_slots_taken(shares: list[Share], free: int) -> list[int]:
    """Claims come first, then demand, and the rest is spread for statements to come."""
    held = [share.held for share in shares]
    for _, index in sorted([(share.rank, index) for index, share in enumerate(shares)]):
        taken = min(free, shares[index].need)
        held[index] += taken
        free -= taken
    free = _level_up(shares, held, [share.want for share in shares], free)
    _level_up(shares, held, [share.limit if share.stays else 0 for share in shares], free)
    return held


def _level_up(shares: list[Share], held: list[int], goals: list[int], free: int) -> int:
    """Raise the lowest towards their goals. Returns what is left."""
    while free:
        short = [
            (has, shares[index].taken_at, index)
            for index, has in enumerate(held)
            if has < goals[index]
        ]
        if not short:
            break
        has, _, index = min(short)
        step = min(goals[index] - has, max(1, free // (2 * len(short))))
        held[index] += step
        free -= step
    return free
