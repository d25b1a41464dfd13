"""A recursive-descent parser of bash that turns each reference into the expansion of a variable.

Values never enter the script, so a mistake here can garble one but cannot splice it into the code.
The one exception is a whole number at an end of `{1..n}`.
It follows bash's own rules for quotes, expansions and here-documents, and leaves it to bash to
find syntax errors. tree-sitter-bash is no substitute: it silently misreads `${x:$n}`, `=~`
patterns, and arithmetic, backticks and terminators in here-documents.
"""

import re
import shlex
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from executor_service.expressions.references import Mention, Reference, sole_reference, split_at
from executor_service.expressions.shell_words import (
    ASSIGNMENT,
    RANGE_END,
    Demand,
    Findings,
    Slot,
    Word,
    code_comes_next,
    code_words,
    demand,
    printed_variable,
    runs_its_input,
    split_command,
)

# How to expand a variable as exactly its text, by the quoting that is in force.
_BARE = '"${%s}"'
_IN_DOUBLE_QUOTES = "${%s}"
_IN_SINGLE_QUOTES = "'\"${%s}\"'"
_IN_ANSI_QUOTES = "'\"${%s}\"$'"

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_COMMENT = re.compile(r"#[^\n]*")
_PLAIN = re.compile(r"[\w./,%^~-]+")
_REDIRECTION = re.compile(r"\d*(<<<|<<-|<<|>&|<&|>>|>\||<>|[<>](?!\())|&>>?")
_DELIMITER = re.compile(r"""(?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\])+""")
_PARAMETER = re.compile(r"[#!]?(?:\w+|[@*#?!$-])?")
_DEFAULTING = re.compile(r":?[-=+?]")
_SUBSCRIPTED = re.compile(r"(?:[A-Za-z_]\w*)?\[(?=[^\n]{0,500}?\]\+?=)")
_BACKTICKED = re.compile(r"`((?:[^`\\]|\\.)*+)`?", re.DOTALL)
_QUOTED_WORD = re.compile(r"'([^']*)'(?![^\s;&|)])")
_RANGE_END = r"(?:-?\d+|\$[\w-]+(?:\.[\w-]+)+)"
_RANGE = re.compile(rf"\{{{_RANGE_END}(?:\.\.{_RANGE_END}){{1,2}}\}}")
_ESCAPE = re.compile(r'\\([$`"\\])')
_QUOTING = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*+)"|\\(.)""", re.DOTALL)
_WORD_ENDS = " \t\n;&|<>()"
# After one of these a new command begins.
_KEYWORDS = frozenset(
    ("!", "{", "coproc", "do", "elif", "else", "if", "then", "time", "until", "while")
)


def value_variable(index: int) -> str:
    """Where the script expects the value of a slot."""
    return f"RUNTALLY_VALUE_{index}"


def _unquoted(word: str) -> str:
    return _QUOTING.sub(lambda part: part[1] or part[3] or _ESCAPE.sub(r"\1", part[2] or ""), word)


# Where a piece of the text starts and ends, and what replaces it.
_Edit = tuple[int, int, str]


class _HereDocument(Struct, frozen=True):
    delimiter: re.Match[str]
    strips_tabs: bool
    command: list[Word]


class ShellParser:
    def __init__(
        self, text: str, findings: Findings, find_mentions: Callable[[str], list[Mention]]
    ) -> None:
        self._find_mentions = find_mentions
        self._text = text
        self._findings = findings
        self._mentions = {mention.start: mention for mention in self._find_mentions(text)}
        self._at = 0
        self._end = len(text)
        self._edits: list[_Edit] = []
        # The edits that turn the text into its outline, in the order of the text.
        self._masks: list[_Edit] = []
        # The slots so far in the innermost list of commands.
        self._word_slots: list[Slot] = []
        # Those whose bodies begin after the next newline.
        self._here_documents: list[_HereDocument] = []
        # Where `((` turned out to open two subshells, so that it is not tried twice.
        self._not_arithmetic: set[int] = set()

    def rewrite(self) -> str:
        self._commands(nested=False)
        return self._edited(0, self._end, sorted(self._edits))

    def _edited(self, position: int, last: int, edits: list[_Edit]) -> str:
        pieces = []
        for start, end, replacement in edits:
            pieces += [self._text[position:start], replacement]
            position = end
        return "".join([*pieces, self._text[position:last]])

    def _rewrite_inner(self, code: str) -> tuple[str, str]:
        """The code to run, and its outline."""
        parser = ShellParser(code, self._findings, self._find_mentions)
        return parser.rewrite(), parser._outline(0)

    def _outline(self, start: int) -> str:
        """See `Word.outline`. It reaches from `start` to the cursor."""
        return self._edited(start, self._at, self._masks[bisect_left(self._masks, (start,)) :])

    def _mask(self, start: int, variable: str, expansion: str = _IN_DOUBLE_QUOTES) -> None:
        del self._masks[bisect_left(self._masks, (start,)) :]
        self._masks.append((start, self._at, expansion % variable))

    def _substitution(self, start: int, outline: str) -> None:
        self._mask(start, printed_variable(len(self._findings.substitutions)))
        self._findings.substitutions.append(outline)

    # Commands

    def _commands(self, nested: bool) -> None:
        """Up to the end, or if `nested` to the `)` that closes a subshell or substitution."""
        outer_slots, self._word_slots = self._word_slots, []
        words: list[Word] = []
        open_cases = 0
        while character := self._skip_blanks():
            if self._match(_COMMENT):
                continue
            if redirection := self._match(_REDIRECTION):
                self._redirection(redirection[1], words)
            elif character in _WORD_ENDS and character not in "<>":
                self._end_command(words)
                words = []
                # Inside `case`, a `)` that closes nothing ends a pattern.
                if self._operator(nested) == ")" and nested and not open_cases:
                    break
            elif code_comes_next(words) and (code := self._quoted_code()):
                words.append(code)
            elif words and words[0].text != "function":
                assigning = ASSIGNMENT.match(words[-1].text) and ASSIGNMENT.match(words[0].text)
                words.append(self._word(may_assign=bool(assigning)))
            else:
                word = self._word(may_assign=True)
                open_cases += word.text == "case" and self._peek() != ")"
                open_cases -= word.text == "esac" and open_cases > 0
                words = [] if word.text in _KEYWORDS else [*words, word]
                if word.text == "[[":
                    words += self._words_until("]]")
        self._end_command(words)
        self._word_slots = outer_slots

    def _end_command(self, words: list[Word]) -> None:
        self._findings.commands.append(words)
        if code := [_unquoted(word.outline) for word in code_words(*split_command(words))]:
            self._inspect(" ".join(code))

    def _inspect(self, code: str) -> None:
        """See what code that is passed on as text does with the variables that it inherits."""
        ShellParser(code, self._findings, lambda _: []).rewrite()

    def _operator(self, nested: bool) -> str:
        character = self._peek()
        if character == "(":
            self._parentheses()
        else:
            self._at += 1
            if character == "\n":
                self._read_here_documents(nested)
        return character

    def _parentheses(self) -> bool:
        """Read `(( arithmetic ))` or else `( commands )`, as bash does. True for commands."""
        start = self._at
        if self._text.startswith("((", start) and start not in self._not_arithmetic:
            records: list[list[Any]] = [self._edits, self._masks, self._word_slots]
            records += astuple(self._findings)
            sizes = [len(record) for record in records]
            self._at += 2
            self._arithmetic("(", ")")
            if self._take(")"):
                return False
            self._not_arithmetic.add(start)
            for record, size in zip(records, sizes, strict=True):
                del record[size:]
        self._at = start + 1
        waiting, self._here_documents = self._here_documents, []
        self._commands(nested=True)
        self._here_documents[:0] = waiting
        return True

    def _words_until(self, closer: str) -> list[Word]:
        """The inside of `[[ ]]`, an array or a pattern group, where operators end no command."""
        words = []
        while character := self._skip_blanks():
            if closer == ")" and self._take(")"):
                break
            if self._text[self._at - 1].isspace() and self._match(_COMMENT):
                continue
            if character in _WORD_ENDS and not self._text.startswith(("<(", ">("), self._at):
                self._at += 1
                continue
            words.append(self._word(may_assign=closer == ")"))
            if words[-1].text == closer:
                break
            if words[-1].text == "=~" and closer == "]]":
                words.append(self._regex())
        return words

    def _redirection(self, operator: str | None, command: list[Word]) -> None:
        self._skip_blanks()
        if operator in ("<<", "<<-"):
            if delimiter := self._match(_DELIMITER):
                self._here_documents.append(_HereDocument(delimiter, operator == "<<-", command))
            return
        target = self._word(may_assign=False)
        if operator == ">&":
            # Bash expands this word a second time if it is not a number.
            demand(target.slots, Demand.INERT)
            self._findings.expanded_twice.append(target.outline)
        elif operator == "<<<":
            self._findings.inputs.append((command, target))
            if runs_its_input(command):
                self._inspect(_unquoted(target.outline))

    # Words

    def _word(self, may_assign: bool) -> Word:
        start, first_slot = self._at, len(self._word_slots)
        if may_assign and self._match(_SUBSCRIPTED):
            self._arithmetic("[", "]")
        while character := self._peek():
            if self._text.startswith(("<(", ">("), self._at):
                self._at += 2
                self._commands(nested=True)
            elif character == "(" and self._opens_group(self._text[start : self._at]):
                self._at += 1
                self._words_until(")")
            elif character in _WORD_ENDS:
                break
            elif character == "{" and (braces := _RANGE.match(self._text, self._at, self._end)):
                self._range(braces.end())
            else:
                self._piece(_BARE)
        return self._word_since(start, first_slot)

    def _regex(self) -> Word:
        """What follows `=~`. Within its parentheses, blanks and `#` are text."""
        self._skip_blanks()
        start, first_slot, depth = self._at, len(self._word_slots), 0
        while (character := self._peek()) and (depth or character not in " \t\n&)"):
            depth += (character == "(") - (character == ")")
            self._piece(_BARE)
        return self._word_since(start, first_slot)

    def _word_since(self, start: int, first_slot: int) -> Word:
        slots = self._word_slots[first_slot:]
        return Word(self._text[start : self._at], start, slots, self._outline(start))

    def _range(self, end: int) -> None:
        while self._at < end:
            if self._reference(RANGE_END):
                slot = self._word_slots[-1]
                slot.demand, slot.in_range = Demand.NUMBER, True
            else:
                self._at += 1

    @staticmethod
    def _opens_group(before: str) -> bool:
        return before != "!" and before.endswith(("=", "?", "*", "+", "@", "!"))

    def _piece(self, expansion: str, quotes: str = "'\"", in_double_quotes: bool = False) -> None:
        """One quoted string, expansion, escape or run of plain characters."""
        character = self._peek()
        if self._reference(expansion) or self._match(_PLAIN):
            return
        if character == "`":
            self._backticks(in_double_quotes)
            return
        self._at += 1
        if character == "\\":
            self._at += 1
        elif character == "$":
            self._dollar(quotes)
        elif character == "'" and "'" in quotes:
            self._single_quotes(_IN_SINGLE_QUOTES)
        elif character == '"' and '"' in quotes:
            while self._peek() and not self._take('"'):
                self._piece(_IN_DOUBLE_QUOTES, quotes="", in_double_quotes=True)

    def _single_quotes(self, expansion: str) -> None:
        while self._peek() and not self._take("'"):
            if not self._reference(expansion) and not self._match(_PLAIN):
                self._at += 2 if expansion == _IN_ANSI_QUOTES and self._peek() == "\\" else 1

    def _dollar(self, quotes: str) -> None:
        if self._at in self._mentions:
            # `$$price.output` is a dollar sign and a reference, not the shell's process id.
            self._edits.append((self._at - 1, self._at, "\\$"))
        elif self._peek() == "(":
            start = self._at
            if self._parentheses():
                self._substitution(start - 1, self._outline(start + 1).removesuffix(")"))
        elif self._take("["):
            self._arithmetic("[", "]")
        elif self._take("{"):
            self._parameter(quoted="'" not in quotes)
        elif "'" in quotes and self._take("'"):
            self._single_quotes(_IN_ANSI_QUOTES)
        else:
            self._take("$")

    def _parameter(self, quoted: bool) -> None:
        start = self._at
        self._match(_PARAMETER)
        if self._take("["):
            self._arithmetic("[", "]")
        name, start = self._outline(start), self._at
        defaulting = self._match(_DEFAULTING)
        if sliced := not defaulting and self._take(":"):
            self._arithmetic("{", "}")
        # In "${x:-'a'}" the single quotes are text, while in "${x#'a'}" they quote.
        quotes = '"' if quoted and defaulting else "'\""
        while not sliced and self._peek() and not self._take("}"):
            self._piece(_BARE, quotes)
        self._findings.parameters.append((name, self._outline(start)))

    def _arithmetic(self, opener: str, closer: str) -> None:
        start, first_slot, depth = self._at, len(self._word_slots), 1
        while depth and (character := self._peek()):
            depth += (character == opener) - (character == closer)
            self._piece(_IN_DOUBLE_QUOTES)
        self._findings.arithmetic.append(self._outline(start))
        demand(self._word_slots[first_slot:], Demand.NUMBER)

    def _backticks(self, in_double_quotes: bool) -> None:
        """Bash takes one level of backslashes off what they hold, and then parses that."""
        match = self._match(_BACKTICKED)
        if match:
            escaped = r'\\([$`\\"])' if in_double_quotes else r"\\([$`\\])"
            inner, outline = self._rewrite_inner(re.sub(escaped, r"\1", match[1]))
            self._substitution(match.start(), outline)
            if self._find_mentions(match[1]):
                self._edits.append((*match.span(1), re.sub(r"[`\\]", r"\\\g<0>", inner)))

    def _quoted_code(self) -> Word | None:
        """The script in `trap '...'` or `sh -c '...'`, which can expand the variables itself."""
        match = _QUOTED_WORD.match(self._text, self._at, self._end)
        if not match or not self._find_mentions(match[1]) or sole_reference(match[1]):
            return None
        slots = self._findings.slots
        first = len(slots)
        inner, outline = self._rewrite_inner(match[1])
        checks = "".join(
            f': "${{{value_variable(index)}?is too large to pass to another shell}}"; '
            for index in range(first, len(slots))
        )
        self._edits.append((*match.span(), shlex.quote(checks + inner)))
        self._at = match.end()
        self._masks.append((*match.span(), outline))
        return Word("'...'", match.start(), ())

    def _reference(self, expansion: str) -> bool:
        mention = self._mentions.get(self._at)
        if mention is None:
            return False
        variable = self._slot(mention.reference)
        self._edits.append((mention.start, mention.end, expansion % variable))
        self._word_slots.append(self._findings.slots[-1])
        self._at = mention.end
        self._mask(mention.start, variable, expansion)
        return True

    def _slot(self, *parts: str | Reference) -> str:
        self._findings.slots.append(Slot(parts, self._at))
        return value_variable(len(self._findings.slots) - 1)

    # Here-documents

    def _read_here_documents(self, nested: bool) -> None:
        documents, self._here_documents = self._here_documents, []
        for document in documents:
            written = document.delimiter[0]
            name = _unquoted(written)
            terminator = re.compile(
                # Under an unquoted delimiter, a line that continues the one before ends nothing.
                ("" if name != written else r"(?<![^\\]\\\n)")
                + ("^\t*" if document.strips_tabs else "^")
                + re.escape(name)
                + (r"(?=\)|$)" if nested else "$"),
                re.MULTILINE,
            ).search(self._text, self._at, self._end)
            body_end, end = terminator.span() if terminator else (self._end, self._end)
            start = self._at
            slots = (
                self._expanding_body(body_end)
                if name == written
                else self._literal_body(document, body_end, end)
            )
            body = Word("", start, slots, self._outline(start))
            self._findings.inputs.append((document.command, body))
            if runs_its_input(document.command):
                literal = self._text[start:body_end]
                self._inspect(_ESCAPE.sub(r"\1", body.outline) if name == written else literal)
            self._at = end
            self._take("\n")

    def _expanding_body(self, body_end: int) -> list[Slot]:
        first_slot, outer_end, self._end = len(self._word_slots), self._end, body_end
        while self._peek():
            self._piece(_IN_DOUBLE_QUOTES, quotes="")
        self._end = outer_end
        return self._word_slots[first_slot:]

    def _literal_body(self, document: _HereDocument, body_end: int, end: int) -> list[Slot]:
        """Nothing expands under a quoted delimiter, so the whole body becomes one value."""
        body = self._text[self._at : body_end].removesuffix("\n")
        if document.strips_tabs:
            body = re.sub(r"(?m)^\t+", "", body)
        if mentions := self._find_mentions(body):
            variable = self._slot(*split_at(body, mentions))
            # Continued lines keep the line numbers in bash's messages right.
            padding = "\\\n" * body.count("\n")
            self._edits.append((*document.delimiter.span(), "RUNTALLY_END"))
            self._edits.append((self._at, end, f"{padding}${{{variable}}}\nRUNTALLY_END"))
            start, self._at = self._at, body_end
            self._mask(start, variable)
        return self._findings.slots[-1:] if mentions else []

    # The cursor

    def _peek(self) -> str:
        return self._text[self._at] if self._at < self._end else ""

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._at, self._end)
        if match:
            self._at = match.end()
        return match

    def _skip_blanks(self) -> str:
        self._match(_BLANKS)
        return self._peek()
