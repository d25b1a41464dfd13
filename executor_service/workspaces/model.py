"""Where a run asks to work, and where it does. Both are stored with the run, as JSON."""

from enum import StrEnum

from msgspec import Struct


class WorkspaceRequest(Struct, frozen=True, omit_defaults=True):
    directory: str = ""
    no_worktree: bool = False
    git_url: str = ""
    git_ref: str = ""
    branch: str = ""
    base_branch: str = ""


class WorkspaceKind(StrEnum):
    OWN = "own"
    SHARED = "shared"
    WORKTREE = "worktree"
    CLONE = "clone"
    PARENTS = "parents"


class Workspace(Struct, frozen=True, omit_defaults=True):
    """Where the run's nodes work."""

    kind: WorkspaceKind
    directory: str
    # The top of the git checkout that holds `directory`, if any.
    checkout: str = ""
    branch: str = ""
    base_branch: str = ""
