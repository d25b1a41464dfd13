"""The copies of workflow files that runs execute. Runs with the same files share one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256

import msgspec
from sqlalchemy import Connection, select

from executor_service.store import tables
from executor_service.store.statements import Statement, insert_sql

_INSERT = insert_sql(tables.files.name, ["digest", "content"])


@dataclass(frozen=True, slots=True)
class Files:
    by_path: Mapping[str, str]
    digest: str
    content: bytes

    @classmethod
    def of(cls, by_path: Mapping[str, str]) -> "Files":
        ordered = dict(sorted(by_path.items()))
        content = msgspec.json.encode(ordered)
        return cls(ordered, sha256(content).hexdigest(), content)


def insertions(copies: Iterable[Files]) -> list[Statement]:
    distinct = {files.digest: files.content for files in copies}
    return [Statement(_INSERT, row) for row in sorted(distinct.items())]


def load(connection: Connection, digest: str) -> Files:
    query = select(tables.files.c.content).where(tables.files.c.digest == digest)
    content = connection.execute(query).scalar_one()
    return Files(msgspec.json.decode(content), digest, content)
