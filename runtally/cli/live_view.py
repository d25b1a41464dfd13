"""A run in progress, redrawn in place on a terminal."""

import asyncio
import sys
import time

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from runtally.cli.progress import NodeProgress, Progress
from runtally.client import status_name
from runtally.reports import figures
from runtally.reports.budgets import limit_in_words
from runtally.reports.plain_text import one_line
from service_kit.stderr import wait_until_written

_FRAMES_PER_SECOND = 8
_MOST_ROWS = 20
_OTHER_LINES = 6
_TIME_WIDTH = len("10 min 00 s")
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MARKS = {
    "pending": ("·", "dim"),
    "completed": ("✓", "green"),
    "failed": ("✗", "red"),
    "retrying": ("↻", "yellow"),
    "waiting": ("○", "yellow"),
    "stopped": ("■", "yellow"),
    "superseded": ("■", "dim"),
    "skipped": ("-", "dim"),
}


async def draw_until_cancelled(progress: Progress) -> None:
    console = Console(file=sys.stderr)
    with Live(console=console, auto_refresh=False, transient=True) as live:
        # A second Ctrl-C leaves no chance to bring a hidden cursor back.
        console.show_cursor()
        while True:
            # A stopped or slow terminal gets no pile of old frames.
            if wait_until_written(0):
                live.update(frame(progress, time.time(), *console.size), refresh=True)
            await asyncio.sleep(1 / _FRAMES_PER_SECOND)


def frame(progress: Progress, now: float, width: int, height: int) -> Group:
    run = progress.run
    nodes = progress.most_urgent(max(1, min(_MOST_ROWS, height - _OTHER_LINES)))
    label_width = min(width // 3, max((len(node.label) for node in nodes), default=0))
    elapsed = _clock(max(0.0, now - progress.started_at))
    lines = [
        Text.assemble(
            (one_line(run.workflow, width // 2), "bold"), f"  {status_name(run)}  {elapsed}"
        ),
        *(_row(node, now, label_width) for node in nodes),
    ]
    if len(nodes) < len(progress.nodes):
        lines.append(Text(f"  {progress.counts()}", "dim"))
    if progress.waiting_for:
        lines.append(Text(one_line(f"Waiting for {progress.waiting_for}"), "yellow"))
    if progress.usage is not None:
        budget = limit_in_words(run.budget)
        lines.append(
            Text.assemble(figures.usage_line(progress.usage), (budget and f"  of {budget}", "dim"))
        )
    for line in lines:
        line.truncate(width - 1, overflow="ellipsis")
    return Group(*lines)


def _row(node: NodeProgress, now: float, label_width: int) -> Text:
    spinner = _SPINNER[int(now * _FRAMES_PER_SECOND) % len(_SPINNER)]
    mark, style = _MARKS.get(node.state, (spinner, "cyan"))
    label = Text(one_line(node.label), "dim" if style == "dim" else "")
    label.truncate(label_width, overflow="ellipsis", pad=True)
    elapsed = node.elapsed(now)
    took = "" if elapsed is None else _clock(elapsed)
    note = one_line(node.note[:1000])
    if node.state in ("skipped", "superseded", "stopped", "waiting"):
        note = f"{node.state}: {note}" if note else node.state
    elif node.beginning not in ("", node.note):
        note = f"{one_line(node.beginning)}; {note}"
    return Text.assemble(
        "  ",
        (mark, style),
        " ",
        label,
        (f" {took:>{_TIME_WIDTH}}  ", "dim"),
        (note, "red" if node.state == "failed" else "dim"),
    )


def _clock(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 1 else figures.duration(seconds)
