"""The proxy's own SQL leaves a client's statements, portals, snapshot and transaction alone."""

import pytest

from tests.harness.wire import FLUSH, SYNC, bind, execute, extended, parse
from tests.unit.conversation import ONE_SLOT
from tests.unit.policies import rule

READ = "SELECT n FROM t"
INSERT = "INSERT INTO t VALUES (1)"
PLANS = ONE_SLOT + rule("scan_row_count > 5000", "abort")
TUNED = ONE_SLOT + 'statement_kind = ["select"]\nsettings = {jit = "off"}\n[[queue]]\nname = "b"'
JIT = "SELECT current_setting('jit') FROM one"
JIT_ELSEWHERE = "INSERT INTO log DEFAULT VALUES RETURNING current_setting('jit')"


def plans_asked(client):
    return [sql for sql in client.backend.log if sql.startswith("EXPLAIN")]


@pytest.mark.parametrize(
    "request_", ["SELECT slow FROM t", extended("SELECT slow, $1 FROM t", [7]) + SYNC]
)
def test_a_rule_acts_on_a_plan_that_is_asked_for_once(start, request_):
    world, client = start(PLANS)
    world.server.plan["Plan Rows"] = 9000
    for _ in range(2):
        client.send(request_)
        world.wait(1.2)
        assert client.read().endswith("E:57014 Z:I")
    assert len(plans_asked(client)) == 1


def test_a_question_leaves_the_unnamed_statement_and_open_portals_alone(start):
    _, client = start(PLANS)
    client.send("BEGIN", parse("SELECT n FROM many"), bind(portal="p"), execute("p", 1), SYNC)
    assert client.send(parse("SELECT n FROM one"), FLUSH) == "1"
    assert client.send(bind(), execute(), SYNC) == "2 D:1 C Z:T"
    assert client.send(execute("p", 1), SYNC) == "D:2 s Z:T"
    assert len(plans_asked(client)) == 2
    assert set(client.backend.statements) == {""}


def test_no_question_is_asked_where_its_sync_would_commit_half_a_batch(start):
    world, client = start(PLANS)
    client.send(extended(INSERT))
    assert client.send(extended("SELECT bad FROM t"), SYNC) == "1 2 E:42703 Z:I"
    assert (world.server.rows(), len(plans_asked(client))) == ([], 1)


def test_a_question_never_takes_the_snapshot_of_a_repeatable_read_transaction(start):
    _, client = start(PLANS)
    client.send("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert (client.send(READ), plans_asked(client)) == ("T C Z:T", [])
    assert client.send("SELECT n FROM one") == "T D:1 C Z:T"
    assert len(plans_asked(client)) == 1


def test_a_question_never_comes_ahead_of_a_set_transaction(start):
    _, client = start(PLANS)
    client.send("BEGIN")
    isolate = extended("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
    assert client.send(isolate, extended(READ), SYNC) == "1 2 C 1 2 C Z:T"


@pytest.mark.parametrize("before", [[], ["BEGIN"]])
def test_a_function_that_the_planner_folds_writes_only_once(start, before):
    world, client = start(PLANS)
    client.send(*before, "SELECT folded('t', 1) FROM one", "COMMIT")
    assert client.replies.error is None
    assert (len(plans_asked(client)), world.server.rows()) == (1, [1])


def test_a_question_holds_none_of_the_clients_constants(start):
    _, client = start(PLANS)
    client.send(f"{READ} WHERE n = 'secret'", extended(f"{READ} WHERE n = $1", ["secret"]), SYNC)
    assert len(plans_asked(client)) == 2
    assert [sql for sql in client.backend.log if "secret" in sql] == [f"{READ} WHERE n = 'secret'"]


@pytest.mark.parametrize("failing", ["EXPLAIN", "reltuples", "pg_prepared_statements", "timeout"])
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_statement_goes_ahead_without_a_plan_that_fails(start, failing, in_transaction):
    world, client = start(PLANS)
    client.send(*["BEGIN"] * in_transaction, INSERT)
    world.server.plan["Plan Rows"] = 9000
    world.server.faults[failing] = "57014"
    client.send(extended("SELECT slow, $1 FROM t", [1]), SYNC)
    world.wait(1.2)
    world.release()
    assert client.read() == "1 2 D:1 C Z:" + "IT"[in_transaction]
    assert client.send("SHOW transaction_read_only; COMMIT") == "T D:off C C Z:I"
    assert world.server.rows() == [1]


def test_a_plan_of_an_unknown_shape_is_done_without(start):
    world, client = start(PLANS)
    world.server.plan = {"Node Type": "Custom Scan"}
    assert client.send(READ) == "T C Z:I"


def test_explain_never_evaluates_the_arguments_of_an_execute(start):
    world, client = start(PLANS)
    assert client.send("EXECUTE p(bump('t', 1))") == "C Z:I"
    assert (plans_asked(client), world.server.rows()) == ([], [1])


def test_the_time_that_a_question_takes_is_not_the_statements(start):
    world, client = start(PLANS + rule(action="abort").replace('"r"', '"time"'))
    world.server.holds = {"EXPLAIN"}
    client.send(READ)
    world.wait(2)
    world.release()
    assert client.read() == "T C Z:I"


def test_a_cancel_during_a_question_stops_the_statement_behind_it(start):
    world, client = start(PLANS)
    world.server.holds = {"EXPLAIN"}
    client.send(INSERT)
    client.cancel()
    world.release()
    assert (client.read(), world.server.writes) == ("E:57014 Z:I", [])


def test_a_waiter_in_an_automatic_queue_is_costed_unseen(start):
    world, client = start("cores = 1\n[[queue]]\nname = 'auto'")
    world.manager.sampled(world.now)
    world.occupy()
    client.send(READ)
    world.wait(1)
    world.release()
    assert plans_asked(client) == ["EXPLAIN (FORMAT JSON, VERBOSE) EXECUTE _pgwlm_plan"]
    assert (client.read(), client.backend.ran) == ("T C Z:I", [READ])


@pytest.mark.parametrize(
    ("before", "own"),
    [
        ([], "on"),
        (["SET jit = mine"], "mine"),
        ([JIT, "SET jit = mine"], "mine"),
        ([JIT, "SET jit = mine", JIT, "RESET ALL"], "on"),
        (["BEGIN"], "on"),
        ([JIT, "BEGIN"], "on"),
        ([JIT, "BEGIN", "SET LOCAL jit = mine"], "mine"),
        (["BEGIN", JIT, "SET LOCAL jit = mine"], "mine"),
        (["BEGIN", "SET LOCAL jit = mine", JIT, "COMMIT"], "on"),
        (["BEGIN", "SET jit = mine", JIT, "ROLLBACK"], "on"),
        (["BEGIN", "SAVEPOINT s", JIT, "ROLLBACK TO s"], "on"),
        ([extended(JIT), FLUSH, extended("SET jit = mine"), SYNC], "mine"),
    ],
)
def test_a_queues_settings_hold_for_its_statements_and_no_others(start, before, own):
    _, client = start(TUNED)
    for each in before:
        client.send(each)
    client.send(JIT, JIT_ELSEWHERE, JIT)
    assert client.replies.rows[-3:] == [("off",), (own,), ("off",)]
    assert client.replies.error is None


@pytest.mark.parametrize("before", [[], ["BEGIN"]])
@pytest.mark.parametrize("refused", ['work_mem = "64MB"', 'enable_seqscan = "off"'])
def test_a_setting_that_the_server_refuses_fails_no_statement(start, caplog, before, refused):
    world, client = start(ONE_SLOT + f'settings = {{jit = "off", {refused}}}')
    world.server.faults["64MB"] = "22023"
    client.send(*before, JIT, JIT)
    assert (client.replies.rows, client.replies.error) == ([("off",)] * 2, None)
    assert ["refused queue setting" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(("name", "value"), [("app.tier", "gold"), ("temp_tablespaces", "a, b")])
def test_custom_settings_and_lists_can_be_a_queues(start, name, value):
    _, client = start(ONE_SLOT + f'settings = {{"{name}" = "{value}"}}')
    assert client.send(f"SELECT current_setting('{name}') FROM one") == f"T D:{value} C Z:I"


class Store:
    """Stands for `SystemTables`."""

    def __init__(self, database="d", taken=()):
        self.database, self.available, self.taken_names = database, True, frozenset(taken)
        self.refreshes = 0

    def refresh(self, done):
        self.refreshes += 1
        done()

    def in_background(self, work, done):
        work()
        done()


@pytest.mark.parametrize(
    ("owner", "table", "refreshes"), [("installed", "wlm.stl_query", 2), ("own", "stl_query", 0)]
)
def test_a_system_table_is_fresh_unless_the_name_is_the_users(start, owner, table, refreshes):
    world, client = start()
    store = world.shared.system_tables = Store()
    world.server.catalog = [[owner, "stl_query", ""]]
    run = bind(statement="s") + execute() + SYNC
    assert client.send(parse("SELECT 1 FROM stl_query", "s"), run) == "1 2 D:1 C Z:I"
    assert client.send(run) == "2 D:1 C Z:I"
    assert [sql.split()[3] for sql in client.backend.ran] == [table] * 2
    assert store.refreshes == refreshes


@pytest.mark.parametrize(("database", "says"), [("d", "not installed"), ("e", 'database "e"')])
def test_a_system_table_that_is_not_here_is_an_error_that_says_why(start, database, says):
    world, client = start()
    world.shared.system_tables = Store(database)
    assert client.send("SELECT 1 FROM stl_query") == "E:42P01 Z:I"
    assert says in client.error


@pytest.mark.parametrize(("taken", "table"), [([], "wlm.stl_query"), (["stl_query"], "stl_query")])
def test_in_mid_pipeline_only_a_name_that_nobody_has_is_a_system_table(start, taken, table):
    world, client = start()
    world.shared.system_tables = Store(taken=taken)
    client.send(extended(INSERT))
    assert client.send(extended("SELECT 1 FROM stl_query")) == "1 2 D:1 C"
    assert (client.backend.ran[-1].split()[3], world.server.rows()) == (table, [])


def test_with_no_samples_a_waiter_finds_out_that_it_holds_the_lock(start):
    world, client = start()
    world.occupy()
    assert client.send(READ) == ""
    holder, rival = world.manager.clients
    world.server.blocked = [[rival, holder]]
    world.wait(1.2)
    assert client.read() == "T C Z:I"
