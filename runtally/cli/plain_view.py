"""A run in progress as plain lines, for pipes, logs and NO_COLOR."""

import time

from runtally.cli.output import tell
from runtally.cli.progress import NodeProgress, Progress
from runtally.reports import figures
from runtally.reports.plain_text import one_line
from runtally_api.executor.v1.executor_pb2 import WatchRunResponse

_SECONDS_BETWEEN_TOTALS = 5.0
_LONGEST_LINE = 200


class PlainView:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._total = ""
        self._total_told_at = time.monotonic()

    def show(self, update: WatchRunResponse) -> None:
        progress, lines = self._progress, []
        if update.waiting_for not in ("", progress.waiting_for):
            lines.append(f"waiting for {update.waiting_for}")
        progress.apply_header(update)
        for event in update.events:
            if node := progress.apply(event):
                lines.append(_node_line(node, is_activity=event.HasField("usage_reported")))
        if update.usage.input_tokens and self._total_is_news():
            lines.append(f"so far: {self._total}")
        if lines:
            tell("\n".join(one_line(line, _LONGEST_LINE) for line in lines))

    def _total_is_news(self) -> bool:
        total, now = figures.usage_line(self._progress.usage), time.monotonic()
        if total == self._total or now - self._total_told_at < _SECONDS_BETWEEN_TOTALS:
            return False
        self._total, self._total_told_at = total, now
        return True


def _node_line(node: NodeProgress, is_activity: bool) -> str:
    if is_activity:
        return f"{node.label}: {node.note}"
    elapsed = node.elapsed(node.ended_at) if node.ended_at else None
    took = "" if elapsed is None else f" after {figures.duration(elapsed)}"
    return f"{node.label}: {node.state}{took}{node.note and f' ({node.note})'}"
