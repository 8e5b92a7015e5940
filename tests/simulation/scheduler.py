"""Simulated time, and the fibers that take turns in it."""

import heapq
import itertools

from greenlet import getcurrent, greenlet


class Killed(BaseException):
    """Unwinds a dead process. Whatever its handlers try on the way raises this again."""


class StuckError(Exception):
    """Something waits for what will never happen."""


class Signal:
    """Something that happens once, and can be waited for."""

    def __init__(self, scheduler):
        self.is_set = False
        self._scheduler = scheduler
        self._waiting = []

    def set(self):
        self.is_set = True
        for fiber in self._waiting:
            self._scheduler.wake(fiber)
        self._waiting = []

    def wait(self):
        if not self.is_set:
            self._waiting.append(getcurrent())
            self._scheduler.suspend()


class Task(Signal):
    def __init__(self, scheduler, work):
        super().__init__(scheduler)
        self.value = self.error = None
        self._work = work

    def run(self):
        try:
            self.value = self._work()
        except (Exception, Killed) as error:
            self.error = error
        self.set()

    def result(self):
        self.wait()
        if self.error:
            raise self.error
        return self.value


class Scheduler:
    """Runs one fiber at a time. Whenever the code that made it waits, the others go on."""

    def __init__(self, limit_seconds):
        self.now = 0.0
        self._limit_seconds = limit_seconds
        self._main = getcurrent()
        self._queue = []
        self._turns = itertools.count()

    def spawn(self, work, delay=0.0):
        task = Task(self, work)
        self.wake(greenlet(task.run, self._main), delay)
        return task

    def wake(self, fiber, delay=0.0):
        heapq.heappush(self._queue, (self.now + delay, next(self._turns), fiber))

    def sleep(self, seconds):
        self.wake(getcurrent(), seconds)
        self.suspend()

    def suspend(self):
        if getcurrent() is self._main:
            if not self._run():
                raise StuckError("everybody is waiting for somebody else")
        else:
            self._main.switch()

    def run_until_idle(self):
        self._run()

    def _run(self):
        """Return True when it is the main fiber's turn, or False if it is nobody's."""
        while self._queue:
            self.now, _, fiber = heapq.heappop(self._queue)
            if self.now > self._limit_seconds:
                self._limit_seconds *= 2
                raise StuckError(f"somebody is still waiting after {self.now:.0f} seconds")
            if fiber is self._main:
                return True
            fiber.switch()
        return False
