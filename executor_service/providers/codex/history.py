"""What a thread's rollout file tells of the attempts that ran in it."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from executor_service.providers.codex.rollout import RolloutReader
from executor_service.providers.earlier_work import EarlierWork
from executor_service.providers.session_files import SessionFile
from runtally_api.accounting.v1.events_pb2 import Usage


class Thread(Struct, frozen=True):
    id: str
    # Of its rollout file, within Codex's home.
    path: str
    # The attempt's own turns, unless the file does not tell what they cost.
    turn_ids: frozenset[str]


class CodexBookmark(Struct, frozen=True, tag="codex"):
    forks_need_their_base: ClassVar[bool] = True
    resume_command: ClassVar[str] = "codex resume"

    session_id: str
    model: str
    service_tier: str
    seller: str
    threads: tuple[Thread, ...]

    def files(self, home: Path) -> Iterator[Path]:
        return (home / thread.path for thread in self.threads)

    def responses(self, home: Path) -> list[Usage]:
        found: list[Usage] = []
        response_ids: set[str] = set()
        for thread in self.threads:
            reader = RolloutReader(
                thread.id, self.model, response_ids, service_tier=self.service_tier
            )
            for turn_id in thread.turn_ids:
                reader.add_turn(turn_id)
            for line in SessionFile(str(home / thread.path)).new_lines():
                found += [item for item in reader.read(line) if isinstance(item, Usage)]
        for usage in found:
            usage.seller = self.seller or usage.seller
        # An id that we made up depends on the order in which the files were read.
        return [usage for usage in found if "#" not in usage.response_id]


def earlier_work(path: str, thread_id: str) -> EarlierWork | None:
    """None if the thread does not hold the call's prompt."""
    work: EarlierWork | None = None
    for line in SessionFile(path).new_lines():
        payload = line.get("payload") or {}
        match line.get("type"), payload.get("type") or "":
            case "event_msg", "item_completed" if payload["item"]["type"] == "UserMessage":
                # A fork's file may hold the prompts of the thread that it came from.
                if payload.get("thread_id") == thread_id:
                    work = work or EarlierWork()
                    work.add_prompt()
            case "event_msg", "task_complete" if work:
                has_answer = work.last and payload.get("last_agent_message")
                work.is_answered = bool(has_answer) and not payload.get("error")
            case "response_item", "message" if work and payload.get("role") == "assistant":
                work.add_text("".join(part.get("text") or "" for part in payload["content"]))
            case "response_item", kind if work and kind.endswith("_call"):
                work.add_tool_call()
    return work
