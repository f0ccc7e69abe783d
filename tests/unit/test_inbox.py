"""Looking ahead in what a client has sent."""

import tracemalloc

from pgwlm.wire.inbox import Inbox
from tests.harness import wire

BIND = wire.message("B", bytes(8))


def parse(text):
    return wire.message("P", b"\0" + text + bytes(3))


def inbox_of(data, chunk_size):
    inbox = Inbox()
    for at in range(0, len(data), chunk_size):
        inbox.add(data[at : at + chunk_size])
    return inbox


def test_bound_statements_are_found_however_the_input_is_split():
    taken = wire.message("d", b"taken before it was whole")
    data = taken + parse(b"one") + BIND + parse(b"unbound") + parse(b"two") + BIND
    for ending in (wire.message("S", b"") + parse(b"later") + BIND, parse(b"last"), b"P\0"):
        for chunk_size in range(1, len(data + ending) + 1):
            inbox = inbox_of(data + ending, chunk_size)
            inbox.take(len(taken))
            assert inbox.peek_statements() == [b"one", b"two"]


def test_what_is_skipped_is_not_copied():
    large = wire.message("B", bytes(2_000_000))
    inbox = inbox_of(parse(b"one") + large + parse(b"two") + BIND, 65536)
    tracemalloc.start()
    try:
        assert inbox.peek_statements() == [b"one", b"two"]
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
