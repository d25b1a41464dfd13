"""Whether a server can do its job, told over gRPC's health protocol."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from service_kit.errors import NotFound, RuntallyError
from service_kit.logs import get_logger
from service_kit.reflection import add_reflection
from service_kit.service import Service
from service_kit.statuses import abort

CHECK_TIMEOUT_SECONDS = 2.0
WATCH_INTERVAL_SECONDS = 1.0

log = get_logger(__name__)

_Response = health_pb2.HealthCheckResponse


class Readiness:
    """Asks the services at each probe, so that an idle server does nothing."""

    def __init__(self) -> None:
        self._services: Sequence[Service] = ()
        self._fixed_problem = "starting"
        self._check: asyncio.Task[str] | None = None
        self._last_problem = ""

    def started(self, services: Sequence[Service]) -> None:
        self._services, self._fixed_problem = services, ""

    def stopping(self) -> None:
        self._fixed_problem = "shutting down"

    async def is_ready(self) -> bool:
        """The reason goes to the log, not to the prober, who has shown no token."""
        problem = await self._problem()
        if problem != self._last_problem:
            log.info("readiness_changed", ready=not problem, reason=problem or None)
            self._last_problem = problem
        return not problem

    async def _problem(self) -> str:
        if self._fixed_problem:
            return self._fixed_problem
        # Probes need no token, so they share one check rather than each taking a connection.
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._ask_services())
        try:
            return await asyncio.wait_for(asyncio.shield(self._check), CHECK_TIMEOUT_SECONDS)
        except TimeoutError:
            return f"the readiness check took over {CHECK_TIMEOUT_SECONDS:g} s"

    async def _ask_services(self) -> str:
        try:
            for service in self._services:
                await service.check_ready()
        except RuntallyError as error:
            return str(error) or error.status
        return ""

    def add_health_and_reflection(
        self, server: grpc.aio.Server, services: Sequence[Service]
    ) -> None:
        names = [service.descriptor.full_name for service in services]
        health: Any = _Health(self, {"", *names})
        health_pb2_grpc.add_HealthServicer_to_server(health, server)
        add_reflection(server, [*names, "grpc.health.v1.Health"])


class _Health:
    def __init__(self, readiness: Readiness, names: set[str]) -> None:
        self._readiness, self._names = readiness, names

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service not in self._names:
            await abort(context, NotFound("this server has no such service"))
        return await self._response(request.service)

    async def List(self, request: Any, context: Any) -> Any:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "use Check")

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        last = None
        while True:
            if (response := await self._response(request.service)) != last:
                yield (last := response)
            await asyncio.sleep(WATCH_INTERVAL_SECONDS)

    async def _response(self, name: str) -> Any:
        if name not in self._names:
            return _Response(status=_Response.SERVICE_UNKNOWN)
        ready = await self._readiness.is_ready()
        return _Response(status=_Response.SERVING if ready else _Response.NOT_SERVING)
