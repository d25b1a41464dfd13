"""Virtual time, and simulated processes that each have an event loop of their own."""

import asyncio
import heapq
import itertools
import random
import traceback
from collections import Counter, deque
from contextvars import Context, copy_context

from tests.simulation.rules import BUG, ENDS

# What one turn of a loop takes, so that code that spins on the clock gets somewhere.
_TURN_SECONDS = 0.00002
_MAX_TURNS = 400_000
_FIRST_WALL_TIME = 1_800_000_000.0


class World:
    """Runs one thing at a time, in an order that follows from the seed alone."""

    def __init__(self, seed, tracing=False, favoured=()):
        self.random = random.Random(seed)
        self.now = 0.0
        self.wall_offset = _FIRST_WALL_TIME
        # The process that is running, if any.
        self.process = None
        self.faults = Counter()
        # The chance of each small fault, such as a dropped message, by its name.
        self.chances = {}
        # The faults that this seed's mix is sure to hold, at their highest chance.
        self.favoured = favoured
        # Pairs of the rule that was broken, and how.
        self.findings = []
        self.trace = [] if tracing else None
        self.commits = 0
        # By run and invocation, the events that a journal had stored when the fence stopped it.
        self.stored_before_fence = {}
        self._agenda = []
        self._order = itertools.count()

    def note(self, text):
        if self.trace is not None:
            self.trace.append(f"{self.now:9.5f} {self.process or 'world':<14} {text}")

    def found(self, rule, text):
        self.findings.append((rule, text))
        self.note(f"FINDING {rule}: {text}")

    def found_bug(self, error):
        # Outside a process, it is the garbage collector closing what a seed left behind.
        if self.process:
            self.found(BUG, "".join(traceback.format_exception(error, limit=-3)))

    def fault(self, name, detail=""):
        self.faults[name] += 1
        self.note(f"FAULT {name} {detail}")

    def strikes(self, name, detail=""):
        """Whether this small fault happens now."""
        if self.random.random() >= self.chances.get(name, 0):
            return False
        self.fault(name, detail)
        return True

    def after(self, seconds, action, *args):
        """Do something outside any process, as a database or a network does."""
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, args))

    def run_until(self, task):
        """Stops at the first finding, since what follows would only be its consequences."""
        for _ in range(_MAX_TURNS):
            if self.findings:
                return None
            if task.done():
                return task.result()
            self.now, _, action, args = heapq.heappop(self._agenda)
            action(*args)
        return self.found(ENDS, f"still busy after {_MAX_TURNS} turns")


class Process(asyncio.BaseEventLoop):
    def __init__(self, world, name):
        super().__init__()
        self.world = world
        self.name = name
        self.alive = True
        self.frozen = False
        self.thawed_at = -1.0
        # How wrong its own wall clock is.
        self.skew = 0.0
        # Called when it ends, to do what the operating system would.
        self.on_exit = []
        self._due = deque()
        self._has_turn = False
        # Kept, so that the tasks of a crashed process are not collected and run no `finally`.
        self._all_tasks = []

    def __format__(self, spec):
        return format(self.name, spec)

    def __del__(self):
        """There is nothing to close."""

    def exit(self):
        self.alive = False
        while self.on_exit:
            self.on_exit.pop()()

    def thaw(self):
        self.frozen, self.thawed_at = False, self.world.now
        if not self._has_turn:
            self._ask_for_turn()

    def spawn(self, work):
        """Start a task that inherits no context from the process that caused it."""
        return self.create_task(work, context=Context())

    def time(self):
        return self.world.now

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self._all_tasks.append(task)
        return task

    def call_soon(self, callback, *args, context=None):
        handle = _Callback(callback, args, context or copy_context())
        self._make_due(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        handle = _Callback(callback, args, context or copy_context())
        self.world.after(max(when - self.world.now, 0), self._make_due, handle)
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.world.now + delay, callback, *args, context=context)

    def run_in_executor(self, executor, func, *args):
        """A thread's work is done in one piece, a moment later."""
        future = self.create_future()

        def work():
            try:
                settle(future, func(*args))
            except Exception as error:
                settle(future, error)

        self.call_later(self.world.random.uniform(0, 0.002), work)
        return future

    def call_exception_handler(self, context):
        """What the garbage collector reports comes at no particular time."""

    def _make_due(self, handle):
        if self.alive and handle.callback:
            self._due.append(handle)
            if not self._has_turn:
                self._ask_for_turn()

    def _ask_for_turn(self):
        self._has_turn = True
        self.world.after(_TURN_SECONDS, self._turn)

    def _turn(self):
        self._has_turn = False
        world, due = self.world, self._due
        world.process = self
        asyncio._set_running_loop(self)
        for _ in range(len(due)):
            if self.frozen or not self.alive:
                break
            handle = due.popleft()
            if handle.callback:
                try:
                    handle.context.run(handle.callback, *handle.args)
                except (Exception, asyncio.CancelledError) as error:
                    world.found_bug(error)
        asyncio._set_running_loop(None)
        world.process = None


class _Callback:
    """Stands in for asyncio's handles, which cost more."""

    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback, self.args, self.context = callback, args, context

    def cancel(self):
        self.callback = self.args = None


def settle(future, outcome):
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
