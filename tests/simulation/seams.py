"""Every place where the simulation replaces a part of the product or of Python."""

import asyncio
import os
import random
import sys
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from threading import Thread
from unittest.mock import patch

from accounting_service.prices import catalog
from executor_service.delivery.journal import Journal
from executor_service.functions import calling
from executor_service.providers import registry
from executor_service.workflows import loader
from executor_service.workflows.loader import load_workflow
from service_kit import database as database_module
from service_kit.database import Database
from service_kit.logs import Logger
from service_kit.statements import run_in
from tests.simulation import steps
from tests.simulation.scheduler import World, settle

_PRODUCT = ("executor_service.", "accounting_service.", "service_kit.")


class Seams:
    """While they are in place, the product lives in the world that was last entered."""

    def __init__(self):
        self.enter(World(0), [])

    def enter(self, world, databases):
        self._world = world
        self._databases = {database.name: database for database in databases}
        self._hashes = {}
        self._workflows = {}
        self._descriptors = {}
        self._stored = defaultdict(list)
        random.seed(world.random.random())

    def leave(self):
        for descriptor in list(self._descriptors):
            os.close(descriptor)

    @contextmanager
    def in_place(self):
        replacements = [*self._clocks(), *self._storage(), *self._files(), *self._logs()]
        replacements += [*self._threads(), *self._fences()]
        replacements += [
            (os, "urandom", lambda size: self._world.random.randbytes(size)),
            (registry.Provider, "load_driver", lambda _: steps),
            (loader, "load_workflow", self._load_once),
            (registry, "find_spec", cache(registry.find_spec)),
            # Each Work is a model of its own, and looking for its price would take most of a seed.
            (catalog, "list_price", lambda *_: None),
        ]
        with ExitStack() as stack:
            for owner, name, replacement in [*replacements, *self._ordered_sets()]:
                stack.enter_context(patch.object(owner, name, replacement))
            yield

    def _load_once(self, files, name, **options):
        """For speed, all the processes of a seed share what one has loaded."""
        key = (name, *sorted(files.items()))
        if key not in self._workflows:
            self._workflows[key] = load_workflow(files, name, **options)
        return self._workflows[key]

    def _clocks(self):
        def wall():
            world = self._world
            return world.now + world.wall_offset + (world.process.skew if world.process else 0)

        yield time, "time", wall
        yield time, "time_ns", lambda: int(wall() * 1e9)
        yield time, "monotonic", lambda: self._world.now
        yield time, "perf_counter", lambda: self._world.now

    def _threads(self):
        def submit(_pool, work, *args):
            future = Future()

            def perform():
                if future.set_running_or_notify_cancel():
                    try:
                        settle(future, work(*args))
                    except Exception as error:
                        settle(future, error)

            self._world.process.run_in_executor(None, perform)
            return future

        def refuse(thread):
            raise AssertionError(f"the thread {thread.name} would keep a seed from replaying")

        yield ThreadPoolExecutor, "submit", submit
        yield calling, "in_thread", lambda work: self._world.process.run_in_executor(None, work)
        yield Thread, "start", refuse

    def _storage(self):
        def transaction(writes):
            async def run(database, work, *args, **kwargs):
                memory = self._databases[database.url.database.rpartition("/")[2]]
                name = getattr(work, "__name__", "work")
                return await memory.submit(lambda c: work(c, *args, **kwargs), name, writes)

            return run

        yield Database, "read", transaction(writes=False)
        yield Database, "write", transaction(writes=True)
        yield Database, "commit", lambda database, statements: database.write(run_in, statements)
        yield database_module, "create_engine", lambda *_, **__: None

    def _fences(self):
        """Only watches: the ledger does not say which events a former holder wrote."""
        real_settle = Journal.settle

        def watched_settle(journal, stored):
            key = journal.run_id, journal.invocation
            if stored:
                self._stored[key].append(stored.events)
            else:
                self._world.stored_before_fence[key] = b"".join(self._stored[key])
            real_settle(journal, stored)

        yield Journal, "settle", watched_settle

    def _files(self):
        """A process that ends loses its file locks, by which embedded commands know of a crash."""
        real_open, real_close, real_glob = os.open, os.close, Path.glob

        def tracked_open(*args, **kwargs):
            descriptor, process = real_open(*args, **kwargs), self._world.process
            if process and os.fspath(args[0]).endswith((".new", ".nodes", "recovery")):
                self._descriptors[descriptor] = process
                process.on_exit.append(lambda: close_for(process, descriptor))
            return descriptor

        def close_for(process, descriptor):
            if self._descriptors.get(descriptor) is process:
                tracked_close(descriptor)

        def tracked_close(descriptor):
            self._descriptors.pop(descriptor, None)
            real_close(descriptor)

        yield os, "open", tracked_open
        yield os, "close", tracked_close
        yield Path, "glob", lambda *args: iter(sorted(real_glob(*args)))

    def _logs(self):
        def note(_logger, event, /, **fields):
            self._world.note(f"log {event} {fields}")

        def unexpected(_logger, event, /, exc_info=None, **_):
            error = exc_info if isinstance(exc_info, BaseException) else sys.exception()
            self._world.found_bug(error)

        def error(logger, event, /, **fields):
            (unexpected if "exc_info" in fields else note)(logger, event, **fields)

        yield from [(Logger, "info", note), (Logger, "warning", note)]
        yield from [(Logger, "error", error), (Logger, "exception", unexpected)]

    def _ordered_sets(self):
        """A set of objects is ordered by their addresses. Number them as they are first hashed."""

        def number(thing):
            return self._hashes.setdefault(id(thing), (len(self._hashes), thing))[0]

        class Task(asyncio.Task):
            __hash__ = number

        yield asyncio.tasks, "Task", Task
        yield asyncio, "Task", Task
        for name, module in list(sys.modules.items()):
            for kind in list(vars(module).values()) if name.startswith(_PRODUCT) else ():
                is_own = type(kind) is type and kind.__module__ == name
                if is_own and kind.__hash__ is object.__hash__:
                    yield kind, "__hash__", number
