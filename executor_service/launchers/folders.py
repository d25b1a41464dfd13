"""Where a run's files lie under the executor's data directory."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from executor_service.graph.fingerprints import short_hash
from executor_service.lifecycle.run import Run
from executor_service.workspaces.removing import remove_tree
from service_kit.errors import InvalidArgument
from service_kit.home import private_dir

_NO_TEAM = "default"
_DNS_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def team_name(team: str) -> str:
    """A team as folders and Kubernetes objects name it. No two teams get the same name."""
    if not team:
        return _NO_TEAM
    if _DNS_LABEL.fullmatch(team) and team != _NO_TEAM:
        return team
    words = re.findall(r"[a-z0-9]+", team.lower()[:40])
    return "-".join([*words, short_hash(team)[:12]])


@dataclass
class RunFolders:
    """Each folder but `root` and `artifacts_path` is created when it is first asked for."""

    # Holds `runs`, `workspaces` and `locks`.
    data_dir: Path
    run_id: str
    # Holds `state` and `sessions`, which outlive a run. By default, `data_dir` does.
    team_dir: Path | None = None
    # False where the paths are only named, because the run's pod makes the folders.
    creates: bool = True

    @classmethod
    def of(cls, data_dir: Path, run: Run) -> "RunFolders":
        """A run with a pod has a data directory of its own, inside its team's folder."""
        if not run.request.pod_folder:
            return cls(data_dir, run.id)
        team_dir = data_dir / "teams" / team_name(run.team)
        return cls(team_dir / run.request.pod_folder, run.id, team_dir)

    def beside(self, run_id: str) -> "RunFolders":
        """Those of a fork or its original."""
        return RunFolders(self.data_dir, run_id, self.team_dir, self.creates)

    def made(self, path: Path) -> Path:
        return private_dir(path) if self.creates else path

    @cached_property
    def root(self) -> Path:
        return self.data_dir / "runs" / self.run_id

    @property
    def artifacts_path(self) -> Path:
        return self.root / "artifacts"

    @cached_property
    def artifacts(self) -> Path:
        return self._made(self.artifacts_path.name)

    @cached_property
    def logs(self) -> Path:
        return self._made("logs")

    @cached_property
    def attempts(self) -> Path:
        """Transcripts and usage files."""
        return self._made("attempts")

    @property
    def last_summary(self) -> Path:
        """What the run had changed when its pod left it. It goes with the snapshots."""
        return self.root / "snapshots" / "summary"

    @property
    def states(self) -> Path:
        """Holds each $STATE_DIR. It may not exist."""
        return (self.team_dir or self.data_dir) / "state"

    @property
    def shared_sessions(self) -> Path:
        """Those of many runs, since a session can outlive its run. It may not exist."""
        return (self.team_dir or self.data_dir) / "sessions"

    def session_note(self, key: str, which: str) -> Path:
        """Holds the id of a session that a `persist_session` node had. It may not exist."""
        return self.root / f"session-{short_hash(key)}.{which}"

    def scratch_dir(self, node_id: str, iteration: str, invocation: int, attempt: int) -> Path:
        return self.usage_file(node_id, iteration, invocation, attempt).with_suffix(".scratch")

    def usage_file(self, node_id: str, iteration: str, invocation: int, attempt: int) -> Path:
        return self.attempts / f"{short_hash(node_id, iteration)}-{invocation}-{attempt}.usage"

    def left_behind(
        self, node_id: str, iteration: str, invocation: int, suffix: str
    ) -> dict[int, Path]:
        """A node's `usage` files or `scratch` folders of one invocation, by attempt."""
        pattern = f"attempts/{short_hash(node_id, iteration)}-{invocation}-*.{suffix}"
        return {int(path.stem.rpartition("-")[2]): path for path in self.root.glob(pattern)}

    def write_files(self, digest: str, by_path: Mapping[str, str]) -> Path:
        folder = self._made(f"files-{digest[:12]}")
        for name, text in by_path.items() if self.creates else ():
            path = (folder / name).resolve()
            if not path.is_relative_to(folder.resolve()):
                raise InvalidArgument(f"the file {name!r} lies outside the workflow's files")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        return folder

    def write_typed_output(self, node_id: str, output_type: str, output: str) -> None:
        stem, content = quote(node_id, safe=""), output.encode(errors="replace")
        folder = self.artifacts / "nodes"
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder / f"{stem}.md").write_bytes(content)
        about = {
            "nodeId": node_id,
            "outputType": output_type,
            "path": str(folder / f"{stem}.md"),
            "runId": self.run_id,
            "producedAt": datetime.now(UTC).isoformat(),
            "size": len(content),
        }
        (folder / f"{stem}.meta.json").write_text(json.dumps(about))

    def remove_snapshots(self) -> None:
        """What a node has made of `root` is not followed, since it may be a link."""
        with suppress(OSError):
            root = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                shutil.rmtree("snapshots", dir_fd=root)
            finally:
                os.close(root)
        self._remove_if_empty()

    def remove(self) -> None:
        """Raises OSError for what is left."""
        remove_tree(self.root)
        self._remove_if_empty()

    def _remove_if_empty(self) -> None:
        """A pod's data directory goes with the last of its runs and workspaces."""
        left = (any((self.data_dir / name).glob("*")) for name in ("runs", "workspaces"))
        if self.team_dir and not any(left):
            remove_tree(self.data_dir)

    def _made(self, name: str) -> Path:
        return self.made(self.made(self.root) / name)
