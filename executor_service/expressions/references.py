"""What a `$` can name, and where those names stand in a text."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

# Keys of `Step.variables`. LOOP_PREV holds outcomes by node id, and the others hold text.
LOOP_PREV = "LOOP_PREV"
LOOP_PREV_OUTPUT = "LOOP_PREV_OUTPUT"
LOOP_CHECK_OUTPUT = "LOOP_CHECK_OUTPUT"
LOOP_USER_INPUT = "LOOP_USER_INPUT"
REJECTION_REASON = "REJECTION_REASON"

# Replaced in the text of a shell or script node too. The others reach it only by its environment.
RUN_FACTS = frozenset({"ARTIFACTS_DIR", "BASE_BRANCH", "DOCS_DIR", "STATE_DIR", "WORKFLOW_ID"})
PACK_DIR = "PACK_DIR"
MESSAGE_VARIABLES = ("ARGUMENTS", "USER_MESSAGE")
STEP_VARIABLES = (
    LOOP_PREV_OUTPUT,
    LOOP_CHECK_OUTPUT,
    LOOP_USER_INPUT,
    REJECTION_REASON,
    "CONTEXT",
    "EXTERNAL_CONTEXT",
    "ISSUE_CONTEXT",
)

NODE_NAME = r"[A-Za-z_][A-Za-z0-9_-]*"
FIELD_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_VARIABLE_NAME = "|".join([*sorted(RUN_FACTS), PACK_DIR, *MESSAGE_VARIABLES, *STEP_VARIABLES])
_REFERENCE = re.compile(
    rf"""\$(?:
        INPUTS\.(?P<input>{NODE_NAME})(?<!-)
      | (?P<previous>{LOOP_PREV}\.)?(?P<node>{NODE_NAME})\.output(?P<path>(?:\.{FIELD_NAME})*)
      | (?P<variable>{_VARIABLE_NAME})(?![A-Za-z0-9_])
    )""",
    re.VERBOSE,
)


class OutputReference(Struct, frozen=True):
    # As written, so local to an included block.
    node: str
    field: str = ""
    # It reads the previous iteration of the enclosing group.
    previous: bool = False
    # The names after `field`. They are fields too for as long as the value is an object.
    deeper: tuple[str, ...] = ()

    def __str__(self) -> str:
        prefix = f"{LOOP_PREV}." if self.previous else ""
        return ".".join(filter(None, (f"${prefix}{self.node}.output", self.field, *self.deeper)))


class InputReference(Struct, frozen=True):
    name: str

    def __str__(self) -> str:
        return f"$INPUTS.{self.name}"


class VariableReference(Struct, frozen=True):
    name: str

    def __str__(self) -> str:
        return f"${self.name}"


Reference = OutputReference | InputReference | VariableReference


class Mention(Struct, frozen=True):
    """A reference and the slice of the text that spells it."""

    reference: Reference
    start: int
    end: int


def find_mentions(text: str) -> list[Mention]:
    if "$" not in text:
        return []
    return [Mention(_reference_of(match), *match.span()) for match in _REFERENCE.finditer(text)]


def sole_reference(text: str) -> Reference | None:
    """The reference, if the text is one and nothing else."""
    match = _REFERENCE.fullmatch(text.strip())
    return _reference_of(match) if match else None


def split_at(
    text: str, mentions: Iterable[Mention], start: int = 0, end: int | None = None
) -> Iterator[str | Reference]:
    """The literal pieces of a slice of the text, with the references between them."""
    for mention in mentions:
        yield text[start : mention.start]
        yield mention.reference
        start = mention.end
    yield text[start:end]


def _reference_of(match: re.Match[str]) -> Reference:
    if match["node"]:
        field, *deeper = match["path"][1:].split(".")
        return OutputReference(match["node"], field, bool(match["previous"]), tuple(deeper))
    if match["input"]:
        return InputReference(match["input"])
    return VariableReference(match["variable"])
