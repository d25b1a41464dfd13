"""Claude Code's debug log, the only place that tells of lost usage outside the main conversation.

A compaction or a subagent's request can be cut off, or answered without usage, and neither the
messages nor the totals show it. The log only ever turns an exact figure into a lower bound.
"""

import re
from pathlib import Path

_LOST_USAGE = re.compile(
    rb"""\S+\ \[[A-Z]+\]\ (?:
        Stream\ (?:connectionLost|connection\ error|completed\ without|ended\ without)
        | Streaming\ idle\ timeout
        | Error\ streaming
        | Connection\ error\ details
        | Forked\ agent\ \[[^]]*compact[^]]*\]\ finished:.*\ input=0\ output=0\ cacheRead=0
    )""",
    re.VERBOSE,
)


def shows_lost_usage(log: Path) -> bool:
    try:
        with log.open("rb") as lines:
            return any(map(_LOST_USAGE.match, lines))
    except OSError:
        return True
