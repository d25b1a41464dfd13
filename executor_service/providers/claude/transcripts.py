"""Following the subagents' transcripts while they run, so that a budget sees what they spend."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from executor_service.providers.claude.subagents import Subagents
from executor_service.providers.news import News
from executor_service.providers.request import Json
from executor_service.providers.session_files import SessionFile

_POLL_SECONDS = 0.05
_CATCH_UP_SECONDS = 2.0


class Transcripts:
    def __init__(self, subagents: Subagents, report: Callable[[list[News]], None]) -> None:
        self._subagents = subagents
        self._report = report
        self._files: dict[str, SessionFile] = {}
        # Transcripts can be turned off, and then there is nothing to wait for.
        self._unwritten: set[str] = set()
        self._reading = asyncio.Lock()

    async def follow(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.read()

    async def read(self) -> None:
        if self._files:
            # Shielded, because lines that were taken from a file cannot be read again.
            await asyncio.shield(self._read_new_lines())

    async def on_hook(self, event: Json) -> None:
        """Learn of a subagent, and hold its next request until its last response is counted.

        Claude Code writes a transcript ten times a second, and a quick subagent would run ahead.
        """
        task_id = event["agent_id"]
        if event["hook_event_name"] == "SubagentStart":
            folder = Path(event["transcript_path"]).with_suffix("") / "subagents"
            self._files.setdefault(task_id, SessionFile(str(folder / f"agent-{task_id}.jsonl")))
        elif task_id in self._files and task_id not in self._unwritten:
            await self._catch_up(task_id, event["tool_calls"][-1]["tool_use_id"])

    async def _catch_up(self, task_id: str, tool_use_id: str) -> None:
        try:
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                while tool_use_id not in self._subagents.tool_use_ids:
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            if not self._files[task_id].has_lines:
                self._unwritten.add(task_id)

    async def _read_new_lines(self) -> None:
        async with self._reading:
            for task_id, file in list(self._files.items()):
                with suppress(OSError):
                    lines = await asyncio.to_thread(list, file.new_lines())
                    self._report(self._subagents.read_transcript(task_id, lines))
