"""Tells the services who is calling and from which project, for their records and for `last`."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from executor_service.workspaces.git import in_main_checkout
from runtally.client.projects import project_root
from service_kit.environment import user_at_host
from service_kit.errors import InvalidArgument

Headers = tuple[tuple[str, str], ...]


def caller_headers(project: Path | None, user: str = "") -> Headers:
    """The linked worktrees of a repository count as one project."""
    values = {
        "runtally-user": user or user_at_host(),
        "runtally-project": in_main_checkout(project) if project else "",
    }
    return tuple((name, quote(os.fsencode(value))) for name, value in values.items())


class Caller:
    """Its project is the current directory's, until `headers` is set."""

    def __init__(self) -> None:
        self.headers: Headers = ()
        # In place of the system's user.
        self.user = ""

    def sign(self, stub: object) -> None:
        """Make every method of a gRPC stub send the headers."""
        for name, method in list(vars(stub).items()):
            setattr(stub, name, partial(self._call, method))

    def _call(self, method: Any, *args: Any, metadata: Any = None, **options: Any) -> Any:
        if not self.headers:
            project = None
            with suppress(InvalidArgument):  # A run can be named by its id from anywhere.
                project = project_root()
            self.headers = caller_headers(project, self.user)
        headers = dict(self.headers) | dict(tuple(metadata or ()))
        return method(*args, metadata=tuple(headers.items()), **options)
