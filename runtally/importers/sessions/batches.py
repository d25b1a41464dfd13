"""Requests for the ledger, made from the sessions that have changed.

If there is much to read, a process of its own reads it while the ledger commits.
"""

import asyncio
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress

from msgspec import Struct, msgpack

from runtally.importers.sessions.cursors import Cursor
from runtally.importers.sessions.files import AGENTS, LogFile
from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest
from service_kit.errors import Unavailable

_BATCH_BYTES = 2**20
_BATCH_EVENTS = 1000
# Less than this is read before another process could start.
_WORTH_A_PROCESS = 2**26
_HEADER_BYTES = 8


class Work(Struct):
    agent: str
    listing: dict[bytes, list[LogFile]]
    cursors: list[Cursor]

    def new_bytes(self, cursor: Cursor) -> int:
        now = sum(file.size for file in self.listing[cursor.name])
        return max(0, now - sum(file.size for file in cursor.files))


class Batch(Struct):
    # A serialised RecordEventsRequest, and the name of each of its events' session.
    request: bytes = b""
    names: list[bytes] = []
    # Of the sessions that have events here. The last goes on in the next batch if `continued`.
    cursors: list[Cursor] = []
    continued: bool = False
    new_bytes: int = 0
    problems: list[str] = []


def _batches(work: Work) -> Iterator[Batch]:
    from runtally.importers.sessions.reading import SessionReader

    reader = SessionReader(AGENTS[work.agent], work.listing)
    batch, parts, size = Batch(), list[bytes](), 0
    # The first batches are small, so that the ledger can start at once.
    limit = _BATCH_BYTES // 8
    while work.cursors:
        cursor = work.cursors.pop(0)
        batch.new_bytes += work.new_bytes(cursor)
        batch.cursors.append(cursor)
        for event in reader.read(cursor, batch.problems):
            if size > limit or len(parts) >= _BATCH_EVENTS:
                batch.request, batch.continued = b"".join(parts), True
                yield batch
                batch, parts, size = Batch(cursors=[cursor]), [], 0
                limit = min(2 * limit, _BATCH_BYTES)
            # Serialised messages can be joined into one.
            parts.append(RecordEventsRequest(events=[event]).SerializeToString())
            batch.names.append(cursor.name)
            size += len(parts[-1])
    batch.request = b"".join(parts)
    yield batch


async def read_batches(work: Work) -> AsyncGenerator[Batch]:
    if sum(map(work.new_bytes, work.cursors)) < _WORTH_A_PROCESS:
        batches = _batches(work)
        while batch := await asyncio.to_thread(next, batches, None):
            yield batch
        return
    pipe = asyncio.subprocess.PIPE
    # In its own session Ctrl-C does not reach it. If we are killed, its next write ends it.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", f"{__package__}.worker"),
        stdin=pipe,
        stdout=pipe,
        limit=2**23,
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(msgpack.encode(work))
        process.stdin.close()
        while size := int.from_bytes(await process.stdout.readexactly(_HEADER_BYTES)):
            yield msgpack.decode(await process.stdout.readexactly(size), type=Batch)
    except asyncio.IncompleteReadError:
        raise Unavailable("the process that reads the logs ended early; import again") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.stdout.read()
        await process.wait()


def serve_batches() -> None:
    """The other end of `read_batches`. Each batch follows its length, and 0 ends them."""
    work = msgpack.decode(sys.stdin.buffer.read(), type=Work)
    for batch in _batches(work):
        encoded = msgpack.encode(batch)
        sys.stdout.buffer.write(len(encoded).to_bytes(_HEADER_BYTES) + encoded)
        sys.stdout.buffer.flush()
    sys.stdout.buffer.write(bytes(_HEADER_BYTES))
