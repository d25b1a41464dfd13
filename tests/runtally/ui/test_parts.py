"""The dashboard's parts that need no browser."""

import asyncio
from types import SimpleNamespace

from runtally.ui.live import Drawing, LivePages
from runtally.ui.pages.changes import file_diffs
from runtally.ui.pages.node_panel import Transcript
from runtally.ui.visits import Visitor
from runtally_api.executor.v1.executor_pb2 import WatchChangesResponse


async def test_fifty_browsers_share_one_feed_and_one_drawing_of_what_changed():
    changes, feeds, drawn = asyncio.Queue(), [], []

    async def watch(request):
        feeds.append(request)
        while True:
            yield WatchChangesResponse(run_ids=[await changes.get()], status_changed=True)

    def stream(run_id):
        async def draw():
            drawn.append(run_id)
            return Drawing(f"{run_id} {drawn.count(run_id)}", run_id, 3600)

        return live.stream(visitor, run_id, draw)

    async def next_of(streams):
        return await asyncio.gather(*map(anext, streams))

    live, visitor = (
        LivePages(),
        Visitor(SimpleNamespace(executor=SimpleNamespace(WatchChanges=watch))),
    )
    streams, other = [stream("a") for _ in range(50)], stream("b")
    await next_of([*streams, other])
    await next_of([*streams, other])
    changes.put_nowait("a")
    assert all(b'"a 2"' in message for message in await next_of(streams))
    assert (drawn, len(feeds)) == (["a", "b", "a"], 1)
    for each in (*streams, other):
        await each.aclose()


def test_a_long_transcript_keeps_its_prompt_its_start_and_its_end():
    transcript = Transcript("")
    for part in ("[prompt]\nFix", " it\n[reply]\nfirst", "x" * 100_000, "the cause"):
        transcript.add(part)
    text = str(transcript.text)
    assert str(transcript.prompt) == "Fix it"
    assert text.startswith("first") and text.endswith("the cause")
    assert "70,014 characters left out" in text and len(text) < 31_000


def test_a_patch_hides_no_line_that_looks_like_a_header():
    patch = (
        "diff --git a/a b.sql b/a b.sql\nindex 1..2\n--- a/a b.sql\n+++ b/a b.sql\n"
        "@@ -1 +1 @@\n--- a comment\n+++ counter\n"
        "diff --git a/run b/run\nold mode 100644\nnew mode 100755\n"
    )
    assert file_diffs(patch) == [
        (
            "a b.sql",
            [("hunk", "@@ -1 +1 @@"), ("removed", "--- a comment"), ("added", "+++ counter")],
        ),
        ("run", [("hunk", "old mode 100644"), ("hunk", "new mode 100755")]),
    ]
