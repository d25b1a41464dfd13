"""The copies of workflow files that runs execute. Runs with the same files share one."""

from collections.abc import Iterable, Mapping
from hashlib import sha256

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, bindparam, select

from executor_service.store import tables
from service_kit.statements import Statement, inserting_new

_INSERT = inserting_new(tables.files)
_CONTENT = select(tables.files.c.content).where(tables.files.c.digest == bindparam("digest"))


class Files(Struct, frozen=True):
    by_path: Mapping[str, str]
    digest: str
    content: bytes

    @classmethod
    def of(cls, by_path: Mapping[str, str]) -> "Files":
        ordered = dict(sorted(by_path.items()))
        content = msgspec.json.encode(ordered)
        return cls(ordered, sha256(content).hexdigest(), content)


def insertion(copies: Iterable[Files]) -> Statement:
    distinct = {files.digest: files.content for files in copies}
    return _INSERT.of([{"digest": key, "content": distinct[key]} for key in sorted(distinct)])


def load(connection: Connection, digest: str) -> Files:
    content = connection.execute(_CONTENT, {"digest": digest}).scalar_one()
    return Files(msgspec.json.decode(content), digest, content)
