"""What goes wrong. Each seed has its own mix, so that no kind of fault always masks another."""

import asyncio
import math
from dataclasses import dataclass

from tests.simulation.deployments import LEASE_SECONDS
from tests.simulation.rules import ENDS

# The highest chance of each small fault, at each opportunity.
_SMALL_FAULTS = {
    "failed transaction": 0.04,
    "lost answer to a commit": 0.08,
    "slow transaction": 0.02,
    "dropped message": 0.05,
    "repeated message": 0.1,
    "slow message": 0.04,
    "failed node": 0.5,
    "slow node": 0.15,
    "used-up quota": 0.4,
    "fresh resume": 0.1,
    "tight budget": 0.25,
    "edit": 0.6,
    "second answer": 0.6,
    "second resume": 0.3,
    "resume at a pause": 0.4,
    "rejection": 0.15,
    "cancel": 0.1,
}


@dataclass
class Restore:
    database: str
    backed_up: float
    restored: float = math.inf


class Faults:
    def __init__(self, world, deployment, jobs):
        # The spans of time in which a process may have lost what it had not yet stored.
        self.upsets = []
        self.restore = None
        self._world = world
        self._random = world.random
        self._deployment = deployment
        self._jobs = jobs
        for name, chance in _SMALL_FAULTS.items():
            if name in world.favoured:
                world.chances[name] = chance
            elif self._random.random() < 0.7:
                world.chances[name] = self._random.uniform(chance / 4, chance)

    async def strike_during(self, people):
        """Returns once all that was broken has been mended."""
        random = self._random
        kinds = [self._crash, self._crash, self._shut_down, self._freeze, self._jump_clocks]
        kinds += [self._skew_clock, self._cut_off]
        async with asyncio.TaskGroup() as faults:
            if database := self._database_to_restore():
                faults.create_task(self._restore_backup(database, people))
            for _ in range(random.choice((0, 1, 2, 3, 5))):
                await self._let_work_happen(people)
                if not people.done() and (programs := self._deployment.programs()):
                    executors = self._deployment.programs("executor") or programs
                    victim = random.choice(executors if random.random() < 0.6 else programs)
                    faults.create_task(self._upsetting(random.choice(kinds)(victim)))

    async def _let_work_happen(self, people):
        """Counted in commits, so that faults land where there is something to break."""
        commits = self._world.commits + self._random.randint(1, 25)
        while self._world.commits < commits and not people.done():
            await asyncio.sleep(self._random.uniform(0, 0.02))

    async def _upsetting(self, fault):
        span = [self._world.now, math.inf]
        self.upsets.append(span)
        await fault
        span[1] = self._world.now

    async def _crash(self, program):
        self._world.fault("crash", program.name)
        program.exit()

    async def _shut_down(self, program):
        self._world.fault("shutdown", program.name)
        program.stop(0 if self._deployment.embedded else self._random.choice((0, 0.05, 0.5)))
        deadline = self._world.now + 30
        while program.alive and self._world.now < deadline:
            await asyncio.sleep(0.02)
        if program.alive:
            self._world.found(ENDS, f"{program} does not shut down")

    async def _freeze(self, program):
        self._world.fault("freeze", program.name)
        program.frozen = True
        await self._a_while()
        program.thaw()

    async def _jump_clocks(self, _program):
        """As after a laptop's sleep, or a correction. Monotonic clocks do not notice."""
        seconds = self._random.choice((600, 600, 2, -2))
        self._world.fault("clock jump", f"{seconds} s")
        self._world.wall_offset += seconds

    async def _skew_clock(self, program):
        program.skew = self._random.uniform(-6, 6)
        self._world.fault("clock skew", f"{program} {program.skew:.1f} s")

    async def _cut_off(self, program):
        deployment = self._deployment
        targets = {"executor database": deployment.executor_database}
        if deployment.embedded or program.name.startswith("accounting"):
            targets["accounting database"] = deployment.accounting_database
        else:
            targets["accounting"] = deployment.accounting
        if program.name.startswith("accounting"):
            del targets["executor database"]
        name = self._random.choice(list(targets))
        self._world.fault("partition", f"{program} from the {name}")
        targets[name].cut_off.append(program)
        await self._a_while()
        targets[name].cut_off.remove(program)

    async def _a_while(self):
        await asyncio.sleep(self._random.uniform(0.1, 2 * LEASE_SECONDS))

    def _database_to_restore(self):
        both = [self._deployment.executor_database, self._deployment.accounting_database]
        favoured = [db for db in both if f"{db.name} database restored" in self._world.favoured]
        return self._random.choice(favoured or [*both, *[None] * 6])

    async def _restore_backup(self, database, people):
        world, deployment = self._world, self._deployment
        while not all(job.run_id for job in self._jobs) and not people.done():
            await asyncio.sleep(0.01)
        if self._random.random() < 0.5:
            await self._let_work_happen(people)
        world.note(f"the {database.name} database is backed up")
        backup, editions = database.back_up(), [job.edition for job in self._jobs]
        self.restore = Restore(database.name, world.now)
        for _ in range(self._random.randint(1, 3)):
            await self._let_work_happen(people)
        deployment.restoring = database
        for program in deployment.users_of(database):
            stop = self._random.choice((self._crash, self._shut_down))
            await self._upsetting(stop(program))
        world.fault(f"{database.name} database restored")
        database.restore(backup)
        self.restore.restored, deployment.restoring = world.now, None
        if database is deployment.executor_database:
            for job, edition in zip(self._jobs, editions, strict=True):
                job.edition = edition
                # A resume that was queued when the backup was made is carried out again.
                job.stray_resumes += bool(job.resumes)
