"""Finds workflows, commands and scripts among files that are laid out as in a project.

The same look-ups serve the files on a client's disk and the copy that a run keeps.
"""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from executor_service.expressions.references import PACK_DIR
from executor_service.nodes.kind import Need
from executor_service.workflows.config import Config
from executor_service.workflows.document import Document, read_document
from executor_service.workflows.problems import suggestion
from executor_service.workflows.yaml_text import top_level_text
from service_kit.errors import InvalidArgument, NotFound, RuntallyError

# Strongest first. The folders of `search_path` come last, numbered from 1.
PROJECT_SCOPES = (".runtally", ".archon")
HOME_SCOPES = (".runtally/home", ".archon/home")
SEARCH_SCOPE = ".runtally/search"
WORKFLOW_SUFFIXES = (".yaml", ".yml")
# The folder of a pack that holds what its workflows have in common.
SHARED = ".shared"

_IN_SCOPE = re.compile(
    rf"(\.(?:runtally|archon)(?:/home)?|{re.escape(SEARCH_SCOPE)}/[0-9]{{1,4}})"
    r"/(workflows|commands|scripts)/(.+)"
)
_BUNDLED_HINT = "; if it comes with Archon, name a checkout under `search_path` in config.yaml"
_SCRIPT_SUFFIXES = (".ts", ".js", ".py")
_MODULE_SUFFIXES = (*_SCRIPT_SUFFIXES, ".tsx", ".jsx", ".mjs", ".cjs", ".mts")
_WORD = re.compile(r"[\w-]+")


def checked_path(path: str) -> str:
    """The path in its plain form, if it stays inside the project."""
    plain = posixpath.normpath(path)
    if plain.startswith("/") or plain.split("/")[0] in (".", "..") or re.search(r"[\\\0]", plain):
        raise InvalidArgument(f"{path!r} must be a relative path that stays inside the project")
    return plain


def pack_of(path: str) -> str:
    """The folder `workflows/PACK`, if the file lies in a folder of that pack."""
    match = _IN_SCOPE.fullmatch(path)
    if match is None or match[2] != "workflows" or match[3].count("/") < 2:
        return ""
    return path[: path.index("/", match.start(3))]


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _strength(scope: str) -> int:
    named = (*PROJECT_SCOPES, *HOME_SCOPES)
    return named.index(scope) if scope in named else len(named) + int(posixpath.basename(scope))


class Bundle:
    def __init__(self, files: Mapping[str, str], config: Config) -> None:
        self.files = files
        self.config = config
        self._named: dict[tuple[str, str], dict[str, str]] = {}
        self._script_files: dict[str, list[str]] = {}
        self._documents: dict[str, Document] = {}

    def document(self, path: str) -> Document:
        if path not in self._documents:
            self._documents[path] = read_document(path, self.files[path])
        return self._documents[path]

    @cached_property
    def _scopes(self) -> list[str]:
        found = {match[1] for path in self.files if (match := _IN_SCOPE.fullmatch(path))}
        return sorted(found, key=_strength)

    @cached_property
    def _workflows(self) -> dict[str, tuple[str, int]]:
        """By path, strongest first: the workflow's name and the strength of its scope."""
        ranked = []
        for path in self.files:
            if not path.endswith(WORKFLOW_SUFFIXES):
                continue
            match = _IN_SCOPE.fullmatch(path)
            if match is None:
                # Outside the usual folders, only a name tells a workflow from other YAML.
                if self._name_in(path) and not path.endswith("/config.yaml"):
                    ranked.append((-1, path))
            elif (
                match[2] == "workflows"
                and match[3].count("/") <= 2
                and SHARED not in path.split("/")
            ):
                ranked.append((_strength(match[1]), path))
        workflows: dict[str, tuple[str, int]] = {}
        strongest: dict[str, int] = {}
        for strength, path in sorted(ranked):
            file_name = path if self._is_packaged(path) else posixpath.basename(path)
            if strongest.setdefault(file_name, strength) == strength:
                workflows[path] = self._name_in(path) or _stem(path), strength
        return workflows

    def _name_in(self, path: str) -> str:
        try:
            return top_level_text(self.files[path], "name").strip()
        except InvalidArgument:
            return ""

    @staticmethod
    def _is_packaged(path: str) -> bool:
        match = _IN_SCOPE.fullmatch(path)
        return match is not None and match[3].count("/") == 2

    def workflow_names(self) -> dict[str, str]:
        """By path."""
        return {path: name for path, (name, _) in self._workflows.items()}

    def workflows_matching(
        self, name: str, *, exact: bool = False, loosely: bool = True
    ) -> list[str]:
        """The paths of the best matches. More than one means that the name is ambiguous."""
        wanted = name.lower()
        tests: list[Callable[[str, str], bool]] = [
            lambda own, _: own == name,
            lambda own, _: own.lower() == wanted,
            lambda own, _: loosely and own.lower().endswith(f"-{wanted}"),
            lambda own, _: loosely and wanted in own.lower(),
            lambda _, path: _stem(path) == name,
        ]
        for test in tests[:1] if exact else tests:
            strongest: dict[str, int] = {}
            hits = [
                path
                for path, (own, strength) in self._workflows.items()
                if test(own, path) and strongest.setdefault(own, strength) == strength
            ]
            if hits:
                return (hits[1:] and list(filter(self._is_sound, hits))) or hits
        return []

    def _is_sound(self, path: str) -> bool:
        """A broken file does not make another's name ambiguous."""
        try:
            return not self.document(path).problems.errors
        except InvalidArgument:
            return False

    def workflow(self, name: str, *, exact: bool = False, loosely: bool = True) -> str:
        """`loosely` also takes a part of a name, as Archon does for a `workflow` node."""
        hits = self.workflows_matching(name, exact=exact, loosely=loosely)
        if len(hits) == 1:
            return hits[0]
        names = self.workflow_names()
        if hits:
            listed = ", ".join(f"{names[path]} ({path})" for path in hits[:10])
            asked = f"`{name}` matches several workflows" if name else "name one of the workflows"
            raise InvalidArgument(f"{asked}: {listed}")
        hint = suggestion(name, set(names.values())) or " in .runtally/workflows"
        if name.startswith("archon-"):
            hint = _BUNDLED_HINT
        if near := self.workflows_matching(name):
            hint = f"; did you mean {' or '.join(f'`{names[path]}`' for path in near[:10])}?"
        raise NotFound(f"there is no workflow `{name}`{hint}")

    def _folders(self, area: str, owner: str) -> list[str]:
        """Where the workflow at `owner` looks for "commands" or "scripts"."""
        beside = posixpath.join(posixpath.dirname(owner), area)
        if self._is_packaged(owner):
            shared = [f"{pack_of(owner)}/{SHARED}/scripts"] if area == "scripts" else []
            return [beside, *shared]
        folders = [f"{scope}/{area}" for scope in self._scopes]
        if area == "commands" and self.config.commands.folder:
            in_project = sum(scope in PROJECT_SCOPES for scope in self._scopes)
            folders.insert(in_project, checked_path(self.config.commands.folder))
        return folders if _IN_SCOPE.fullmatch(owner) else [beside, *folders]

    def _by_name(self, folder: str, area: str) -> dict[str, str]:
        if (folder, area) not in self._named:
            suffixes = (".md",) if area == "commands" else _SCRIPT_SUFFIXES
            deepest = folder.count("/") + 2
            paths = [
                path
                for path in self.files
                if path.startswith(f"{folder}/")
                and path.endswith(suffixes)
                and path.count("/") <= deepest
            ]
            # The later of two with one name wins, so the top of the folder comes last.
            paths.sort(key=lambda path: (path.count("/"), path), reverse=True)
            self._named[folder, area] = {_stem(path): path for path in paths}
        return self._named[folder, area]

    def find(self, need: Need, owner: str) -> str:
        """The path of what a node of the workflow at `owner` names. Raises NotFound."""
        what, name = need
        if what in ("workflow", "block"):
            return self.workflow(name, exact=what == "block")
        if what == "file":
            if (path := checked_path(name)) not in self.files:
                raise NotFound(f"there is no file {name}")
            return path
        if re.search(r"[/\\]|\.\.|^\.", name):
            raise InvalidArgument(f"a {what} is named without a folder, so {name!r} is refused")
        folders = self._folders(f"{what}s", owner)
        for folder in folders:
            if found := self._by_name(folder, f"{what}s").get(name):
                return found
        if name.endswith((".md", *_SCRIPT_SUFFIXES)):
            raise NotFound(f"there is no {what} `{name}`; name it `{_stem(name)}`, with no suffix")
        home = folders[0] if self._is_packaged(owner) else f"{PROJECT_SCOPES[0]}/{what}s"
        file = f"{name}.md" if what == "command" else f"{name}.py, .ts or .js"
        hint = _BUNDLED_HINT if name.startswith("archon-") else f"; add {home}/{file}"
        raise NotFound(f"there is no {what} `{name}`{hint}")

    def script_files(self, script: str) -> list[str]:
        """A script and the files around it that it mentions, directly or through one another.

        That covers what it imports, and leaves out keys and data that merely lie beside it.
        """
        if script not in self._script_files:
            root = script[: f"/{script}".rindex("/scripts/")] + "scripts/"
            around = {path for path in self.files if path.startswith(root)}
            others = around.union(self._shared_with(script)) - {script}
            self._script_files[script] = [script, *self._mentioned(self.files[script], others)]
        return self._script_files[script]

    def shared_files(self, owner: str, text: str) -> list[str]:
        """The files of the pack that a text of the workflow at `owner` reads through $PACK_DIR."""
        return self._mentioned(text, set(self._shared_with(owner))) if PACK_DIR in text else []

    def _shared_with(self, member: str) -> list[str]:
        pack = pack_of(member)
        return [path for path in self.files if path.startswith(f"{pack}/{SHARED}/")] if pack else []

    def _mentioned(self, start: str, others: set[str]) -> list[str]:
        found, texts = [], [start]
        for text in texts:
            words = set(_WORD.findall(text))
            mentioned = {other for other in others if _is_mentioned(other, text, words)}
            others = others - mentioned
            for path in sorted(filter(self._is_text, mentioned)):
                found.append(path)
                texts.append(self.files[path])
        return found

    def _is_text(self, path: str) -> bool:
        try:
            return "\0" not in self.files[path]
        except InvalidArgument:
            return False

    def closure(self, workflow: str) -> set[str]:
        """Every file that a run of it can need. The loader says what is wrong or missing."""
        paths, workflows = {workflow}, [workflow]
        for owner in workflows:
            for need, path in self._needed_by(owner):
                if path not in paths and need.what in ("workflow", "block"):
                    workflows.append(path)
                paths.update(self.script_files(path) if need.what == "script" else [path])
        for path in [path for path in paths if pack_of(path) and self._is_text(path)]:
            paths.update(self.shared_files(path, self.files[path]))
            # A document may be chosen while the run goes on, so its name need not be written.
            documents = (each for each in self._shared_with(path) if each.endswith(".md"))
            paths.update(filter(self._is_text, documents))
        return paths

    def _needed_by(self, owner: str) -> Iterator[tuple[Need, str]]:
        try:
            needs = set(self.document(owner).needs())
        except InvalidArgument:
            return
        for need in needs:
            try:
                if need.what == "workflow":
                    # All of them, so that an ambiguous name is still ambiguous in the copy.
                    yield from ((need, path) for path in self.workflows_matching(need.name))
                else:
                    yield need, self.find(need, owner)
            except RuntallyError:
                continue


def _is_mentioned(path: str, text: str, words: set[str]) -> bool:
    folder, name = posixpath.split(path)
    if not name.endswith(_MODULE_SUFFIXES):
        return name in text
    stem = _stem(name)
    module = posixpath.basename(folder) if stem in ("__init__", "index") else stem
    # A name such as `api.client` is several words.
    return module in words if _WORD.fullmatch(module) else module in text
