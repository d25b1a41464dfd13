"""Opens the accounting service, for a server or an embedded command to host."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from accounting_service.prices.source import PriceSource
from accounting_service.rpc.audits import clear_backlog
from accounting_service.rpc.budget_use import measure_budgets
from accounting_service.rpc.servicer import ROLES, Accounting
from accounting_service.store import runs
from accounting_service.store.tables import metadata
from runtally_api.accounting.v1.accounting_pb2 import DESCRIPTOR
from service_kit.database import Database
from service_kit.metrics import before_each_scrape
from service_kit.migrations import Schema, ensure_schema
from service_kit.service import CheckAccess, Service

if TYPE_CHECKING:
    from starlette.types import ASGIApp

SCHEMA = Schema("accounting", metadata, Path(__file__).parent / "migrations", head="0002")


def _microseconds_now() -> int:
    return time.time_ns() // 1000


@asynccontextmanager
async def open_accounting(
    database_url: str, prices_file: Path | None, *, clock: Callable[[], int] = _microseconds_now
) -> AsyncIterator[Service]:
    prices = PriceSource(prices_file)
    with closing(Database(database_url)) as database:
        await ensure_schema(database, SCHEMA)
        await clear_backlog(database)
        accounting = Accounting(database, prices, clock)

        async def check_ready() -> None:
            await database.read(runs.ids_after, "", 1)

        try:
            descriptor = DESCRIPTOR.services_by_name["AccountingService"]
            with before_each_scrape(partial(measure_budgets, database, clock)):
                yield Service(descriptor, accounting, ROLES, check_ready)
        finally:
            await accounting.intake.finish()


@asynccontextmanager
async def open_accounting_server(
    database_url: str, prices_file: Path | None
) -> AsyncIterator[Service]:
    """Adds the OTLP receiver, which embedded commands neither need nor import."""
    from accounting_service.otlp.receiver import Receiver

    async with open_accounting(database_url, prices_file) as service:
        assert isinstance(service.servicer, Accounting)
        with closing(Receiver(service.servicer.intake)) as receiver:

            def http_app(check_access: CheckAccess) -> "ASGIApp":
                from accounting_service.otlp import http

                return http.http_app(receiver, check_access)

            yield replace(service, companions=receiver.grpc_services(service), http_app=http_app)
