"""By default, nothing that is stored or logged holds a statement's constants."""

import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgwlm.sql import redaction
from pgwlm.sql.classify import classify
from pgwlm.sql.lexer import BACKSLASH_ESCAPES, Tokens, is_name
from pgwlm.sql.redaction import kept_tags, kept_text


def kept(sql, mode="normalized", encoding="utf-8"):
    return kept_text(sql.encode(encoding), encoding, 4000, mode)


# The constants are made of Z and 7, which stand nowhere else.
NORMALIZED = {
    "select hmac('Z', 'Z''Z') from t1": "select hmac($1, $2) from t1",
    "SELECT $2, -7.7e-7, .7, 0x7f, 7_7, a$1": "SELECT $2, -$3, $4, $5, $6, a$1",
    r"select E'Z\'Z', U&'Z', b'7', N'Z', date'Z'": "select $1, $2, $3, $4, date$5",
    "select $$Z'$$, $é$Z$$Z$é$, \"it's\" from é1": 'select $1, $2, "it\'s" from é1',
    "/* Z /* Z */ 'Z */ select a -- b = 'Z\nfrom t": "select a  \nfrom t",
    "select /* /* /* Z */ Z */ Z */ a": "select ...",
    r"select 'Z\\', 'Z\', 'Z' from t": "select ...",
    r"select a like 'Z' ESCAPE '\' from t": "select a like $1 ESCAPE $2 from t",
    "select a in (" + "7, 'Z', " * 50 + "7) from t": "select a in ($1, ...) from t",
    "copy t from program 'true -u bob:Z'": "copy t from program $1",
    'alter role a password "Z"': "alter role a password $1",
    'set local app.key to Z; SET app.b="Z"': "set local app.key to $1; SET app.b=$2",
    "do $a$ begin for i in 7..7 loop perform $$Z$$, 'Z'; end loop; end $a$;": (
        "do $$ begin for i in $1..$2 loop perform $3, $4; end loop; end $$"
    ),
    'do language plpython3u $$ f("Z") $$': "do language plpython3u $1",
    "create function f() returns int as 'select 7'": "create function f() returns int as $1",
}


@pytest.mark.parametrize("sql", NORMALIZED, ids=lambda sql: sql[:50])
def test_no_constant_shows_wherever_the_text_is_cut(sql):
    assert kept(sql) == NORMALIZED[sql]
    for cut in range(len(sql)):
        assert not re.search(r"Z|(?<!\$)7", kept(sql[:cut])), sql[:cut]


PIECES = ["'", "''", "\\", '"', "e", "u&", "$$", "$a$", "$", "--", "/*", "*/", "\n", " ", ".", "1"]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from([*PIECES, " Z ", " Z "]), max_size=14), st.booleans())
def test_only_what_the_lexer_takes_for_a_name_is_kept(pieces, backslashes_escape):
    sql = "".join(f" Z{at}Z " if piece == " Z " else piece for at, piece in enumerate(pieces))
    tokens = Tokens(sql.encode(), BACKSLASH_ESCAPES * backslashes_escape)
    names = " ".join(tokens.spelling(at) for at, word in enumerate(tokens.words) if is_name(word))
    if not (tokens.unreadable and '"' in sql):  # a name that is left open is still a name
        assert all(word in names for word in kept(sql).split() if "Z" in word)


@pytest.mark.parametrize("around", ["{}", "DO $$ BEGIN {}; END $$", "do $a$ {}"])
@pytest.mark.parametrize(
    "stray",
    [
        "f('it's', 'Z')",
        "f('it's', ' Z ', 'it's')",
        "f('dogs' Z', ' Z')",
        "f(a', '%Z%')",
        "f('Z, ' Z')",
        "f('it's', '-- Z')",
        """f("a, 'Z', "b")""",
    ],
)
def test_a_stray_quote_turns_no_string_into_names(around, stray):
    assert "Z" not in kept(around.format(f"select {stray}"))


def test_a_block_in_another_language_is_one_constant():
    assert kept('do $$ f("Z") $$ language plpython3u') == "do $1 language plpython3u"


def test_a_second_byte_is_no_backslash():
    assert kept("select E'表', 'Z' from t", encoding="cp932") == "select $1, $2 from t"


def test_texts_share_their_work_only_if_they_differ_in_numbers_alone():
    assert kept("select a1 + 5 from t where b = $1") is kept("select a1 + 123 from t where b = $1")
    for n in (0, 1, 23):
        for sql in (f"select t{n}, é{n}, ${n}", f'select "{n}", "in {n}"'):
            assert kept(sql) == sql
    assert kept("select $a1$ Z $a1$, b") == "select $1, b"
    assert kept("select $a1$ Z $a2$, Z") == "select ..."


def test_the_shared_work_is_bounded():
    tracemalloc.start()
    for n in range(1000):
        kept(f"select a{n}, " + "b" * 4000)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2 * redaction.CACHE_CHARACTERS


def test_the_other_modes():
    sql = "/* a */ select 1; alter role a password 'Z'"
    assert kept(sql, "full") == sql.replace("Z", "********")
    assert kept(sql, "none") == ""


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ("/* team='a' */ -- job=b\nselect 1 /*route='c'*/;", {"tool", "team", "job", "route"}),
        ('/* {"app": "dbt"} */ select 1', {"tool", "app"}),
        ("-- Metabase:: userID: 3\nselect 1", {"tool", "user", "userid"}),
        ("/* job=a */ update t set\n-- pin='7',\n/* pan='7', */ a = 1", {"job"}),
        ("-- pin = '7'\nupdate t set a = 1 -- , pan='7'", set()),
        ("select 1 -- wanted = 'a'", {"wanted"}),
    ],
)
def test_sql_that_was_put_aside_is_no_label(sql, names):
    tags = classify(sql.encode()).tags
    assert set(kept_tags(tags, sql.encode(), True, ["wanted"], "normalized")) == names
    assert tags and kept_tags(tags, sql.encode(), True, [], "full") == tags


def test_a_password_that_was_typed_without_quotes_is_not_kept():
    sql = b"ALTER ROLE x LOGIN PASSWORD s3cret!x; CREATE USER y PASSWORD NULL"
    kept = "ALTER ROLE x LOGIN PASSWORD $1; CREATE USER y PASSWORD NULL"
    assert kept_text(sql, "utf-8", 200, "normalized") == kept
