"""Follows values through a script's variables to the places where bash evaluates them.

Bash runs the command in `x[$(command)]` wherever it takes that text as a number or as a variable's
name. This works back from those places, whatever the order of the commands, and checks the values
that it reaches. All texts here are outlines: see `Word.outline`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from executor_service.expressions.shell_words import (
    ASSIGNMENT,
    DECLARERS,
    Findings,
    Word,
    arithmetic_words,
    flags_of,
    is_shell,
    naming_words,
    printed_variable,
    split_command,
)

# Stand-ins for variables: one whose name is computed, any of $1, $2 and so on, and all of the
# script's words as a command might print them.
_UNKNOWN, _POSITIONAL, _ANY_WORD = "RUNTALLY_UNKNOWN", "RUNTALLY_POSITIONAL", "RUNTALLY_ANY_WORD"

_NAME = re.compile(r"(?<![#\w])[A-Za-z_]\w*")
_EXPANSION = re.compile(r"\$\{?!?([A-Za-z_]\w*)")
_POSITIONAL_EXPANSION = re.compile(r"\$\{?!?[\d@*]|\$\{!#")
# That of `x[$i]`. In `${x[$i]}` bash expands the subscript only once.
_WRITTEN_SUBSCRIPT = re.compile(r"(?:(?<![\w{!#])\w++|\})[\"']*\[([^\]]*)")
_FUNCTION = re.compile(r"\bfunction\s+([\w:.-]+)|(?<![\w:.-])([\w:.-]++) *\( *\)")
# As in `exec {files[i]}>log`.
_DESCRIPTOR_IN_ARRAY = re.compile(r"\{\w+\[")
_QUOTED = re.compile(r"\"[^\"]*\"|'[^']*'")
# `${text//[^0-9]/}` and `${!list[@]}`.
_ONLY_DIGITS = re.compile(r"\$\{(?:\w+//\[[!^]0-9\]/?|!\w+\[[@*]\])\}")
_COUNT = re.compile(r"(?:[^;&\n]*[^|]\|)?\s*(?:wc|grep\s+-\w*c)\b[^|;&\n]*+[^$]*")

_COMMAND = re.compile(r"\$[({\[]|`|[<>]\(")
_PLAIN_BRACKETS = re.compile(
    r"""\[(?:[^\[\]$`'"\\<>]|[<>](?!\()|"[\w ./-]*+"|'[\w ./-]*+'|\\"[\w ./-]*+\\")*+\]"""
)
_DEEPEST_BRACKETS = 3
_SUBSCRIPT = re.compile(r"\w\[")
# Bash stops at two words in a row, so it never comes to the `=` in a sentence.
_ASSIGNS = re.compile(r"(?:[^\w.\"'{`#]*+\w++(?!\s+\w))+?[\s\])]*+(?:[-+*/%&|^]|<<|>>)?=(?!=)")


class _Use(NamedTuple):
    """How bash comes to evaluate a text."""

    # Otherwise as a variable's name. A number may be the name of a variable that holds one.
    as_number: bool = False
    # As the script's own words are expanded, so `$(command)` runs even outside brackets.
    expanded: bool = False
    # After a command has picked something out of it, as `jq` does.
    filtered: bool = False


_AS_NAME, _AS_NUMBER, _EXPANDED = _Use(), _Use(as_number=True), _Use(expanded=True)
_FILTERED = _Use(as_number=True, filtered=True)
# Bash evaluates whatever is put in these variables.
_BASHS_OWN = {
    **dict.fromkeys(("RANDOM", "SRANDOM", "SECONDS", "OPTIND", "HISTCMD"), _AS_NUMBER),
    **dict.fromkeys(("PS4", "BASH_ENV"), _EXPANDED),
}


class Flow:
    def __init__(self, script: str, findings: Findings) -> None:
        self._evaluated = [(f"${name}", use) for name, use in _BASHS_OWN.items() if name in script]
        self._evaluated += [(text, _AS_NUMBER) for text in findings.arithmetic]
        self._evaluated += [(text, _EXPANDED) for text in findings.expanded_twice]
        # By variable, the texts that its value is a copy of, and those that it is filtered from.
        self._copies: dict[str, list[str]] = defaultdict(list)
        self._filters: dict[str, list[str]] = defaultdict(list)
        # The starts of names that the script completes, as in `INPUTS_$key`.
        self._prefixes = {"INPUTS_"}
        self._filters["_"] = [f"${_ANY_WORD}"]
        self._copies["OPTARG"] = [f"${_POSITIONAL}"]
        for index, outline in enumerate(findings.substitutions):
            self._filters[printed_variable(index)] = [] if _COUNT.fullmatch(outline) else [outline]
        for name, rest in findings.parameters:
            self._parameter(name, rest)
        inputs = {id(words): text.outline for words, text in findings.inputs}
        self._filters[_ANY_WORD] += inputs.values()
        functions = {first or second for first, second in _FUNCTION.findall(script)}
        self._filters |= {name: [f"${_ANY_WORD}"] for name in functions}
        arrays = set(_arrays(findings.commands))
        for words in findings.commands:
            name, arguments = split_command(words)
            self._filters[_ANY_WORD] += [word.outline for word in words]
            self._note_copies(words, inputs.get(id(words)))
            descriptors = (word for word in words if _DESCRIPTOR_IN_ARRAY.match(word.text))
            self._evaluated += [(word.outline, _AS_NUMBER) for word in descriptors]
            self._evaluated += _evaluated_by(name, arguments, arrays)
            calls = name in functions or (functions and name.startswith("$"))
            if calls or name == "set" or any(is_shell(word.unquoted) for word in words):
                self._copies[_POSITIONAL] += [word.outline for word in arguments]

    def _parameter(self, name: str, rest: str) -> None:
        if name.startswith("!") and rest in ("@}", "*}"):
            self._prefixes.add(name[1:])
        elif name.startswith("!") and not name.endswith(("[@]", "[*]")):
            self._evaluated.append((f"${{{name}}}", _AS_NAME))
        if rest.startswith("@P"):
            self._evaluated.append((f"${{{name}}}", _EXPANDED))
        if rest.startswith((":=", "=")):
            self._copies[_target(name)].append(rest)

    def _note_copies(self, words: Sequence[Word], here_text: str | None) -> None:
        name, arguments = split_command(words)
        texts = [word.outline for word in arguments]
        for word in words:
            if ASSIGNMENT.match(word.unquoted):
                self._copies[_target(word.unquoted)].append(word.outline.partition("=")[2])
        match name, [word.unquoted for word in arguments[:2]]:
            case ("for" | "select", [variable, "in"]) | ("printf", ["-v", variable]):
                self._copies[_target(variable)] += texts[2:]
            case "printf", [option, *_] if option.startswith("-v"):
                self._copies[_target(option[2:])] += texts[1:]
            case "for" | "select", [variable, *_]:
                self._copies[variable].append("$@")
            case "getopts", _:
                self._copies["OPTARG"] += texts[2:]
            case "[[", _ if "=~" in texts:
                self._filters["BASH_REMATCH"] += texts
            case "read" | "mapfile" | "readarray", _:
                named = [*naming_words(name, arguments), *arguments[-1:]]
                for variable in ("REPLY", "MAPFILE", *(word.unquoted for word in named)):
                    self._copies[_target(variable)].append(here_text or f"${_ANY_WORD}")
        for text in texts if name in DECLARERS else ():
            if "$" in text.partition("=")[0]:
                self._copies[_UNKNOWN].append(text)
            elif "n" in flags_of(arguments) and "=" in text:
                # What is given to a name reference goes to the variable that it names.
                alias, _, referent = text.partition("=")
                self._copies[_target(referent)].append(f"${_target(alias)}")

    def find_unsafe(self, values: Mapping[str, str]) -> tuple[str, str] | None:
        """The first of these variables that bash could run, and what it must be instead."""
        known = {*values, *self._copies, *self._filters}
        waiting = [found for text, use in self._evaluated for found in _read_by(text, use)]
        seen = set()
        while waiting:
            name, use = found = waiting.pop()
            if found in seen:
                continue
            seen.add(found)
            if name in self._prefixes:
                waiting += [(each, use) for each in values if each.startswith(name)]
            if value := values.get(name):
                if requirement := _requirement_broken(value, use):
                    return name, requirement
                if use.as_number or "[" in value:
                    named = (each for each in known if each in value and _has_word(value, each))
                    waiting += [(each, use._replace(as_number=True)) for each in named]
            for text in self._copies.get(name, ()):
                waiting += _read_by(text, use)
            for text in self._filters.get(name, ()):
                waiting += _read_by(text, _FILTERED)
            if not name.startswith("RUNTALLY_"):
                waiting.append((_UNKNOWN, use))
        return None


def _arrays(commands: Sequence[Sequence[Word]]) -> Iterator[str]:
    for words in commands:
        name, arguments = split_command(words)
        declares = name in DECLARERS and "a" in flags_of(arguments).lower()
        for word in words:
            if declares or re.match(r"\w+(?:\[|\+?=\()", word.text):
                yield _target(word.text)


def _evaluated_by(
    name: str, arguments: Sequence[Word], arrays: set[str]
) -> Iterator[tuple[str, _Use]]:
    for word in arithmetic_words(name, arguments):
        yield word.outline, _AS_NUMBER
    for word in naming_words(name, arguments):
        yield word.outline, _AS_NAME
    # A value that is split into words, or that comes first, can bring its own `-v NAME`.
    if name in ("[", "test"):
        yield from ((_QUOTED.sub("", word.outline), _FILTERED) for word in arguments)
    elif name == "printf" and arguments:
        first = arguments[0].outline
        if first.startswith("$") or (first.startswith('"$') and len(arguments) > 1):
            yield first, _FILTERED
    elif name == "compgen":
        lists = (word for option, word in pairwise(arguments) if option.text == "-W")
        yield from ((word.outline, _EXPANDED) for word in lists)
    flags = flags_of(arguments)
    for word in arguments if name in DECLARERS else ():
        target, _, value = word.outline.partition("=")
        if "$" in target and name != "export":
            yield target, _EXPANDED
        if "n" in flags and name != "export":
            yield value, _AS_NAME
        if "i" in flags:
            yield f"${_target(target)}", _AS_NUMBER
        # Text that is declared as the value of an array is parsed as its items.
        to_array = _target(target) in arrays and name in ("declare", "typeset")
        if (to_array or "a" in flags.lower()) and not value.startswith("("):
            yield value, _EXPANDED


def _target(text: str) -> str:
    """The variable that an assignment or a name is about."""
    name = re.match(r"[\"']?(\w+)[\"']?(?:\[|\+?=|$)", text)
    return name[1] if name else _UNKNOWN if text.startswith("!") or "$" in text else ""


def _read_by(text: str, use: _Use) -> Iterator[tuple[str, _Use]]:
    """The variables that bash reads when it evaluates a text of the script."""
    text = _ONLY_DIGITS.sub("", text)
    for name in (_NAME if use.as_number else _EXPANSION).findall(text):
        yield name, use
    if _POSITIONAL_EXPANSION.search(text):
        yield _POSITIONAL, use
    for subscript in () if use.filtered else _WRITTEN_SUBSCRIPT.findall(text):
        subscript = subscript.replace("[", " ")
        yield from _read_by(subscript, _AS_NUMBER)
        yield from _read_by(subscript, _EXPANDED)


def _has_word(text: str, word: str) -> bool:
    return re.search(rf"\b{re.escape(word)}\b", text) is not None


def _requirement_broken(value: str, use: _Use) -> str:
    if use.expanded and _COMMAND.search(value):
        return "free of commands, as bash expands it a second time"
    rest = value
    for _ in range(_DEEPEST_BRACKETS):
        rest = _PLAIN_BRACKETS.sub("", rest)
    if use.filtered:
        subscript = _SUBSCRIPT.search(rest)
        unsafe = bool(subscript and _COMMAND.search(rest, subscript.end()))
    else:
        # Another value could finish a subscript that this one opens.
        unsafe = "[" in rest or bool(use.as_number and _ASSIGNS.match(value))
    if unsafe:
        return "free of commands and assignments, as bash evaluates it as a number or a name"
    return ""
