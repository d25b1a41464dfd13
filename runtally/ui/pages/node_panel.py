"""What the panel of one node shows."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from runtally.cli.reading import attempt_heading
from runtally.client import AsyncClient, rpc_errors
from runtally.reports.history import Attempt
from runtally.reports.outline import Outline
from runtally.reports.run_view import NodeView, RunView, recorded_run, top_level_id
from runtally_api.accounting.v1.accounting_pb2 import ReadOutputRequest
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import ReadLogsRequest, Run
from service_kit.errors import NotFound

_END_CHARACTERS = 15_000
_MOST_TRANSCRIPTS = 8
_PROMPT_START, _PROMPT_END = ("[prompt]\n", "[system prompt]\n"), "\n[reply]\n"


@dataclass
class Ends:
    """The start and the end of a text of any length."""

    start: str = ""
    end: str = ""
    length: int = 0

    def add(self, text: str) -> None:
        room = _END_CHARACTERS - len(self.start)
        self.start += text[:room]
        self.end = (self.end + text[room:])[-_END_CHARACTERS:]
        self.length += len(text)

    def __str__(self) -> str:
        left_out = self.length - len(self.start) - len(self.end)
        gap = f"\n… {left_out:,} characters left out …\n" if left_out else ""
        return self.start + gap + self.end


@dataclass
class Transcript:
    heading: str
    prompt: Ends = field(default_factory=Ends)
    text: Ends = field(default_factory=Ends)
    is_in_prompt: bool = False

    def add(self, part: str) -> None:
        if not (self.prompt.length or self.text.length) and part.startswith(_PROMPT_START):
            self.is_in_prompt, part = True, part.removeprefix(_PROMPT_START[0])
        if self.is_in_prompt:
            prompt, has_ended, part = part.partition(_PROMPT_END)
            self.prompt.add(prompt)
            self.is_in_prompt = not has_ended
        self.text.add(part)


@dataclass(frozen=True)
class Panel:
    node_id: str
    iteration: str
    # The top-level node that it is, or is a part of.
    top: NodeView
    usage: Totals | None
    attempts: list[tuple[Attempt, Totals | None]]
    sub_runs: list[Run]
    output: str
    # The latest ones, oldest first.
    transcripts: Sequence[Transcript]


async def gather_panel(
    client: AsyncClient, outline: Outline, node_id: str, iteration: str
) -> Panel:
    view, history = outline.view, outline.history
    top = view.nodes.get(top_level_id(node_id, view.nodes))
    if top is None:
        raise NotFound(f"the run has no node {node_id!r}")
    output, transcripts = await asyncio.gather(
        _output(client, view.run.run_id, node_id, iteration),
        _transcripts(client, view, node_id, iteration),
    )
    usage = top.usage if node_id == top.node.node_id else view.breakdown.by_node.get(node_id)
    attempts = _attempts(outline, node_id)
    sub_runs = [recorded_run(run) for run, _ in history.sub_runs if run.parent_node_id == node_id]
    return Panel(node_id, iteration, top, usage, attempts, sub_runs, output, transcripts)


def _attempts(outline: Outline, node_id: str) -> list[tuple[Attempt, Totals | None]]:
    """Its own, and those of its body and helpers."""
    attempts = [
        pair
        for _, part in outline.walk()
        if part.node_id and not part.run_id and top_level_id(part.node_id, [node_id]) == node_id
        for pair in part.attempts
    ]
    return sorted(attempts, key=lambda pair: pair[0].start)


async def _output(client: AsyncClient, run_id: str, node_id: str, iteration: str) -> str:
    output = Ends()
    request = ReadOutputRequest(run_id=run_id, node_id=node_id, iteration=iteration)
    with suppress(NotFound), rpc_errors():
        async for part in client.accounting.ReadOutput(request):
            output.add(part.text)
    return str(output)


async def _transcripts(
    client: AsyncClient, view: RunView, node_id: str, iteration: str
) -> Sequence[Transcript]:
    latest: deque[Transcript] = deque(maxlen=_MOST_TRANSCRIPTS)
    if view.executed:
        request = ReadLogsRequest(run_id=view.run.run_id, node_id=node_id)
        async for part in client.executor.ReadLogs(request):
            if iteration in ("", part.iteration):
                heading = attempt_heading(part).strip("= ")
                if not latest or latest[-1].heading != heading:
                    latest.append(Transcript(heading))
                latest[-1].add(part.text)
    return latest
