"""Threads and time under the simulation's control.

Each of the product's threads is a greenlet that runs only when the schedule picks it, until it
next waits or calls the store. So a schedule replays exactly, and a timeout costs no real time.
"""

import concurrent.futures
import math
import threading
from collections import deque
from types import SimpleNamespace

from greenlet import getcurrent, greenlet


class Task(greenlet):
    deadline = math.inf

    def ready(self):
        return True


class Loop:
    current = None

    def __init__(self, random):
        Loop.current = self
        self.random = random
        self.now = 1000.0
        self.tasks = []
        self.moved = False  # whether a task has run since this was cleared
        self.may_block = True  # whether the engine's own thread may wait
        self._main = getcurrent()

    def spawn(self, function, name):
        task = Task(function, self._main)
        task.name = name
        self.tasks.append(task)

    def wait(self, ready, timeout_s=None):
        """Lets other tasks run, at least once if called on a task. Returns `ready()`."""
        deadline = math.inf if timeout_s is None else self.now + timeout_s
        task = getcurrent()
        if task is not self._main:
            task.ready, task.deadline = ready, deadline
            self._main.switch()
            del task.ready
            return ready()
        while not ready() and self.now < deadline:
            assert self.may_block, "the connector made the engine's thread wait"
            if not self.run(1):
                self.now = min([deadline, *(task.deadline for task in self.tasks)])
                assert self.now < math.inf, "deadlock"
        return ready()

    def run(self, turns):
        """Gives up to `turns` turns to tasks that can go on, and counts them."""
        taken = 0
        while taken < turns:
            ready = [task for task in self.tasks if task.deadline <= self.now or task.ready()]
            if not ready:
                break
            self.random.shuffle(ready)
            for task in ready[: min(turns - taken, self.random.randint(1, len(ready)))]:
                if task.deadline <= self.now or task.ready():
                    taken, self.moved = taken + 1, True
                    task.switch()
                    if task.dead:
                        self.tasks.remove(task)
        return taken

    def close(self):
        while self.tasks:
            self.tasks.pop().throw()


def wait(ready, timeout_s=None):
    return Loop.current.wait(ready, timeout_s)


def pause(seconds=0.0):
    wait(lambda: False, seconds)


class DaemonPool:
    def __init__(self, name, limit, enter_thread):
        self._name, self._spare, self._tasks = name, limit, deque()

    def submit(self, task):
        self._tasks.append(task)
        if self._spare:
            self._spare -= 1
            Loop.current.spawn(self._serve, self._name)

    def _serve(self):
        while self._tasks:
            self._tasks.popleft()()
            if self._tasks:
                pause()
        self._spare += 1

    def close(self):
        pass


class Thread:
    def __init__(self, target, name, args=(), daemon=None):
        self.start = lambda: Loop.current.spawn(lambda: target(*args), name)


class Lock:
    """A task may wait while it has this lock, and others then wait for it."""

    _is_free = True

    def __enter__(self):
        if not self._is_free:
            wait(lambda: self._is_free)
        self._is_free = False

    def __exit__(self, *_):
        self._is_free = True


class Event(threading.Event):
    def wait(self, timeout=None):
        return wait(self.is_set, timeout)


class Condition(threading.Condition):
    def wait_for(self, predicate, timeout=None):
        return predicate() or wait(predicate, timeout)


class Future(concurrent.futures.Future):
    def done(self):
        return self._state not in ("PENDING", "RUNNING")

    def result(self, timeout=None):
        self.done() or wait(self.done, timeout)
        return super().result(0)

    def exception(self, timeout=None):
        self.done() or wait(self.done, timeout)
        return super().exception(0)


def _wait_for_all(futures, timeout=None):
    wait(lambda: all(future.done() for future in futures), timeout)


# Stand-ins for whole modules. They lack all else, so a new use of the real thing fails loudly.
THREADING = SimpleNamespace(
    Thread=Thread, Event=Event, Condition=Condition, Lock=Lock, RLock=threading.RLock
)
FUTURES = SimpleNamespace(
    Future=Future,
    wait=_wait_for_all,
    TimeoutError=concurrent.futures.TimeoutError,
    CancelledError=concurrent.futures.CancelledError,
)
TIME = SimpleNamespace(
    sleep=pause,
    monotonic=lambda: Loop.current.now,
    time=lambda: 1.7e9 + Loop.current.now,
    time_ns=lambda: int((1.7e9 + Loop.current.now) * 1e9),
)
