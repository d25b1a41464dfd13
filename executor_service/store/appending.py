"""Appends to the outbox, checking the fence in the same transaction."""

from collections.abc import Sequence
from functools import cache

from executor_service.store.committing import committing_to
from executor_service.store.outbox import Parcel
from executor_service.store.statements import Statement
from service_kit.database import Database
from service_kit.errors import RuntallyError, Unavailable

# A parcel, and whether it may be stored only while its invocation holds the run.
Offer = tuple[Parcel, bool]

_COLUMNS = ", ".join(Parcel._fields)
_POSTGRES_OFFER = "(?::text, ?::int, ?::int, ?::float8, ?::bytea, ?::bool)"


class Appender:
    def __init__(self, database: Database) -> None:
        self._is_sqlite = database.is_sqlite
        self._connection = committing_to(database)

    async def append(self, offers: Sequence[Offer], alone: bool = False) -> int:
        """Commit, and return how many parcels passed the fence. Appending again is harmless."""
        values: list[object] = []
        # Runs are locked by id, as for a change of status, so that the two cannot deadlock.
        for parcel, needs_lease in sorted(offers):
            values += parcel
            values.append(needs_lease)
        statement = Statement(_append_sql(len(offers), self._is_sqlite), values)
        try:
            return (await self._connection.commit([statement], alone))[0].rows
        except RuntallyError:
            raise
        except Exception as error:
            # Whatever it was, the events must be offered again.
            raise Unavailable(f"the database failed: {error}") from None

    async def close(self) -> None:
        await self._connection.close()


@cache
def _append_sql(count: int, sqlite: bool) -> str:
    offer, lock = ("(?, ?, ?, ?, ?, ?)", "") if sqlite else (_POSTGRES_OFFER, "FOR SHARE")
    # A commit whose answer was lost is made again, perhaps after a takeover. It still stands.
    return f"""
        INSERT INTO executor_outbox ({_COLUMNS})
        WITH offer ({_COLUMNS}, needs_lease) AS (VALUES {", ".join([offer] * count)})
        SELECT {_COLUMNS} FROM offer
        WHERE NOT needs_lease OR (
            SELECT run.invocation = offer.invocation AND run.status = 'running'
            FROM executor_runs AS run WHERE run.id = offer.run_id {lock}
        ) OR EXISTS (
            SELECT 1 FROM executor_outbox AS stored
            WHERE (stored.run_id, stored.invocation, stored.last_sequence)
                = (offer.run_id, offer.invocation, offer.last_sequence)
            UNION ALL SELECT 1 FROM executor_shipped AS gone
            WHERE (gone.run_id, gone.invocation) = (offer.run_id, offer.invocation)
                AND gone.last_sequence >= offer.last_sequence
        )
        ON CONFLICT (run_id, invocation, last_sequence) DO UPDATE SET events = excluded.events
    """
