"""Where bash would evaluate a value that it was given as data, and what may stand there.

Quoting does not help in these places: `[[ "$x" -eq 1 ]]` runs the command in `a[$(command)]`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from itertools import pairwise

from msgspec import Struct

from executor_service.expressions.references import Reference


class Demand(Enum):
    """The pattern that a value must match, and how to say so. They go from loose to strict."""

    ANY = (r"(?s).*", "")
    INERT = (r"""[^$`;&|<>(){}\[\]'"\\\n]*""", "text without shell syntax, as it is run as code")
    NAME = (r"[A-Za-z0-9_]*", "a variable's name")
    NUMBER = (r"\s*[-+]?[0-9]*\s*", "a whole number, as it is used in arithmetic")

    def __init__(self, pattern: str, wording: str) -> None:
        self.pattern, self.wording = pattern, wording

    def admits(self, text: str) -> bool:
        return self is Demand.ANY or re.fullmatch(self.pattern, text) is not None


class Slot(Struct):
    """A value that the script reads from a variable."""

    parts: tuple[str | Reference, ...]
    # Where it stands in the text that was parsed.
    start: int
    demand: Demand = Demand.ANY
    # An end of `{1..n}`. Bash expands braces before variables, so the number is written in.
    in_range: bool = False


class Word(Struct, frozen=True):
    text: str
    start: int
    # Not those inside a command substitution, which reach the word only through a command.
    slots: Sequence[Slot]
    # The text with a variable in place of each reference and each command substitution.
    outline: str = ""

    @property
    def unquoted(self) -> str:
        return re.sub(r"""['"\\]""", "", self.text)


class Findings(Struct):
    """What the parser saw in a script."""

    slots: list[Slot] = []
    commands: list[list[Word]] = []
    # Commands with their here-strings and here-documents.
    inputs: list[tuple[list[Word], Word]] = []
    # Outlines of its arithmetic expressions and subscripts.
    arithmetic: list[str] = []
    # Outlines of the words that bash expands a second time.
    expanded_twice: list[str] = []
    # Each `${name...}` in it, as the name and the outline of what follows the name.
    parameters: list[tuple[str, str]] = []
    # Outlines of its command substitutions. The variable `printed_variable(i)` stands for each.
    substitutions: list[str] = []


def printed_variable(index: int) -> str:
    return f"RUNTALLY_PRINTED_{index}"


# Stands in the code for the number at an end of `{1..n}`, by the name of its variable.
RANGE_END = "@%s@"
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[.*\])?\+?=", re.DOTALL)

_ARITHMETIC_TESTS = frozenset({"-eq", "-ne", "-lt", "-le", "-gt", "-ge"})
DECLARERS = frozenset({"declare", "typeset", "local", "readonly", "export"})
_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh"})
_OPTION_THEN_NAME = {"printf": "-v", "test": "-v", "[": "-v", "[[": "-v", "wait": "-p"}
_CODE_OPTION = re.compile(r"-[a-z]*c[a-z]*")
_READ_OPTION_WITH_VALUE = re.compile(r"-\w*[dinNptu]")


def demand(slots: Iterable[Slot], wanted: Demand) -> None:
    for slot in slots:
        slot.demand = max(slot.demand, wanted, key=list(Demand).index)


def restrict_values(findings: Findings) -> None:
    """Set the demands that follow from what the simple commands of a script are."""
    for words in findings.commands:
        if any(word.slots for word in words):
            _restrict_command(words)
    for words, text in findings.inputs:
        if text.slots and runs_its_input(words):
            demand(text.slots, Demand.INERT)


def runs_its_input(words: Sequence[Word]) -> bool:
    """A shell that is given no script, as in `bash -e` or `sudo sh -s`."""
    texts = [word.unquoted for word in words]
    for index, text in enumerate(texts):
        if is_shell(text):
            rest = texts[index + 1 :]
            return "-s" in rest or all(
                option.startswith("-") or option == "pipefail" for option in rest
            )
    return False


def _restrict_command(words: Sequence[Word]) -> None:
    name, arguments = split_command(words)
    for word in arithmetic_words(name, arguments):
        demand(word.slots, Demand.NUMBER)
    for word in naming_words(name, arguments):
        _demand_name(word.slots, word.text)
    for word in code_words(name, arguments):
        # A value that is all of the code is there to be run: its author asks for just that.
        spelt = [str(part) for slot in word.slots for part in slot.parts]
        if [word.unquoted] != spelt or (name == "eval" and len(arguments) > 1):
            demand(word.slots, Demand.INERT)
    if name in DECLARERS:
        _restrict_declaration(name, arguments)


def split_command(words: Sequence[Word]) -> tuple[str, Sequence[Word]]:
    for index, word in enumerate(words):
        if not ASSIGNMENT.match(word.text) and word.unquoted not in ("builtin", "command"):
            return word.unquoted, words[index + 1 :]
    return "", ()


def flags_of(arguments: Sequence[Word]) -> str:
    return "".join(word.unquoted for word in arguments if word.unquoted.startswith("-"))


def arithmetic_words(name: str, arguments: Sequence[Word]) -> Iterator[Word]:
    if name == "let":
        yield from arguments
    elif name == "[[":
        for left, right in pairwise(arguments):
            if left.text in _ARITHMETIC_TESTS or right.text in _ARITHMETIC_TESTS:
                yield from (left, right)


def naming_words(name: str, arguments: Sequence[Word]) -> Iterator[Word]:
    if name == "unset":
        yield from arguments
    elif name == "read":
        yield from arguments[:1]
        for option, word in pairwise(arguments):
            if not _READ_OPTION_WITH_VALUE.fullmatch(option.unquoted):
                yield word
    elif name in _OPTION_THEN_NAME:
        candidates = arguments[:2] if name == "printf" else arguments
        for option, word in pairwise(candidates):
            if option.unquoted == _OPTION_THEN_NAME[name]:
                yield word


def code_comes_next(words: Sequence[Word]) -> bool:
    """The next word is run by this shell, or by a child that inherits its variables."""
    match [word.text for word in words[:4]]:
        case ["eval" | "trap"]:
            return True
        case [shell, option] | [shell, option, "--"]:
            return is_shell(shell) and bool(_CODE_OPTION.fullmatch(option))
    return False


def is_shell(program: str) -> bool:
    return program.rpartition("/")[2] in _SHELLS


def code_words(name: str, arguments: Sequence[Word]) -> Iterator[Word]:
    if name in ("eval", "trap"):
        yield from arguments
        return
    # Any word may be the shell: `xargs sh -c`, `timeout 5 bash -c`.
    after_shell = is_shell(name)
    for before, word in pairwise(word for word in arguments if word.text != "--"):
        if after_shell and _CODE_OPTION.fullmatch(before.unquoted):
            yield word
        after_shell = after_shell or is_shell(before.unquoted)


def _restrict_declaration(name: str, arguments: Sequence[Word]) -> None:
    flags = flags_of(arguments)
    for word in arguments:
        target, equals, value = word.text.partition("=")
        if "n" in flags and name != "export":
            _demand_name(word.slots, word.text)
        elif name != "export":
            end = word.start + len(target)
            _demand_name([slot for slot in word.slots if slot.start < end], target)
        # An array given as a string, as in `declare -a list="(...)"`, is parsed a second time.
        if ("a" in flags or "A" in flags) and not (equals and value.startswith("(")):
            demand(word.slots, Demand.INERT)


def _demand_name(slots: Iterable[Slot], written: str) -> None:
    demand(slots, Demand.NUMBER if "[" in written else Demand.NAME)
