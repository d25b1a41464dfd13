"""Who is calling a server, and which roles may call each kind of RPC."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import unquote

_MAX_HEADER_CHARACTERS = 600


class Role(StrEnum):
    SPEND = "spend"
    READ = "read"
    RUN = "run"
    WRITE = "write"
    OPERATE = "operate"


Roles = frozenset[Role]

MAY_READ_FIGURES: Roles = frozenset(Role)
MAY_READ_RUNS = MAY_READ_FIGURES - {Role.SPEND}
MAY_RECORD = frozenset({Role.RUN, Role.WRITE, Role.OPERATE})
MAY_STEER = frozenset({Role.RUN, Role.OPERATE})
MAY_EXECUTE = frozenset({Role.WRITE, Role.OPERATE})
MAY_OPERATE = frozenset({Role.OPERATE})


def labels_of(user: str, team: str) -> dict[str, str]:
    """Those that a token with these names puts on whatever it starts or records.

    A token that a team shares counts as one user, so that its client cannot choose a user's budget.
    """
    return {key: name for key, name in (("user", user or team), ("team", team)) if name}


@dataclass(frozen=True, slots=True)
class Grant:
    """What a token stands for. The default is that of a Unix socket's owner."""

    role: Role = Role.OPERATE
    user: str = ""
    team: str = ""


@dataclass(frozen=True, slots=True)
class Caller:
    grant: Grant = Grant()
    # The rest is what the client sent: its token, and who and where it says it is.
    token: str = field(default="", repr=False)
    stated_user: str = ""
    project: str = ""

    @classmethod
    def of(cls, grant: Grant, headers: Mapping[str, str]) -> "Caller":
        user, project = (
            unquote(headers.get(name, ""))[:_MAX_HEADER_CHARACTERS].replace("\0", "")
            for name in ("runtally-user", "runtally-project")
        )
        return cls(grant, headers.get("authorization", "").partition(" ")[2].strip(), user, project)

    @property
    def user(self) -> str:
        return self.grant.user or self.stated_user

    @property
    def team(self) -> str:
        return self.grant.team

    @property
    def labels(self) -> dict[str, str]:
        return labels_of(self.grant.user, self.grant.team)

    @property
    def only_team(self) -> str | None:
        """The team whose runs it is confined to, or None if it sees every team's."""
        return self.grant.team if self.grant.role is Role.RUN else None
