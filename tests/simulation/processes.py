"""Processes and their threads on a virtual clock. A thread runs until it blocks, so no run differs.

The product's own blocking code runs on them: `inside` gives it these in place of the system's.
"""

import asyncio
from collections import deque
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest.mock import patch

import greenlet

from kvmesh.worker.engine import handover
from kvmesh.worker.transfer.peers import borrowing, lending

_LEAST_POLL = 0.05  # a loop that only polls finds nothing new, and would take most of a run's time


class Process:
    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.alive, self._held = True, None

    def later(self, delay, action, *args):
        if delay:
            return self.loop.call_later(delay, self.now, action, *args)
        return self.loop.call_soon(self.now, action, *args)

    def now(self, action, *args):
        if self._held is not None:
            self._held.append((action, args))
        elif self.alive:
            action(*args)

    def freeze(self, seconds):
        if self._held is None:
            self._held = []
            self.loop.call_later(seconds, self._thaw)

    def _thaw(self):
        held, self._held = self._held, None
        for action, args in held:
            self.now(action, *args)

    def spawn(self, target, *args, delay=0.0):
        thread = greenlet.greenlet(target, _loop_thread())
        thread.process = self
        return self.later(delay, thread.switch, *args)


def _loop_thread():
    thread = greenlet.getcurrent()
    return thread.parent if hasattr(thread, "process") else thread


def current():
    return greenlet.getcurrent().process


def wait(future, timeout=None):
    """Block this thread. Is the future done?"""
    thread, woken = greenlet.getcurrent(), []

    def wake():
        if not woken:
            woken.append(True)
            thread.switch()

    if not future.done():
        future.add_done_callback(lambda _: thread.process.later(0, wake))
        timer = None if timeout is None else thread.process.later(timeout, wake)
        thread.parent.switch()
        if timer:
            timer.cancel()
    return future.done()


def sleep(seconds):
    thread = greenlet.getcurrent()
    thread.process.later(seconds, thread.switch)
    thread.parent.switch()


class Inbox:
    """As the product's."""

    closed = False

    def __init__(self):
        self._messages, self._news = deque(), None

    def put(self, message):
        self._messages.append(message)
        news, self._news = self._news, None
        if news:
            news.set_result(None)

    def ask(self, query):
        self.put(query)
        wait(query.reply)
        return query.reply.result()

    def take(self, timeout):
        if not self._messages and timeout != 0:
            self._news = Future()
            wait(self._news, timeout and max(timeout, _LEAST_POLL))
        return [self._messages.popleft() for _ in range(len(self._messages))]


class _Thread:
    def __init__(self, seconds=0.0, target=None, args=(), **_):
        self._start, self._delay = (target, *args), seconds

    def start(self):
        self._handle = current().spawn(*self._start, delay=self._delay)

    def cancel(self):
        with suppress(AttributeError):
            self._handle.cancel()


@contextmanager
def inside(clock):
    threading = SimpleNamespace(Thread=_Thread, Timer=_Thread)
    time = SimpleNamespace(monotonic=clock.monotonic, sleep=lambda s: sleep(max(s, _LEAST_POLL)))
    with (
        patch.object(borrowing, "threading", threading),
        patch.object(lending, "threading", threading),
        patch.object(handover, "time", time),
    ):
        yield
