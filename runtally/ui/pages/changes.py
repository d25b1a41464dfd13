"""What a run or a node changed. It takes git a while, so a page asks for it once it is shown."""

import re
from typing import NamedTuple

from runtally.client import rpc_errors
from runtally.ui.links import run_url
from runtally.ui.visits import Page, Visit
from runtally_api.executor.v1.executor_pb2 import Changes, ReadChangesRequest
from service_kit.errors import FailedPrecondition, NotFound

_MOST_BYTES = 200_000
_MOST_LINES = 3000
_FILE_START = re.compile(r"^(?=diff --git )", re.MULTILINE)
_PATH = re.compile(r'diff --git "?a/.*? "?b/(.*?)"?$')
_KINDS = {"+": "added", "-": "removed", "@": "hunk"}
# The rest of a file's header says what a reviewer needs: a new mode, a rename, binary content.
_NOISE = ("index ", "--- ", "+++ ")


class FileDiff(NamedTuple):
    path: str
    # Each with its kind.
    lines: list[tuple[str, str]]


async def fragment(visit: Visit) -> Page:
    node_id = visit.given("node")
    summary, patch, reason = Changes(), b"", ""
    call = visit.client.executor.ReadChanges(
        ReadChangesRequest(run_id=visit.run_id, node_id=node_id)
    )
    try:
        with rpc_errors():
            async for part in call:
                summary.MergeFrom(part.summary)
                if len(patch := patch + part.patch) > _MOST_BYTES:
                    break
    except (FailedPrecondition, NotFound) as error:
        reason = str(error)
    finally:
        call.cancel()
    lines = patch[:_MOST_BYTES].decode(errors="replace").split("\n")
    values = {
        "summary": summary,
        "files": file_diffs("\n".join(lines[:_MOST_LINES])),
        "is_cut": len(patch) > _MOST_BYTES or len(lines) > _MOST_LINES,
        "reason": reason,
        "whole": run_url(visit.run_id, "patch", node=node_id),
    }
    return Page("changes.html", values, refresh_seconds=0)


def file_diffs(patch: str) -> list[FileDiff]:
    return [_file_diff(text) for text in _FILE_START.split(patch) if text]


def _file_diff(text: str) -> FileDiff:
    head, hunk_start, hunks = text.removesuffix("\n").partition("\n@@")
    title, *facts = head.split("\n")
    lines = [("hunk", fact) for fact in facts if not fact.startswith(_NOISE)]
    lines += [(_KINDS.get(line[:1], ""), line) for line in (hunk_start + hunks).split("\n")[1:]]
    named = _PATH.match(title)
    return FileDiff(named[1] if named else title, lines)
