"""VerifyLedger and RebuildLedger. Events go on arriving between their transactions."""

from accounting_service.store import audit
from accounting_service.store.audit import RUNS_AT_ONCE, Findings
from runtally_api.accounting.v1.spend_pb2 import Audit
from service_kit.database import Database
from service_kit.errors import FailedPrecondition

_MOST_ROUNDS = 5


async def verify(database: Database) -> Audit:
    return _message(await database.read(audit.examine))


async def rebuild(database: Database, now: int) -> Audit:
    """Runs come first: while one is wrong, its new events make the sums wrong again."""
    first = findings = await database.read(audit.examine)
    for _ in range(_MOST_ROUNDS):
        for start in range(0, len(findings.wrong_runs), RUNS_AT_ONCE):
            some = findings.wrong_runs[start : start + RUNS_AT_ONCE]
            await database.write(audit.repair_runs, some)
        if not findings.count or (
            not findings.wrong_runs and await database.write(audit.repair_sums, findings, now)
        ):
            return _message(first)
        findings = await database.read(audit.examine)
    raise FailedPrecondition(
        "the sums went wrong again while they were rebuilt; make sure that all replicas are of one "
        "version, and that nothing else writes to the database"
    )


async def clear_backlog(database: Database) -> None:
    """Finishes a migration. It goes on where a killed process left off, and replicas share it."""
    while await database.read(audit.next_of_backlog):
        await database.write(audit.take_from_backlog)


def _message(findings: Findings) -> Audit:
    return Audit(
        runs=findings.runs,
        events=findings.events,
        difference_count=findings.count,
        differences=findings.described,
    )
