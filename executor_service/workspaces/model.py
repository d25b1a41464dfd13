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
    # What the checkout held when the run began, such as "origin/main", and that commit.
    start_ref: str = ""
    start_commit: str = ""
    # Read it with `state.state_key`, which knows what an empty one means.
    state_key: str = ""
    # Which of the folders that are made on first use were seen to exist. See `losses`.
    had_directory: bool = False
    had_artifacts: bool = False


class Origin(Struct, frozen=True):
    """Who started a run, and from which files."""

    owner: str = ""
    project: str = ""
    # The workflow's path among the run's files.
    source_path: str = ""
    files_digest: str = ""
