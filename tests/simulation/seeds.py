"""Plays seeds: each builds a world, lets people and faults loose in it, and checks the books."""

import asyncio
import gc
import shutil
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from tests.simulation import steps
from tests.simulation.books import Books
from tests.simulation.databases import MemoryDatabase
from tests.simulation.deployments import Embedded, Served
from tests.simulation.faults import Faults
from tests.simulation.jobs import Job
from tests.simulation.people import Person
from tests.simulation.rules import BUG
from tests.simulation.scheduler import Process, World
from tests.simulation.seams import Seams
from tests.simulation.workflows import Workflow

_IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


@dataclass
class Outcome:
    seed: int
    faults: Counter
    # How much was done and checked.
    counts: Counter
    findings: list[tuple[str, str]]
    trace: list[str]


class Player:
    def __init__(self, seams):
        self._seams = seams
        self._empty = {}
        # It creates the tables, and fills the caches that would set a first seed apart.
        self._play(world := World(0), _warm_up, self._keep_empty_databases)
        assert self._empty, world.findings
        gc.freeze()

    def play(self, seed, tracing=False, favoured=()):
        world = World(seed, tracing, favoured)
        counts = self._play(world, _story) or Counter()
        return Outcome(seed, world.faults, counts, world.findings[:], (world.trace or [])[:])

    def tidy(self, thoroughly=False):
        """No collection runs during a seed, so what it made is all in the youngest generation."""
        self._seams.enter(World(0), [])
        steps.JOBS = {}
        gc.collect(2 if thoroughly else 0)

    def _keep_empty_databases(self, databases):
        self._empty = {database.name: database.back_up() for database in databases}

    def _play(self, world, story, *arguments):
        names = ("executor", "accounting")
        databases = [MemoryDatabase(world, name, self._empty.get(name)) for name in names]
        folder = Path(tempfile.mkdtemp(prefix="runtally-simulation-", dir=_IN_MEMORY))
        self._seams.enter(world, databases)
        try:
            main = Process(world, "people").spawn(story(world, databases, folder, *arguments))
            return world.run_until(main)
        except Exception:
            return world.found(BUG, traceback.format_exc())
        finally:
            self._seams.leave()
            shutil.rmtree(folder)
            for database in databases:
                database.close()


@contextmanager
def player():
    """It takes over this process's clocks and garbage collector, so give it a process."""
    seams = Seams()
    gc.disable()
    # The tasks that a seed leaves behind complain when they are collected.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    with seams.in_place(), patch.object(sys, "unraisablehook", lambda _: None):
        yield Player(seams)


async def _story(world, databases, folder):
    random = world.random
    deployment = random.choice((Served, Served, Embedded))(world, *databases, folder)
    jobs = [Job(world, str(n), Workflow(random)) for n in range(random.choice((1, 1, 1, 2)))]
    faults = Faults(world, deployment, jobs)
    books = Books(world, deployment, jobs, faults)
    people = _people(world, deployment, jobs, books)
    deployment.start()
    working = asyncio.gather(*[person.see_it_through() for person in people])
    await asyncio.gather(working, faults.strike_during(working))
    world.chances.clear()
    if faults.restore:
        # It may have brought back runs that had ended.
        await asyncio.gather(*[person.see_it_through() for person in people])
    await books.check_at_the_end()
    counts = Counter({f"{kind} totals": number for kind, number in books.totals_seen.items()})
    counts.update(runs=len(jobs), attempts=sum(len(job.works) for job in jobs))
    return counts


def _people(world, deployment, jobs, books):
    steps.JOBS = {job.name: job for job in jobs}
    for job in jobs if world.trace is not None else ():
        for path, text in job.workflow.files({}).items():
            world.note(f"job {job.name} has {path}: {text}")
    return [Person(world, deployment, job, books) for job in jobs]


async def _warm_up(world, databases, folder, on_created):
    deployment = Served(world, *databases, folder)
    deployment.start()
    await asyncio.sleep(0.5)
    on_created(databases)
    jobs = [Job(world, str(n), Workflow(world.random)) for n in range(4)]
    books = Books(world, deployment, jobs, Faults(world, deployment, jobs))
    world.chances.clear()
    for person in _people(world, deployment, jobs, books):
        await person.see_it_through()
