"""Arbitrary bytes decide what three clients send, and in which order everything else happens.

Each client's batches are then run straight against the model, which must give the same replies and
commit the same rows. A client that sent nonsense is only held to framing, an end and no leak.
"""

import re
from itertools import count

from tests.harness import wire
from tests.harness.wire import SYNC, extended
from tests.unit.conversation import ONE_SLOT, REPLICA, World, configuration, encoded, transcript
from tests.unit.model_server import Backend, Server, SqlError, split_messages
from tests.unit.policies import rule

STOPPED = ("53400", "40001", "57014")  # by a full queue, a lost replica, or anything else
FEW_ROWS = rule("return_row_count > 2", "abort")
HOP = 'statement_kind = ["select", "insert"]\n' + rule(action="hop", more='hop_to = "b"')
SECOND = '[[queue]]\nname = "b"\nquery_concurrency = 1\nmax_execution_time = "2s"'
DETOURS = 'concurrency_scaling = "auto"\n'
POOL = 'pool_mode = "{}"\npool_size = 2\nlogin_timeout = 20\n'
POLICIES = [
    configuration(text)
    for text in (
        ONE_SLOT + 'max_queue_time = "1s"',
        ONE_SLOT + FEW_ROWS,
        ONE_SLOT + HOP + SECOND + '\nsettings = {jit = "off"}',
        "short_query_queue = true\n" + ONE_SLOT + 'max_waiting = 1\nsettings = {jit = "off"}',
        REPLICA + ONE_SLOT + DETOURS + FEW_ROWS,
        REPLICA + ONE_SLOT + DETOURS + 'cache_max_time = "1min"',
        "cores = 1\n[[queue]]\n" + rule("scan_row_count > 5000", "abort"),
        POOL.format("transaction") + ONE_SLOT + FEW_ROWS,
        POOL.format("transaction") + ONE_SLOT + HOP + SECOND + '\nsettings = {jit = "off"}',
        POOL.format("transaction") + REPLICA + ONE_SLOT + DETOURS + 'cache_max_time = "1min"',
        POOL.format("auto") + ONE_SLOT,
    )
]

# {t} is the client's own table, and {n} a number that is never used again.
TEXTS = [
    *["SELECT n FROM {t}", "SELECT slow FROM {t}", "INSERT INTO {t} VALUES ({n})"] * 3,
    "SELECT n FROM many",
    "SELECT trickle FROM many",
    "SELECT bad FROM {t}",
    "SELECT n FROM missing",
    "SELECT bump('{t}', {n}), slow FROM many",
    "INSERT INTO {t} VALUES ({n}) RETURNING many",
    "INSERT INTO {t} VALUES ({n}) RETURNING slow",
    "BEGIN",
    "BEGIN ISOLATION LEVEL REPEATABLE READ",
    *["COMMIT", "COMMIT", "ROLLBACK", "SAVEPOINT s", "ROLLBACK TO s"],
    "SET timezone = '{n}'",
    "SET LOCAL timezone = '{n}'",
    "SELECT current_setting('timezone') FROM {t}",
    "DECLARE c CURSOR WITH HOLD FOR SELECT n FROM {t}",
    *["FETCH c", "CLOSE c", "DEALLOCATE ALL"],
]
NONSENSE = [
    *[wire.bind(), wire.execute(), wire.describe(), wire.close(), wire.function_call(1)],
    *[SYNC, wire.FLUSH, wire.COPY_DONE, wire.copy_data("x"), wire.TERMINATE],
    *[wire.query("COPY t FROM STDIN"), extended("COPY t FROM STDIN"), extended("SELECT n FROM t")],
    wire.query("SET query_group = 'x'"),
]


def _batch(choose, table, numbers):
    def fill(text):
        return text.format(t=table, n=next(numbers))

    text, other = fill(choose(TEXTS)), fill(choose(TEXTS))
    copy, data = fill("COPY {t} FROM STDIN"), wire.copy_data(next(numbers)) + wire.COPY_DONE
    named = wire.parse(fill("SELECT n FROM {t}"), "s")
    return choose(
        [
            *[wire.query(text)] * 5,
            *[extended(text) + SYNC] * 3,
            wire.parse(text) + wire.FLUSH + wire.bind() + wire.describe() + wire.execute() + SYNC,
            extended(text) + extended(other) + SYNC,
            wire.query(fill("INSERT INTO {t} VALUES ({n}); ") + text),
            named + wire.bind(statement="s") + wire.execute() + SYNC,
            wire.bind(statement="s") + wire.execute(max_rows=1) + wire.execute() + SYNC,
            wire.query(copy) + data,
            extended(copy) + data + SYNC,
        ]
    )


class Oracle(Backend):
    """A direct connection, which can be cancelled just where the proxied one was."""

    replies_until_cancel = None

    def answer(self, batch, replies_until_cancel=None):
        sent = split_messages(bytearray(batch))
        texts = [body.split(b"\0")[tag == "P"] for tag, body in sent if tag in "PQ"]
        # A batch that is refused whole still opens its transaction, and a COMMIT still ends one.
        if replies_until_cancel == 0 and texts and texts[0].startswith(b"BEGIN"):
            self.answer(wire.query("BEGIN"))
        if replies_until_cancel == 0 and texts == [b"COMMIT"]:
            self.answer(wire.query("ROLLBACK"))
        self.replies_until_cancel = replies_until_cancel
        self.input += batch
        while self.step():
            pass
        return list(split_messages(self.output))

    def _send(self, tag, body=b""):
        if self.replies_until_cancel is not None and tag not in "ESZ":
            self._cancel_if(self.replies_until_cancel == 0)
            self.replies_until_cancel -= 1
        super()._send(tag, body)

    def _report(self, severity, sqlstate):
        super()._report(severity, "57014" if self.replies_until_cancel == 0 else sqlstate)

    def _take_time(self, sql):
        self._cancel_if(self.replies_until_cancel == 0)
        return super()._take_time(sql)

    def _cancel_if(self, due):
        if due:
            raise SqlError("57014")


class Player:
    def __init__(self, world):
        self.client = world.connect()
        self.table = f"t{self.client.socket.pid}"
        self.may_move = world.manager.settings.pool_size is not None
        self.batches = []
        self.unsent = b""
        self.cancels = 0
        self.talks_nonsense = False

    def send(self, size=None):
        piece, self.unsent = self.unsent[:size], self.unsent[size:] if size else b""
        if piece and not (self.client.has_left or self.client.closed):
            self.client.session.client_data(piece)

    def answers(self):
        """To each batch that has had its ReadyForQuery."""
        answers = [wire.Reply()]
        for reply in self.client.replies[1:]:
            answers[-1] += [] if reply.tag in "NS" else [reply]
            answers += [wire.Reply()] if reply.tag == "Z" else []
        return answers[:-1]

    def is_waiting(self):
        last = transcript(self.client.replies[-1:])
        found_no_backend = self.may_move and last in ("E:53300", "E:57P01")
        excused = self.talks_nonsense or self.client.has_left or found_no_backend
        return not excused and len(self.answers()) != len(self.batches)

    def check(self, server):
        direct = Oracle(Server(), 0)
        direct.server.holds.clear()
        answers = self.answers()
        for batch, answer in zip(self.batches, answers, strict=False):
            cancelled_at = answer.tags.index("E") if answer.sqlstate in STOPPED else None
            got = re.sub(f"E:({'|'.join(STOPPED)})", "E:57014", transcript(answer))
            right = transcript(direct.answer(batch, cancelled_at))
            assert got == right, f"{got} instead of {right} for {batch}"
        errors = [answer.error["M"] for answer in answers if answer.sqlstate == "57014"]
        assert len([error for error in errors if "WLM" not in error]) <= self.cancels
        committed, expected = server.rows(self.table), direct.server.rows(self.table)
        unanswered = len(answers) < len(self.batches)
        assert committed[: len(expected) if unanswered else None] == expected
        written = [number for table, number in server.writes if table == self.table]
        assert len(written) == len(set(written))
        assert not self.client.socket.fence_was_crossed


def converse(script):
    values, numbers = iter(script), count(1)

    def choose(options):
        return options[next(values, 0) % len(options)]

    world = World(choose(POLICIES))
    players = [Player(world) for _ in range(3)]
    for value in values:
        player = players[value % 3]
        client, action = player.client, value // 3
        socket = choose([client.socket, *client.replicas[-1:]])
        if action < 30:
            player.batches.append(_batch(choose, player.table, numbers))
            player.unsent += player.batches[-1]
            player.send(choose([None, None, None, 3, 40]))
        elif action < 46:
            for _ in range(choose([1, 2, 3, 5, 200])):
                socket.backend.step()
            socket.deliver(choose([1, 6, 30, 1000, 1000]))
            world.ring()
        elif action < 60:
            world.settle()
        elif action < 70:
            world.now += choose([0.01, 0.1, 0.6, 1.1])
            world.manager.tick(world.now)
        elif action < 75:
            socket.backend.server.holds ^= {"slow"}
        elif action < 77:
            player.cancels += 1
            client.session.cancel_requested(lambda: None)
        elif action < 80:
            socket.land_cancel()
        elif action < 82:
            socket.cancels_are_late = not socket.cancels_are_late
            socket.cancels_to_lose = choose([0, 1])
        elif action < 83 and socket is not client.socket:
            while socket.deliver():
                pass
            socket.backend.exit("57P01")
        elif action < 83:
            world.replica.replayed = choose([None, len(world.server.commits)])
        elif action == 83 and choose([True, False]):
            client.leave()
        elif action == 84 and player is players[0]:
            player.talks_nonsense = True
            noise = bytes(next(values, 0) for _ in range(choose([0, 0, 0, 12])))
            player.unsent += encoded([choose(NONSENSE), choose(NONSENSE), noise])
            player.send()
    _let_everyone_be_answered(world, players)
    world.finish()
    for player in players:
        if not player.talks_nonsense:
            player.check(world.server)


def _let_everyone_be_answered(world, players):
    world.server.holds.clear()
    world.replica.holds.clear()
    for socket in world.sockets:
        socket.cancels_are_late = False
    for player in players:
        player.send()
        if player.talks_nonsense:
            player.client.leave()
    for _ in range(500):
        world.wait(0.2, tick=0.2)
        if not any(player.is_waiting() for player in players):
            return
    raise AssertionError("a session is stuck")
