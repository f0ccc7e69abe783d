"""No query id is used twice."""

from pgwlm.sql.classify import classify
from pgwlm.wlm.query import Query
from pgwlm.wlm.query_ids import QueryIds
from tests.unit.virtual_server import VirtualServer


def numbered(ids, count):
    client = VirtualServer('[[queue]]\nname = "q"').connect()
    queries = [Query(client, classify(b"SELECT 1"), b"", 0.0) for _ in range(count)]
    for query in queries:
        ids.number(query)
    return queries


def test_ids_that_ran_into_another_proxy_s_range_are_replaced():
    ids = QueryIds()
    ids.take_range(1, 3)
    queries = numbered(ids, 4)
    assert not ids.has_reserved(0)
    ids.take_range(10, 20)
    assert [ids.for_storing(query).id for query in queries] == [1, 2, 10, 11]
    ids.forget_ranges()
    assert not ids.has_reserved(0)


def test_the_clock_serves_only_while_no_range_does():
    ids = QueryIds()
    ids.take_range(5, 10)
    ids.do_without(4)
    (early,) = numbered(ids, 1)
    ids.do_without(4)
    (late,) = numbered(ids, 1)
    assert early.id == 5 and 10**15 < late.id < 2**53
    ids.take_range(10, 20)
    assert ids.for_storing(late).id == 6
