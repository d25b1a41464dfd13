"""Importing a project's modules, without one project seeing another's in their place.

The first project of a process is put at the end of `sys.path`, so that pickling and other imports
by name work as usual and it can hide nothing of ours. A module whose name is taken, and every
module of a later project, is imported under a package of that project's own.
"""

import builtins
import importlib
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType

_lock = threading.Lock()
_projects: dict[Path, "_Project"] = {}


def import_from_project(name: str, directory: Path | None) -> ModuleType:
    with _lock:  # Two threads that do this at once can get a KeyError.
        importlib.invalidate_caches()
    if directory is None:
        return importlib.import_module(name)
    with _lock:
        if directory not in _projects:
            if not _projects:
                sys.path.append(str(directory))
            _projects[directory] = _Project(directory, f"runtally_project_{len(_projects)}")
    project = _projects[directory]
    return importlib.import_module(project.full_name(name, over_standard_library=True))


class _Project:
    def __init__(self, directory: Path, package: str) -> None:
        self._path = [str(directory)]
        self._package = package
        self._builtins = {**vars(builtins), "__import__": self._import}
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = self._path
        sys.modules[package] = module_from_spec(spec)
        sys.meta_path.insert(0, self)

    def full_name(self, name: str, over_standard_library: bool = False) -> str:
        top = name.partition(".")[0]
        private = f"{self._package}.{top}" in sys.modules or self._needs_own_name(top)
        if private and (over_standard_library or top not in sys.stdlib_module_names):
            return f"{self._package}.{name}"
        return name

    def _needs_own_name(self, top: str) -> bool:
        own = PathFinder.find_spec(top, self._path)
        if own is None:
            return False
        usual = (
            getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
        )
        if usual is None:
            return True
        if own.has_location:
            return usual.origin != own.origin
        # A folder without __init__.py gives way to a real module, unless that is another project's.
        places = [Path(place).parent for place in usual.submodule_search_locations or ()]
        if usual.origin and not places:
            places = [Path(usual.origin).parent]
        return any(place in _projects and [str(place)] != self._path for place in places)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(f"{self._package}."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._builtins)
        return spec

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """The `import` statement of this project's modules, at any time and in any thread."""
        full_name = name if level else self.full_name(name)
        module = builtins.__import__(full_name, globals, locals, fromlist, level)
        if full_name == name or fromlist:
            return module
        return sys.modules[f"{self._package}.{name.partition('.')[0]}"]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, own_builtins: dict[str, object]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
