"""The real services in simulated processes: as servers, or embedded in one command at a time."""

import asyncio
import itertools
from contextlib import AsyncExitStack

from accounting_service.app import open_accounting
from executor_service.app import open_executor
from executor_service.settings import ExecutorSettings
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.executor.v1.executor_pb2 import WatchRunRequest
from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceStub
from service_kit.errors import RuntallyError, Unavailable
from service_kit.statuses import rpc_errors
from tests.simulation.network import Address, Channel
from tests.simulation.scheduler import Process

LEASE_SECONDS = 1.2
_ANSWER_SECONDS = 20


class Program(Process):
    """A process that hosts services until it is told to stop."""

    def __init__(self, world, name, open_services):
        super().__init__(world, name)
        self.ready = False
        # Resolves to the seconds that its nodes have to finish.
        self._stop = self.create_future()
        self.spawn(self._main(open_services))

    def stop(self, grace_seconds=0):
        if not self._stop.done():
            self._stop.set_result(grace_seconds)

    async def _main(self, open_services):
        try:
            async with AsyncExitStack() as stack:
                service = await open_services(stack)
                self.ready = True
                grace_seconds = await self._stop
                if service.drain:
                    await service.drain(grace_seconds)
        except RuntallyError as error:
            self.world.note(f"exits with {error}")
        except Exception as error:
            self.world.found_bug(error)
        self.exit()


class _Deployment:
    def __init__(self, world, executor_database, accounting_database, data_dir):
        self.executor_database = executor_database
        self.accounting_database = accounting_database
        # While it is set, no program that uses this database starts.
        self.restoring = None
        self._world = world
        self._programs = []
        self._numbers = itertools.count(1)
        self._settings = ExecutorSettings(
            executor_database.url,
            data_dir,
            embedded=self.embedded,
            lease_seconds=LEASE_SECONDS,
            max_runs=world.random.choice((1, 2, 32)),
        )

    def programs(self, kind=""):
        return [each for each in self._programs if each.alive and each.name.startswith(kind)]

    def _start(self, kind, open_services):
        self._programs.append(Program(self._world, f"{kind}-{next(self._numbers)}", open_services))
        return self._programs[-1]

    async def _open_accounting(self, stack, address):
        opening = open_accounting(self.accounting_database.url, None)
        address.listen(self._world.process, await stack.enter_async_context(opening))
        return address.service

    async def _open_executor(self, stack, address, accounting):
        channel = Channel(self._world, accounting, reliable=self.embedded, repeats=True)
        opening = open_executor(self._settings, channel, channel)
        address.listen(self._world.process, await stack.enter_async_context(opening))
        return address.service

    async def _ask(self, stub, address, method, request):
        channel = Channel(self._world, address, reliable=self.embedded)
        with rpc_errors():
            return await getattr(stub(channel), method)(request, timeout=_ANSWER_SECONDS)


class Served(_Deployment):
    embedded = False

    def __init__(self, world, *others):
        super().__init__(world, *others)
        self.accounting = Address()
        self._executors = [Address() for _ in range(world.random.choice((1, 2, 2)))]

    def users_of(self, database):
        return self.programs(database.name)

    def start(self):
        self._keep_up("accounting", lambda stack: self._open_accounting(stack, self.accounting))
        for address in self._executors:
            self._keep_up(
                "executor",
                lambda stack, at=address: self._open_executor(stack, at, self.accounting),
            )

    async def ask_executor(self, method, request):
        address = self._world.random.choice(self._executors)
        return await self._ask(ExecutorServiceStub, address, method, request)

    async def ask_accounting(self, method, request):
        return await self._ask(AccountingServiceStub, self.accounting, method, request)

    def _keep_up(self, kind, open_services):
        def again():
            self._world.after(self._world.random.uniform(0.02, 0.4), self._keep_up, *arguments)

        arguments = kind, open_services
        if self.restoring and self.restoring.name == kind:
            again()
        else:
            self._start(kind, open_services).on_exit.append(again)


class Embedded(_Deployment):
    embedded = True

    def users_of(self, database):
        return self.programs()

    def start(self):
        """Nothing runs between commands."""

    async def ask_executor(self, method, request):
        return await self._command(ExecutorServiceStub, method, request)

    async def ask_accounting(self, method, request):
        return await self._command(AccountingServiceStub, method, request)

    async def _command(self, stub, method, request):
        if self.restoring:
            raise Unavailable("a backup is being restored")
        executor, accounting = Address(), Address()

        async def open_both(stack):
            await self._open_accounting(stack, accounting)
            return await self._open_executor(stack, executor, accounting)

        # It counts as an executor, since that is what faults can do to it.
        command = self._start("executor", open_both)
        while command.alive and not command.ready:
            await asyncio.sleep(0.01)
        try:
            address = executor if stub is ExecutorServiceStub else accounting
            response = await self._ask(stub, address, method, request)
            for run in response.runs if method == "WakeRuns" else ():
                # Leaving now would interrupt it.
                await self._watch(executor, run.run_id)
            return response
        finally:
            command.stop()

    async def _watch(self, executor, run_id):
        stub = ExecutorServiceStub(Channel(self._world, executor, reliable=True))
        with rpc_errors():
            async for _ in stub.WatchRun(WatchRunRequest(run_id=run_id)):
                pass
