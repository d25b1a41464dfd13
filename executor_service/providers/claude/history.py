"""What a session's transcript tells of the attempts that ran in it."""

import json
import uuid
from collections.abc import Iterator
from datetime import datetime
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from executor_service.providers.claude.responses import SYNTHETIC, TOOL_CALLS, ClaudeResponse, sell
from executor_service.providers.counts import has_tokens
from executor_service.providers.earlier_work import EarlierWork
from executor_service.providers.request import Json
from executor_service.providers.session_files import SessionFile
from executor_service.providers.stop_reasons import unfinished_answer
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.session_ids import next_in_session, whole_session


def first_prompt_id(session_id: str) -> str:
    """Tells a call's prompt from the others in its transcript, which may have the same text."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, session_id))


class ClaudeBookmark(Struct, frozen=True, tag="claude"):
    forks_need_their_base: ClassVar[bool] = False
    resume_command: ClassVar[str] = "claude --resume"

    session_id: str
    # Of the message with which the attempt began.
    prompt_id: str
    seller: str
    region: str
    model: str

    def files(self, home: Path) -> Iterator[Path]:
        for transcript in _transcripts(home, self.session_id):
            yield transcript
            yield from filter(Path.is_file, transcript.with_suffix("").rglob("*"))

    def responses(self, home: Path) -> list[Usage]:
        lines = self._lines(home)
        if not (prompt := next(lines, None)):
            return []
        main = _finished(lines)
        found = [usage for name, line in main.items() for usage in _usages(name, line)]
        for path in home.glob(f"projects/*/{whole_session(self.session_id)}/subagents/*.jsonl"):
            for name, line in _finished(SessionFile(str(path)).new_lines()).items():
                # A subagent's file may hold earlier attempts' responses, or its parent's.
                if line["timestamp"] >= prompt["timestamp"] and name not in main:
                    found += _usages(f"subagent:{name}", line)
        return [sell(usage, self.seller, self.region, [self.model]) for usage in found]

    def request_ids(self, home: Path) -> dict[str, str]:
        """By the id of each response in the main conversation. The stream does not have them."""
        lines = filter(_is_response, self._lines(home))
        return {line["message"].get("id"): line.get("requestId") or "" for line in lines}

    def ends_between_responses(self, home: Path) -> bool:
        """The last request of the main conversation has had its whole response."""
        is_answered = False
        for line in self._lines(home):
            if line.get("type") == "api-request" or _is_response(line):
                is_answered = bool(line.get("message", {}).get("stop_reason"))
        return is_answered

    def has_ended_where_it_began(self, home: Path, last_uuid: str, is_structured: bool) -> bool:
        """The transcript has the whole call, and the agent's shell is in the same folder."""
        lines = [line for line in self._lines(home) if "cwd" in line]
        return (
            any(line.get("uuid") == last_uuid for line in lines)
            and (not is_structured or any(map(_is_structured_answer, lines)))
            and lines[0]["cwd"] == lines[-1]["cwd"]
        )

    def _lines(self, home: Path) -> Iterator[Json]:
        return _lines_from(home, self.session_id, self.prompt_id)


def earlier_work(home: Path, session_id: str, is_structured: bool) -> EarlierWork | None:
    """None if the session does not hold the call's prompt."""
    lines = _lines_from(home, session_id, first_prompt_id(session_id))
    if next(lines, None) is None:
        return None
    work, has_background_agent = EarlierWork(), False
    for line in lines:
        if _is_response(line):
            _take_response(work, line["message"], is_structured)
        elif _is_structured_answer(line):
            work.json_text = json.dumps(line["attachment"]["data"], ensure_ascii=False)
            work.is_answered = True
        elif line.get("promptSource") == "sdk":
            work.add_prompt()
        elif line.get("type") == "user" and not line.get("toolEndsTurn"):
            result, work.is_answered = line.get("toolUseResult"), False
            has_background_agent |= isinstance(result, dict) and bool(result.get("isAsync"))
    # The model may have ended its turn only to wait for that.
    work.is_answered &= not has_background_agent
    return work


def end_of_call(home: Path, session_id: str) -> str | None:
    """The call's last line, if others follow or still may. None if the call is not there."""
    own, following = first_prompt_id(session_id), first_prompt_id(next_in_session(session_id))
    last, is_closed, is_found = "", False, session_id == whole_session(session_id)
    for line in _all_lines(home, session_id):
        if line.get("uuid") == following:
            return str(line.get("parentUuid") or last)
        is_found |= line.get("uuid") == own
        if "parentUuid" in line:
            last, is_closed = line["uuid"], False
        # Claude Code writes this as it leaves a session.
        is_closed |= line.get("type") == "cost-state"
    return ("" if is_closed else last) if is_found else None


def _take_response(work: EarlierWork, message: Json, is_structured: bool) -> None:
    stop_reason = message.get("stop_reason") or ""
    work.is_answered = not (is_structured or unfinished_answer("claude", stop_reason))
    for block in message["content"]:
        if block["type"] == "text" and stop_reason != "refusal":
            work.add_text(block["text"])
        elif block["type"] in TOOL_CALLS:
            work.add_tool_call()


def _transcripts(home: Path, session_id: str) -> Iterator[Path]:
    return home.glob(f"projects/*/{whole_session(session_id)}.jsonl")


def _all_lines(home: Path, session_id: str, from_text: str = "") -> Iterator[Json]:
    for transcript in _transcripts(home, session_id):
        (file := SessionFile(str(transcript))).skip_to(from_text)
        yield from file.new_lines()


def _lines_from(home: Path, session_id: str, prompt_id: str) -> Iterator[Json]:
    """From that prompt to the end of its call."""
    following = first_prompt_id(next_in_session(session_id))
    lines = _all_lines(home, session_id, prompt_id)
    lines = dropwhile(lambda line: line.get("uuid") != prompt_id, lines)
    return takewhile(lambda line: line.get("uuid") != following, lines)


def _is_structured_answer(line: Json) -> bool:
    return bool(line.get("attachment", {}).get("type") == "structured_output")


def _is_response(line: Json) -> bool:
    return line.get("type") == "assistant" and line["message"].get("model") != SYNTHETIC


def _finished(lines: Iterator[Json]) -> dict[str, Json]:
    """A line of each finished response, by id. Of several with one id, only the first is given."""
    finished: dict[str, Json] = {}
    for line in filter(_is_response, lines):
        if line["message"].get("id") and line["message"].get("stop_reason"):
            finished.setdefault(line["message"]["id"], line)
    return finished


def _usages(response_id: str, line: Json) -> list[Usage]:
    message, at = line["message"], datetime.fromisoformat(line["timestamp"]).timestamp()
    response = ClaudeResponse(response_id, message.get("model") or "", at)
    response.request_id = line.get("requestId") or ""
    response.update(message.get("usage"), message["stop_reason"], message.get("stop_details") or {})
    return list(filter(has_tokens, response.usages))
