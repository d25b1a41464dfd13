"""Which runs share $STATE_DIR and the conversations that `persist_session` keeps."""

from pathlib import Path

from executor_service.graph.fingerprints import short_hash
from executor_service.workspaces.git import in_main_checkout
from executor_service.workspaces.model import Origin, Workspace, WorkspaceRequest


def state_key(request: WorkspaceRequest, workspace: Workspace, workflow_name: str) -> str:
    """Give it those of the top-level run. Only runs of version 0.1 go by their workflow's name."""
    return workspace.state_key or short_hash(request.git_url or request.directory or workflow_name)


def new_state_key(source: Path | Origin) -> str:
    """For a run in a given directory, or else for one that has only its files."""
    if isinstance(source, Path):
        return short_hash(str(in_main_checkout(source)))
    # A workflow of a known project keeps its state when it is edited. Any other file's path says
    # nothing about where it came from, so only its content tells it from another.
    of_project = source.project and source.source_path.startswith((".runtally/", ".archon/"))
    borrowed = source.source_path.startswith(".runtally/search/")
    content = "" if of_project and not borrowed else source.files_digest
    return short_hash(source.owner, source.project, source.source_path, content)
