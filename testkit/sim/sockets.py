"""A stand-in for ZMQ, so that both ends of the product's lookup socket run as shipped."""

from collections import deque
from types import SimpleNamespace

import zmq

from testkit.sim import loop


class Socket:
    """One end of a pair. Messages arrive at once and in order."""

    def __init__(self):
        self._peer, self._inbox = None, deque()

    def bind(self, address):
        loop.Loop.current.world.sockets[address] = self

    def connect(self, address):
        self._peer = loop.Loop.current.world.sockets[address]
        self._peer._peer = self

    def send(self, message, flags=0):
        if self._peer is None:
            raise zmq.Again
        self._peer._inbox.append(message)

    def recv(self, flags=0):
        if not self._inbox and flags & zmq.NOBLOCK:
            raise zmq.Again
        if not self._inbox:
            loop.wait(self._inbox.__len__)
        return self._inbox.popleft()

    def poll(self, timeout_ms):
        """The one wait that the engine's thread may make. Other tasks run in it, and no time."""
        assert timeout_ms <= 5, "the connector made the engine's thread wait for long"
        world = loop.Loop.current.world
        world.loop.run(10**6 if world.turns is None else world.random.randint(0, world.turns))

    def get(self, option):
        assert option == zmq.EVENTS
        return int(zmq.POLLIN) if self._inbox else 0

    def __enter__(self):
        return self

    def _ignore(self, *_):
        pass

    setsockopt = set_hwm = __exit__ = _ignore


ZMQ = SimpleNamespace(
    Context=lambda: SimpleNamespace(socket=lambda kind: Socket()),
    Again=zmq.Again,
    ContextTerminated=zmq.ContextTerminated,
    ZMQError=zmq.ZMQError,
    **{name: value for name, value in vars(zmq).items() if name.isupper()},
)
