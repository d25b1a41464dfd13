"""Where a run's files lie under the executor's data directory."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from executor_service.graph.fingerprints import short_hash
from executor_service.workspaces.model import Workspace
from executor_service.workspaces.snapshots import SnapshotStore
from service_kit.errors import InvalidArgument
from service_kit.home import private_dir


@dataclass
class RunFolders:
    """Each folder but `root` and `artifacts_path` is created when it is first asked for."""

    data_dir: Path
    run_id: str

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

    def snapshots(self, workspace: Workspace | None) -> SnapshotStore | None:
        """None outside git."""
        checkout = workspace and workspace.checkout
        return SnapshotStore(self.root, Path(checkout)) if checkout else None

    @property
    def shared_sessions(self) -> Path:
        """Those of all runs, since a session can outlive its run. It may not exist."""
        return self.data_dir / "sessions"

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
        for name, text in by_path.items():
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

    def _made(self, name: str) -> Path:
        return private_dir(private_dir(self.root) / name)
