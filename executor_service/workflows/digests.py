"""What goes into a node's digest besides its own text: the files and defaults that it reads."""

import re
from collections.abc import Mapping
from functools import cached_property

from executor_service.expressions.environment import input_variable
from executor_service.graph.fingerprints import short_hash
from executor_service.workflows.bundle import Bundle

# As in `"INPUTS_" + name` or `INPUTS_$name`.
_COMPUTED_NAME = re.compile(r"INPUTS_(?!\w)")
_NAMED = re.compile(r"INPUTS(?:\.([\w-]+)|_(\w+))")


class Digests:
    def __init__(self, bundle: Bundle, defaults: Mapping[str, object], first_release: bool) -> None:
        self._bundle = bundle
        self._files: dict[str, str] = {}
        # As NAME=VALUE, by the input's environment variable.
        self._defaults = {input_variable(name): f"{name}={v!r}" for name, v in defaults.items()}
        # The first release hashed only named defaults. With more, its finished nodes would rerun.
        self.every_default = [] if first_release else list(self._defaults.values())

    @cached_property
    def unnamed_defaults(self) -> list[str]:
        """No file names these, so only a program that a node starts can be reading them."""
        if not self.every_default:
            return []
        named = {line for text in self._bundle.files.values() for line in self._named_in(text)}
        return [line for line in self.every_default if line not in named]

    def with_defaults(self, text: str) -> list[str]:
        """A text and the defaults that it reads, since a reload may change either."""
        if not self._defaults:
            return [text]
        computed = self.every_default if _COMPUTED_NAME.search(text) else []
        return [text, *self._named_in(text), *computed]

    def of_file(self, path: str) -> str:
        if path not in self._files:
            self._files[path] = short_hash(*self.with_defaults(self._bundle.files[path]))
        return self._files[path]

    def of_shared_files(self, owner: str, text: str) -> list[str]:
        return [self.of_file(path) for path in self._bundle.shared_files(owner, text)]

    def _named_in(self, text: str) -> list[str]:
        named = {input_variable(dotted or bare) for dotted, bare in _NAMED.findall(text)}
        return [line for variable, line in self._defaults.items() if variable in named]
