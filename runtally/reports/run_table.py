"""A list of runs for a terminal of 80 columns: a row for each, and what tells it apart below."""

import time
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from runtally.reports import figures
from runtally.reports.plain_text import aligned, one_line
from runtally.reports.run_times import local_time, seconds_taken
from runtally.reports.run_view import RUN_STATUSES, short_id
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import Run

_WIDTH = 80
_HEADER = ("RUN", "WORKFLOW", "STATUS", "STARTED", "TIME", "COST", "")


def run_table(runs: Sequence[Run], so_far: Mapping[str, Totals]) -> str:
    """`so_far` has the totals of those that are under way."""
    rows = [_HEADER, *(_row(run, so_far.get(run.run_id)) for run in runs)]
    others = max(map(len, aligned([(row[0], *row[2:]) for row in rows])))
    room = max(len(_HEADER[1]), _WIDTH - others - 2)
    header, *lines = aligned([(row[0], one_line(row[1], room), *row[2:]) for row in rows], {4, 5})
    blocks = ("\n  ".join([line, *_details(run)]) for run, line in zip(runs, lines, strict=True))
    return "\n".join([header, *blocks])


def _row(run: Run, usage: Totals | None) -> tuple[str, ...]:
    if usage is None and run.metadata.HasField("usage"):
        usage = run.metadata.usage
    return (
        short_id(run.run_id),
        run.workflow,
        RUN_STATUSES.get(run.status, "unknown"),
        local_time(run.created_at),
        _brief_duration(seconds_taken(run, time.time())),
        *(("", "") if usage is None else (figures.cost(usage), figures.mark(usage))),
    )


def _brief_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def _details(run: Run) -> list[str]:
    room = _WIDTH - 2
    project, branch = one_line(PurePath(run.project).name, 20), one_line(run.branch, 50)
    place = " ".join(filter(None, [project and f"in {project}", branch and f"on {branch}"]))
    message = run.message and f'"{one_line(run.message, room - 2)}"'
    together = f"{message} {place}".strip()
    lines = [together] if len(together) <= room else [message, place]
    if run.pause.reason:
        until = f" until {local_time(run.pause.until)}" if run.pause.HasField("until") else ""
        why = f"{run.gate.node_id} asks: {run.gate.message}" if run.HasField("gate") else run.error
        lines.append(f"{run.pause.reason}{until}: {why}")
    if run.outcome == "failed":
        lines.append("completed (outcome failed)")
    return [one_line(line, room) for line in lines if line]
