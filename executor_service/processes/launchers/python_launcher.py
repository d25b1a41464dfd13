"""Runs a Python script, with its values put into the syntax tree and never into the source.

It is given to `python -c` in whichever Python uv picks, so it needs nothing of runtally and keeps
to what old versions have.
"""

# ruff: noqa: E402
from __future__ import annotations

import sys

# The working directory is the script's to import from; a token.py there must not reach us.
SCRIPT_PATH = list(sys.path)
sys.path[:] = filter(None, sys.path)

import ast
import json
import linecache
import os
import re
import runpy
import traceback
import types
from typing import Any

PLACEHOLDER = r"_runtally_value_(\d+)_"


class Substitution(ast.NodeTransformer):
    def __init__(self, values: list[tuple[str, bool]]) -> None:
        self.values = values

    def fill(self, text: str) -> str:
        return re.sub(PLACEHOLDER, lambda match: self.values[int(match[1])][0], text)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str):
            node.value = self.fill(node.value)
        elif isinstance(node.value, bytes):
            filled = self.fill(node.value.decode("utf-8", "surrogateescape"))
            node.value = filled.encode("utf-8", "surrogateescape")
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        match = re.fullmatch(PLACEHOLDER, node.id)
        if match is None or not isinstance(node.ctx, ast.Load):
            return node
        text, is_json = self.values[int(match[1])]
        value: ast.expr = ast.Constant(text)
        if is_json:
            loads = ast.parse("__import__('json').loads", mode="eval").body
            value = ast.Call(loads, [value], [])
        for part in ast.walk(value):
            ast.copy_location(part, node)
        return value


def run_inline(code: str, values: list[tuple[str, bool]]) -> None:
    name = "script"
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    tree = Substitution(values).visit(ast.parse(code, name))
    sys.path[:] = SCRIPT_PATH
    # Kept alive, since its functions are still running.
    sys.modules["_runtally_launcher"] = sys.modules["__main__"]
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile(tree, name, "exec", dont_inherit=True), vars(script))


def main() -> None:
    with open(int(os.environ.pop("RUNTALLY_VALUES_FD")), "rb") as file:
        handed: dict[str, Any] = json.load(file)
    for name, value in handed["environment"].items():
        # Too large for the environment of a child, so only os.environ keeps it.
        os.environ[name] = value
        os.unsetenv(name)
    try:
        if handed["path"]:
            sys.path.insert(0, os.path.dirname(handed["path"]))
            runpy.run_path(handed["path"], run_name="__main__")
        else:
            run_inline(handed["code"], handed["values"])
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
