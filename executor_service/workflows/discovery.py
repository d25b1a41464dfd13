"""Reads a project's workflows from disk. This runs on the client."""

import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from executor_service.workflows.bundle import (
    HOME_SCOPES,
    PROJECT_SCOPES,
    SEARCH_SCOPE,
    SHARED,
    WORKFLOW_SUFFIXES,
    Bundle,
    checked_path,
)
from executor_service.workflows.config import Config, listed, merge_configs, read_config
from executor_service.workflows.limits import MAX_FILE_BYTES
from executor_service.workflows.loader import check_sizes, load_workflow
from runtally_api.executor.v1.executor_pb2 import WorkflowFiles
from service_kit.errors import InvalidArgument, NotFound
from service_kit.home import home_dir, typed_path

_AREAS = ("workflows", "commands", "scripts")
_DEEPEST_FOLDER = 6
_NOT_SOURCES = ("node_modules", "__pycache__", "venv")


class Listed(Struct, frozen=True):
    name: str
    path: Path
    description: str = ""
    # Why it does not load.
    error: str = ""
    warnings: tuple[str, ...] = ()
    # It comes from a folder of `search_path`, whose workflows the project may never run.
    is_borrowed: bool = False


def collect_files(workflow: str, project: Path) -> WorkflowFiles:
    """What a run of `workflow`, a name or the path of a file, can need.

    Raises InvalidArgument; `load_workflow` finds the rest.
    """
    given = Path(os.path.expanduser(workflow))
    if not os.path.isfile(given):
        given = project / given
    is_path = workflow.endswith(WORKFLOW_SUFFIXES) or (os.sep in workflow and os.path.isfile(given))
    if is_path and not os.path.isfile(given):
        raise InvalidArgument(f"there is no file {workflow}")
    disk = _Disk(project)
    key = disk.mount_workflow(given) if is_path else ""
    bundle = Bundle(disk, disk.config)
    try:
        key = key or bundle.workflow(workflow, loosely=not workflow)
    except NotFound as error:
        raise InvalidArgument(str(error)) from None
    return WorkflowFiles(workflow=key, files=_copy(bundle, key))


def project_config(project: Path) -> Config:
    """The project's config together with the user's."""
    return _Disk(project).config


def list_workflows(project: Path, *, provider: str = "", model: str = "") -> list[Listed]:
    """Every workflow that can be run by name, or why it cannot."""
    disk = _Disk(project)
    bundle = Bundle(disk, disk.config)
    found = []
    for key, name in bundle.workflow_names().items():
        entry = Listed(name, disk.paths[key], is_borrowed=key.startswith(SEARCH_SCOPE))
        try:
            loaded = load_workflow(_copy(bundle, key), key, provider=provider, model=model)
            found.append(replace(entry, description=loaded.description, warnings=loaded.warnings))
        except InvalidArgument as error:
            found.append(replace(entry, error=str(error)))
    return sorted(found, key=lambda entry: entry.name)


def _copy(bundle: Bundle, workflow: str) -> dict[str, str]:
    files = {path: bundle.files[path] for path in bundle.closure(workflow)}
    # Only the keys that a run acts on: the files may also hold credentials for other tools.
    config = msgspec.json.encode(msgspec.structs.replace(bundle.config, search_path=())).decode()
    if config != "{}":
        files[f"{PROJECT_SCOPES[0]}/config.yaml"] = config
    check_sizes(files)
    return files


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidArgument(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None


def _scope_in(folder: Path) -> list[Path]:
    """A folder of `search_path` holds `workflows` itself, or is a project."""
    return [folder / name for name in PROJECT_SCOPES if (folder / name).is_dir()] or [folder]


class _Disk(Mapping[str, str]):
    """Every file that could be needed, under its path in a bundle, read when it is asked for."""

    def __init__(self, project: Path) -> None:
        self.paths: dict[str, Path] = {}
        self._project = project = project.resolve()
        self._texts: dict[str, str] = {}
        self._searched = 0
        archon_home = typed_path(os.environ.get("ARCHON_HOME") or "~/.archon", "ARCHON_HOME")
        folders = [*(project / name for name in PROJECT_SCOPES), home_dir(), archon_home]
        configs: list[Config] = []
        for scope, folder in zip((*PROJECT_SCOPES, *HOME_SCOPES), folders, strict=True):
            if not os.path.isdir(folder):
                continue
            self._mount_scope(scope, folder)
            if (file := folder / "config.yaml").is_file():
                configs.append(read_config(str(file), _read_text(file)))
                self._mount_search_path(configs[-1], file, scope in PROJECT_SCOPES)
        self.config = merge_configs(configs)
        if commands := self.config.commands.folder:
            self._mount(checked_path(commands), project / commands, 1, (".md",))

    def _mount_search_path(self, config: Config, file: Path, in_project: bool) -> None:
        for entry in listed(config.search_path):
            folder = (self._project if in_project else file.parent) / os.path.expanduser(entry)
            if not folder.is_dir():
                raise InvalidArgument(f"{file}: `search_path` names {entry}, which is no folder")
            for scope in _scope_in(folder):
                self._mount_searched(scope)

    def _mount_searched(self, folder: Path) -> None:
        self._searched += 1
        self._mount_scope(f"{SEARCH_SCOPE}/{self._searched}", folder)

    def _mount_scope(self, scope: str, folder: Path) -> None:
        for area in _AREAS:
            self._mount(f"{scope}/{area}", folder / area, _DEEPEST_FOLDER)

    def _mount(self, prefix: str, folder: Path, depth: int, suffixes: tuple[str, ...] = ()) -> None:
        try:
            entries = list(os.scandir(folder))
        except OSError:
            return
        for entry in entries:
            is_hidden = entry.name.startswith(".") and entry.name != SHARED
            if is_hidden or entry.name in _NOT_SOURCES:
                continue
            key = posixpath.join(prefix, entry.name)
            if os.path.isfile(entry) and entry.name.endswith(suffixes or ""):
                self.paths[key] = folder / entry.name
            elif depth and os.path.isdir(entry):
                self._mount(key, folder / entry.name, depth - 1, suffixes)

    def mount_workflow(self, file: Path) -> str:
        """Add a file that was given by its path, with the files around it. Returns its key."""
        file = file.parent.resolve() / file.name
        if file not in self.paths.values():
            for parent in file.parents:
                if parent.name in PROJECT_SCOPES and file.is_relative_to(parent / "workflows"):
                    self._mount_searched(parent)
        for key, path in self.paths.items():
            if path == file:
                return key
        inside = file.is_relative_to(self._project)
        key = file.relative_to(self._project).as_posix() if inside else file.name
        prefix = posixpath.dirname(key)
        self._mount(prefix, file.parent, depth=0, suffixes=WORKFLOW_SUFFIXES)
        for area in ("commands", "scripts"):
            self._mount(posixpath.join(prefix, area), file.parent / area, depth=2)
        self.paths[key] = file
        return key

    def __contains__(self, key: object) -> bool:
        """A file that a node names by its path, such as an MCP file, is anywhere in the project."""
        return key in self.paths or os.path.isfile(self._project / str(key))

    def __getitem__(self, key: str) -> str:
        if key not in self._texts:
            self._texts[key] = _read_text(self.paths.get(key) or self._project / key)
        return self._texts[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)
