"""Real sessions and real workload management, between model servers and recorded clients.

There are no sockets and no clock. A transcript reads like "T D:1 C Z:I": each reply's tag, with a
row's values, an error's SQLSTATE or the transaction's status.
"""

import re

from pgwlm.session.pools import NO_LIMIT
from pgwlm.session.session import Session
from pgwlm.session.shared import Shared
from pgwlm.wlm.manager import WorkloadManager
from tests.harness import wire
from tests.unit.model_server import Backend, Server, purity_of, split_messages
from tests.unit.policies import loaded

ONE_SLOT = '[[queue]]\nname = "only"\nquery_concurrency = 1\n'
REPLICA = 'replica = ["postgresql://control@replica/d"]\n'


def configuration(text):
    return loaded(text, flags={"upstream": "postgresql://control@primary/d"})


def transcript(replies):
    def brief(reply):
        if reply.tag == "D":
            return "D:" + ",".join(reply.values)
        if reply.tag == "E":
            return "E:" + reply.fields["C"]
        return "Z:" + reply.body.decode() if reply.tag == "Z" else reply.tag

    return " ".join(map(brief, replies))


def encoded(messages):
    """Text stands for a simple Query."""
    return b"".join(wire.query(each) if isinstance(each, str) else each for each in messages)


class Socket:
    """A `ServerSocket`."""

    def __init__(self, world, server):
        self.pid = len(world.sockets) + 1
        self.backend = Backend(server, self.pid)
        self.parameters = {}
        self.received = bytearray()
        self.cancels = []  # on their way
        self.cancels_sent = self.cancels_to_lose = 0
        self.cancels_are_late = self.awaits_standby = self.survives_termination = False
        self.fence_was_crossed = self.is_shut = self.is_closed = False
        self.reading = True
        self._world = world
        self._closed = lambda: None
        world.sockets.append(self)

    def write(self, data):
        assert not (self.is_shut or self.is_closed)
        self.fence_was_crossed |= bool(self.cancels) and data[:1] in (b"Q", b"P", b"B", b"E", b"C")
        self.received += data
        self.backend.input += data

    def attach(self, receive, writable, closed):
        self.receive, self.set_writable, self._closed = receive, writable, closed

    def set_reading(self, reading):
        self.reading = reading

    def cancel(self, is_own, settled):
        self.cancels_sent += 1
        self.cancels.append((is_own, settled))

    def cancel_landed(self):
        pass

    def terminate(self, tried):
        if not (self.awaits_standby or self.survives_termination):
            self.backend.exit("57P01")
        self._world.call_later(0, lambda: tried(self.awaits_standby))

    def shut(self):
        self.is_shut = self.backend.at_eof = True

    def close(self):
        self.drop()

    def drop(self):
        self.backend.at_eof = True
        self.backend.output.clear()
        self._world.call_later(0, self._close)

    def land_cancel(self):
        if not self.cancels:
            return False
        is_own, settled = self.cancels.pop(0)
        if self.cancels_to_lose:
            self.cancels_to_lose -= 1
        elif not (is_own and self.awaits_standby):
            self.backend.cancel()
        settled()
        return True

    def deliver(self, size=1 << 16):
        """Some of what the server has sent. Returns whether there was any."""
        output = self.backend.output
        if self.is_closed or not (output or self.backend.exited) or not self.reading:
            return False
        piece = bytes(output[:size])
        del output[:size]
        self.receive(piece) if piece else self._close()
        return True

    def run(self):
        moved = not self.cancels_are_late and self.land_cancel()
        while self.backend.step():
            moved = True
        return self.deliver() or moved

    def _close(self):
        if not self.is_closed:
            self.is_closed = True
            self._closed()


class Client:
    """A `Link`, and the client behind it."""

    def __init__(self, world):
        self.socket = Socket(world, world.server)
        self.backend = self.socket.backend
        self.replicas = []  # sockets
        self.replies = wire.Reply()  # all of them
        self.reading = True
        self.closed = self.has_left = self.has_unread_input = False
        self.hides_end = False  # the kernel is too full to take its end-of-file
        self._world = world
        self._unframed = bytearray()
        self._read = 0
        self._was_reset = False

    # What a test does.

    def send(self, *messages):
        """Returns the transcript of whatever comes before time passes."""
        self.session.client_data(encoded(messages))
        return self.read()

    def read(self):
        self._world.settle()
        new, self._read = self.replies[self._read :], len(self.replies)
        return transcript(new)

    @property
    def error(self):
        """The text of the last one."""
        return [each for each in self.replies if each.tag == "E"][-1].fields["M"]

    def cancel(self):
        done = []
        self.session.cancel_requested(lambda: done.append(True))
        self._world.settle()
        return bool(done)

    def leave(self):
        """As a closed socket does: end-of-file now, and a reset if it is written to."""
        self.has_left = True
        self.session.client_finished()

    # What its session asks for.

    def write_client(self, data):
        self._was_reset = self.has_left
        if not self.has_left:
            assert not self.closed
            self._unframed += data
            self.replies += split_messages(self._unframed)

    def read_client(self, reading):
        self.reading = reading

    def client_has_left(self):
        return self._was_reset

    def client_has_input(self):
        return self.has_unread_input

    def close(self):
        if not self.closed:
            self.closed = True
            self.call_later(0, self.session.client_closed)

    def client_has_finished(self):
        return self.has_left and not self.hides_end

    def fail(self, error):
        if type(error) not in self._world.expects_faults:
            raise error
        self._world.expects_faults.remove(type(error))

    def reached(self, server):
        pass

    def server_id(self):
        return ""

    def can_open_backends(self):
        return self._world.can_log_in

    def open_backend(self, sql, opened):
        def log_in():
            socket = Socket(self._world, self._world.server)
            socket.backend.custom.update(re.findall(r"RESET ([\w.]+);", sql.decode()))
            opened(socket, [each.encode() for each in self._world.server.defaults])

        self.call_later(0, log_in)

    def call_later(self, delay, callback):
        self._world.call_later(delay, callback)

    def can_open_replicas(self):
        return True

    def open_replica(self, url, opened):
        def log_in():
            if self._world.replica is None:
                return opened(None)
            self.replicas.append(Socket(self._world, self._world.replica))
            return opened(self.replicas[-1])

        self.call_later(self._world.replica_login_seconds, log_in)

    def ask_catalog(self, sql, answered):
        level = str(purity_of(sql)) if self._world.has_control_connection else None
        self.call_later(0, lambda: answered(level))


class World:
    def __init__(self, policy=ONE_SLOT):
        settings, policy = configuration(policy) if isinstance(policy, str) else policy
        self.now = 1000.0
        self.server = Server()
        self.replica = Server(self.server)
        self.replica_login_seconds = 0
        self.has_control_connection = True
        self.expects_faults = []
        self.can_log_in = False  # without the client's help
        self.manager = WorkloadManager(policy, settings, self.now)
        self.shared = Shared(self.manager, lambda: self.now)
        self.shared.pools.configure(settings.pool_mode, settings.pool_size or NO_LIMIT, True)
        self.sockets, self.clients = [], []
        self._timers = []

    def connect(self, user="u"):
        client = Client(self)
        client.session = Session(
            client, client.socket, self.shared, user=user, database="d", address="", parameters={}
        )
        self.clients.append(client)
        client.session.begin()
        client.read()
        return client

    def occupy(self):
        """A client whose write holds a slot until `release`."""
        client = self.connect()
        assert client.send("CREATE TABLE slow ()") == ""
        return client

    def release(self):
        self.server.holds.clear()
        self.settle()

    def call_later(self, delay, callback):
        self._timers.append((self.now + delay, callback))

    def ring(self):
        due = sorted([each for each in self._timers if each[0] <= self.now], key=lambda t: t[0])
        self._timers = [each for each in self._timers if each[0] > self.now]
        for _, callback in due:
            callback()
        return bool(due)

    def settle(self):
        """Until nothing more can happen without time passing."""
        for _ in range(10_000):
            if not sum([self.ring(), *[socket.run() for socket in self.sockets]]):
                return
        raise AssertionError("it never comes to rest")

    def wait(self, seconds, tick=0.05):
        self.settle()
        for _ in range(round(seconds / tick)):
            self.now += tick
            self.manager.tick(self.now)
            self.settle()

    def slots_in_use(self):
        return sum(queue.in_use for queue in [*self.manager.queues.values(), self.manager.lane])

    def finish(self):
        """Everyone leaves, and nothing may remain."""
        self.replica = self.replica or Server()
        self.server.holds.clear()
        self.replica.holds.clear()
        for socket in self.sockets:
            socket.cancels_are_late = False
        for client in self.clients:
            client.has_left = True
            client.has_unread_input = False
            client.session.client_closed()
        for _ in range(100):
            self.wait(0.5, tick=0.5)
            if all(socket.is_closed for socket in self.sockets):
                break
        manager = self.manager
        assert all(client.closed for client in self.clients)
        assert all(socket.is_closed for socket in self.sockets)
        assert not (self.slots_in_use() or manager.live or manager.clients)
        assert not any(queue.waiting or queue.connections for queue in manager.queues.values())
        assert not any(any(each.in_use.values()) for each in manager.scaling.replicas)
        self.shared.cache.clear()
        assert (self.shared.cache.size, self.shared.pools.size, self.shared.pools.all) == (0, 0, {})
        assert not self.replica.writes
