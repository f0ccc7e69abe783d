"""Two sessions on one slot, with model backends, driven by arbitrary bytes and no sockets.

Whatever the bytes say, both streams must stay framed, everything must end, and no slot may leak.
"""

from collections import deque

from pgwlm.policy.model import Policy, Predicate, Queue, Rule, Selector
from pgwlm.policy.settings import Settings
from pgwlm.session.session import Session
from pgwlm.session.shared import Shared
from pgwlm.wlm.manager import WorkloadManager
from tests.harness import wire

RULES = (
    Rule("hop", (Predicate("query_execution_time", ">", 1),), "hop", hop_to="second"),
    Rule("rows", (Predicate("return_row_count", ">", 2),), "abort"),
)
FIRST = Queue("first", (Selector(user_group=("u",)),), query_concurrency=1, rules=RULES)
SECOND = Queue("second", query_concurrency=1, max_execution_time=3, settings={"jit": "off"})
POLICY = Policy((FIRST, SECOND), "second", short_query_queue=True, short_query_slots=1)

TEXTS = [
    "SELECT n FROM t",
    "SELECT many FROM t",
    "INSERT INTO t VALUES (1) RETURNING many",
    "SELECT bad",
    "COPY t FROM STDIN",
    "BEGIN",
    "COMMIT",
    "SET query_group = 'x'",
    "DECLARE c CURSOR WITH HOLD FOR SELECT n FROM t",
    "FETCH c",
]
MESSAGES = [
    *map(wire.query, TEXTS),
    *map(wire.parse, TEXTS),
    *(wire.extended(text) + wire.SYNC for text in TEXTS),
    *[wire.bind(), wire.execute(), wire.describe(), wire.close(), wire.function_call(1)],
    *[wire.SYNC, wire.FLUSH, wire.COPY_DONE, wire.copy_data("1"), wire.TERMINATE],
]
ACKNOWLEDGEMENTS = {"P": "1", "B": "2", "C": "3", "D": "n"}
ROW = wire.message("D", b"\0\1\0\0\0\0011")


def split_messages(buffer):
    """Takes the whole messages off the front of a bytearray."""
    while len(buffer) >= 5 and len(buffer) > (length := int.from_bytes(buffer[1:5])):
        assert length >= 4
        tag, body = chr(buffer[0]), bytes(buffer[5 : length + 1])
        del buffer[: length + 1]
        yield tag, body


class ModelBackend:
    def __init__(self):
        self.received = bytearray()
        self.requests = deque()
        self.status = b"I"
        self.cancelled = self.skipping = False
        self.copying = None  # the tag of the message that began a COPY
        self.text = b""

    def work(self):
        """Deals with one message, and returns the replies."""
        self.requests.extend(split_messages(self.received))
        if not self.requests:
            self.cancelled = False
            return b""
        tag, body = self.requests.popleft()
        if self.copying:
            return self._copy(tag)
        if tag == "S":
            self.skipping = False
            return self._ready()
        if self.skipping or tag not in "QFPBCDE":
            return b""
        if tag in "QP":
            self.text = body
        if tag in ACKNOWLEDGEMENTS:
            refused = tag == "P" and b"refused" in body
            return self._fail(tag, "42601") if refused else wire.message(ACKNOWLEDGEMENTS[tag])
        return self._run(tag)

    def _run(self, tag):
        if self.cancelled or b"bad" in self.text:
            return self._fail(tag, "57014" if self.cancelled else "42703")
        if tag != "F" and self.text.removeprefix(b"\0").startswith(b"COPY t FROM STDIN\0"):
            self.copying = tag
            return wire.message("G", b"\0\0\0")
        self.status = b"T" if b"BEGIN" in self.text else self.status
        self.status = b"I" if b"COMMIT" in self.text else self.status
        count = any(word in self.text for word in (b"SELECT", b"SHOW", b"FETCH"))
        count = 5 if b"many" in self.text and b"_pgwlm" not in self.text else count
        return ROW * count + self._complete(tag)

    def _copy(self, tag):
        if tag in "dHS":
            return b""
        began, self.copying = self.copying, None
        return self._complete(began) if tag == "c" else self._fail(began, "08P01")

    def _complete(self, tag):
        return wire.message("C", b"DONE\0") + (b"" if tag == "E" else self._ready())

    def _fail(self, tag, sqlstate):
        self.cancelled = False
        self.status = b"I" if self.status == b"I" else b"E"
        self.skipping = tag not in "QF"
        error = wire.message("E", f"VERROR\0C{sqlstate}\0Mfailed\0\0".encode())
        return error + (b"" if self.skipping else self._ready())

    def _ready(self):
        return wire.message("Z", self.status)


class ModelLink:
    def __init__(self, world, pid):
        self.backend = ModelBackend()
        self.to_client = bytearray()
        self.from_server = b""
        self.closed = self.is_shut = self.has_left = False
        self.write_client = self.to_client.extend
        self._world = world
        self._cancels = deque()
        self.pid = pid
        self.session = Session(
            self, self, world.shared, user="u", database="d", address="", parameters={}
        )
        self.session.begin()

    def write(self, data):
        assert not (self.closed or self.is_shut)
        self.backend.received += data

    def attach(self, receive, writable, closed):
        self.server_data, self.server_closed = receive, closed

    def read_client(self, reading):
        pass

    set_reading = read_client

    def client_has_left(self):
        return False

    client_has_input = can_open_replicas = client_has_left

    def cancel(self, spare_commit, settled):
        self._cancels.append(settled)

    def terminate(self, tried):
        self.call_later(0, lambda: tried(False))

    def ask_catalog(self, sql, answered):
        self.call_later(0, lambda: answered(None))

    def shut(self):
        self.is_shut = True

    def drop(self):
        self.call_later(0, self.server_closed)

    def close(self):
        self.closed = True

    def leave(self):
        self.has_left = True
        self.session.client_closed()

    def call_later(self, delay, callback):
        self._world.timers.append((self._world.now + delay, callback))

    def step_server(self, size):
        self.from_server += self.backend.work()
        piece, self.from_server = self.from_server[:size], self.from_server[size:]
        if piece and not self.closed:
            self.server_data(piece)
        for tag, _ in split_messages(self.to_client):
            assert tag in "123nDCEZGNS"

    def land_cancel(self):
        if self._cancels:
            self.backend.cancelled = True
            self.from_server += self.backend.work()
            self.backend.cancelled = False
            self._cancels.popleft()()


class World:
    def __init__(self):
        self.now = 1.0
        self.timers = []
        self.manager = WorkloadManager(POLICY, Settings(), self.now)
        self.shared = Shared(self.manager, lambda: self.now)
        self.links = [ModelLink(self, pid) for pid in (1, 2, 3)]
        self.settle()

    def pass_time(self, seconds):
        self.now += seconds
        due = [callback for at, callback in self.timers if at <= self.now]
        self.timers = [timer for timer in self.timers if timer[0] > self.now]
        for callback in due:
            callback()
        self.manager.tick(self.now)

    def settle(self):
        for link in self.links:
            link.land_cancel()
            while link.backend.requests or link.from_server or _has_message(link.backend.received):
                link.step_server(1 << 20)
            self.pass_time(0)


def _has_message(buffer):
    return len(buffer) >= 5 and len(buffer) > int.from_bytes(buffer[1:5])


def converse(script):
    world = World()
    raw_bytes_sent = False
    steps = iter(script)
    for step, value in zip(steps, steps, strict=False):
        link = world.links[step % 3]
        session = link.session
        match step // 3 % 16:
            case _ if link.closed:
                pass
            case 0 | 1 | 2 | 3 | 4 if not link.has_left:
                data = MESSAGES[value % len(MESSAGES)]
                for piece in (data[: value % 7], data[value % 7 :]):
                    if piece:
                        session.client_data(piece)
            case 5 if value > 200 and not link.has_left:
                raw_bytes_sent = True
                session.client_data(bytes(next(steps, 0) for _ in range(value - 200)))
            case 6 | 7 | 8:
                link.step_server(value + 1)
            case 9 | 10:
                world.settle()
            case 11:
                link.land_cancel()
            case 12:
                session.cancel_requested(lambda: None)
            case 13 | 14:
                world.pass_time(value / 100)
            case 15 if value > 240:
                link.leave()
    if not raw_bytes_sent:
        _check_everyone_gets_an_answer(world)
    for link in world.links:
        link.leave()
    for _ in range(40):
        world.settle()
        world.pass_time(1)
        if all(link.closed for link in world.links):
            break
    for link in world.links:
        link.server_closed()
    queues = [*world.manager.queues.values(), world.manager.lane]
    assert not any(queue.in_use or queue.waiting for queue in queues)
    assert not (world.manager.live or world.manager.clients)


def _check_everyone_gets_an_answer(world):
    present = [link for link in world.links if not (link.closed or link.has_left)]
    for _ in range(2000):
        busy = [
            link for link in present if link.session._gate.reader.batch.started and not link.closed
        ]
        if not busy:
            return
        for link in busy:
            if link.session._gate.reader.inbox.size() == 0:
                link.session.client_data(wire.COPY_DONE + wire.SYNC)
        world.settle()
        world.pass_time(0.2)
    raise AssertionError("a session is stuck")
