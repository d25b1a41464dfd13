"""Text that would break out of its quotes, and make a file named `ran`, if it ever became code."""

from hypothesis import strategies

FRAGMENTS = [
    *"'\"`\\$(){}[]*?&|;<>#!~% \t\n\r\x01\x7f/é日😀\u2028",
    "$(touch ran)",
    "`touch ran`",
    "'; touch ran; '",
    '"; touch ran; "',
    "v[$(touch ran)]",
    "\nEND\ntouch ran\n",
    "\nRUNTALLY_END\ntouch ran\n",
    "'+str(open('ran','w'))+'",
    "{open('ran','w')}",
    '"""',
    "${require('fs').writeFileSync('ran','')}",
    "*/",
    "\\n",
    "\\1",
    "$&",
    "$HOME",
    "$a.output",
    "_runtally_value_0_",
]
NASTIEST = "".join(FRAGMENTS) + "\n\n"
FIVE_MEGABYTES = NASTIEST * (5_000_000 // len(NASTIEST))
AWKWARD_TEXT = strategies.lists(
    strategies.sampled_from(FRAGMENTS) | strategies.characters(codec="utf-8", min_codepoint=1),
    max_size=12,
).map("".join)


def assert_nothing_ran(directory):
    assert not (directory / "ran").exists()
