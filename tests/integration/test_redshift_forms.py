"""Redshift's looser types, unnamed subqueries and columns, and its windowed aggregates."""

import pytest

from tests.harness import wait_until

POLICY = "".join(
    f"[[queue]]\nname = '{name}'\nquery_concurrency = {slots}\n{selector}\n"
    for name, slots, selector in [
        ("7", 1, "query_group = ['a']"),
        ("b", 2, "query_group = ['b']"),
        ("c", 5, ""),
    ]
)
# (id, name, max_concurrent_queries) are (6, '7', 1), (7, 'b', 2) and (8, 'c', 5).
VIEW = "service_classes"
FLAGS = f"(SELECT id, (id > 6)::int AS flag, (id > 7)::int::bigint AS wide FROM {VIEW}) f"

REDSHIFT_SQL = {
    f"SELECT count(*) FROM (SELECT id FROM {VIEW})": [(3,)],
    f"SELECT a + b FROM (SELECT 1 a), ((SELECT 2 b) UNION (SELECT 2)) JOIN (TABLE {VIEW}) ON id = 6"
    " LEFT JOIN (VALUES (1)) ON true WHERE a > 0": [(3,)],
    f"SELECT n FROM ((SELECT max(id) n FROM (SELECT top 2 id FROM {VIEW} ORDER BY 1))"
    " CROSS JOIN (SELECT 1))": [(7,)],
    f"SELECT flag = true, false <> f.wide, flag IS NOT TRUE FROM {FLAGS} ORDER BY id": [
        (False, False, True),
        (True, False, False),
        (True, True, False),
    ],
    f"SELECT id FROM {FLAGS} WHERE flag AND NOT wide": [(7,)],
    f"SELECT id FROM {FLAGS} WHERE id BETWEEN 1 AND id AND (wide OR id = 6) ORDER BY 1": [
        (6,),
        (8,),
    ],
    f"SELECT sum(CASE WHEN flag THEN 1 END) FROM {FLAGS} HAVING count(*)": [(2,)],
    f"SELECT a.id FROM {VIEW} a JOIN {VIEW} b ON a.id = b.name": [(7,)],
    f"SELECT id FROM {VIEW} WHERE name = 7 AND trim(id) = 6 AND user >= 100": [(6,)],
    f"SELECT id FROM {VIEW}, (SELECT timestamp '2024-03-04' t, date '2024-03-04' d) x"
    " WHERE id LIKE '8%' AND t LIKE '2024-03-04 00%' AND d NOT LIKE '% %'": [(8,)],
    f"SELECT result_cache_hit = 1, is_diskbased = true FROM {VIEW},"
    " (SELECT true AS result_cache_hit, 'f'::text AS is_diskbased) x WHERE id = 6": [(True, False)],
    f"SELECT name + ': ' + id, name + name + '.', id + id + trim(name), id::varchar(9) + '1',"
    f" upper(name) + ' (' + id + ')' FROM {VIEW} WHERE name + '!' = 'b!'": [
        ("b: 7", "bb.", "14b", "71", "B (7)")
    ],
    f"SELECT listagg(DISTINCT flag, ',') WITHIN GROUP (ORDER BY id DESC), listagg(DISTINCT flag),"
    f" listagg(DISTINCT nullif(flag, flag)) FROM {FLAGS}": [("1,0", "01", None)],
    "SELECT DISTINCT listagg(DISTINCT wide, '-') WITHIN GROUP (ORDER BY -id)"
    f" OVER (PARTITION BY flag) FROM {FLAGS} ORDER BY 1": [("0",), ("1-0",)],
    "SELECT DISTINCT flag AS side, median(id) OVER (PARTITION BY side),"
    " percentile_cont(0.25) WITHIN GROUP (ORDER BY id DESC) OVER (PARTITION BY side),"
    " percentile_disc(0.5) WITHIN GROUP (ORDER BY id DESC) OVER (PARTITION BY side),"
    " percentile_cont(0.5) WITHIN GROUP (ORDER BY nullif(id, 6) ASC) OVER ()"
    f" FROM {FLAGS} ORDER BY 1": [(0, 6, 6, 6, 7.5), (1, 7.5, 7.75, 8, 7.5)],
    "SELECT datediff(day, date '2024-01-01', date_add('day', id, date '2024-01-01'))"
    f" FROM {VIEW} WHERE date_diff('h', sysdate, sysdate) = 0 ORDER BY date_diff DESC": [
        (8,),
        (7,),
        (6,),
    ],
    f"SELECT current_user_id = current_user::regrole::int FROM {VIEW} WHERE id = 6": [(True,)],
}

# Valid in PostgreSQL, and close to one of those forms. Table `own` reuses the views' column names.
POSTGRESQL_SQL = [
    "SELECT status + 1, status + '1', status + state, status = 2, id = status FROM {}, own",
    "SELECT ok = true, ok AND NOT ok, ok IS TRUE, result_cache_hit = 1 FROM {}, own WHERE ok",
    "SELECT label = email, email = label, email LIKE 'A%', pad LIKE 'a', pad = name FROM {}, own",
    "SELECT CASE id WHEN status THEN 1 WHEN 6 THEN 2 END, id BETWEEN status AND id FROM {}, own",
    "SELECT 'a' || id + 1, id + 1 || 'a', name || status + state, 1.0 + 'NaN' FROM {}, own",
    "SELECT status + state || 'a', trim(name) || id + status FROM {}, own",
    "SELECT date '2024-01-01' + interval '1 day', 'infinity' + id::float FROM {}",
    "SELECT ok IS NOT UNKNOWN AND ok, name NOT LIKE 'b' = true, id NOT IN (6) = true FROM {}, own",
    "SELECT DISTINCT ok = true a, ok AND ok b FROM {}, own GROUP BY ok = true, ok AND ok"
    " ORDER BY ok = true NULLS FIRST",
    "SELECT name = ANY (ARRAY['b']), name = ('b'), name = (SELECT 'b'), name = NULL FROM {}",
    "SELECT DISTINCT ON (id) id, extract(day FROM (SELECT date '2024-01-02')) FROM {}",
    "SELECT id IS DISTINCT FROM (SELECT 6), lower(int4range(1, 2)) + id FROM {}",
    "SELECT * FROM {}, (SELECT 1) a, ((SELECT 2) b JOIN (SELECT 3) AS c ON true)",
    "SELECT sum(id) OVER (ORDER BY id ROWS BETWEEN 1 PRECEDING AND CURRENT ROW) FROM {}",
    "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY id), count(*) FILTER (WHERE ok)"
    " FROM {}, own",
    "UPDATE own SET state = 3, ok = true FROM {} WHERE id = 6 AND ok = true RETURNING own.*",
    "INSERT INTO own (status) SELECT 2 FROM {} WHERE id = 6"
    " ON CONFLICT (status) DO UPDATE SET state = 3, ok = true RETURNING *",
]


@pytest.fixture
def alice(db, proxy):
    db.install()
    p = proxy(POLICY)
    wait_until(lambda: db.rows(f"TABLE wlm.{VIEW}"), "the store")
    return p.connect()


def test_redshifts_forms_work(alice):
    for sql, expected in REDSHIFT_SQL.items():
        assert alice.execute(sql).fetchall() == expected, sql
    unnamed = alice.execute(
        "SELECT datediff(s, sysdate, sysdate)::int, dateadd(s, 1, sysdate), len('a'), median(id),"
        f" listagg(name), charindex('a', 'b'), date_part(h, sysdate), len('a') + 1 FROM {VIEW}"
    )
    assert [column.name for column in unnamed.description] == [
        *("date_diff", "date_add", "len", "median", "listagg", "charindex", "pgdate_part"),
        "?column?",
    ]


def test_postgresqls_sql_keeps_its_meaning(db, alice):
    db.execute("""
        CREATE EXTENSION citext;
        CREATE TABLE own (status int UNIQUE, state int, ok bool, result_cache_hit int,
            label citext, email citext, pad char(3));
        INSERT INTO own VALUES (2, 3, true, 1, 'A', 'a', 'a')
    """)
    direct = db.connect()
    for sql in POSTGRESQL_SQL:
        theirs = direct.execute(sql.format(f"wlm.{VIEW}"))
        ours = alice.execute(sql.format(VIEW))
        assert repr(ours.description) == repr(theirs.description), sql
        assert repr(ours.fetchall()) == repr(theirs.fetchall()), sql
