"""Turns what is new in a session's files into events."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from os.path import basename
from typing import Any, TypeVar

import msgspec

from executor_service.graph.text import sendable
from runtally.importers.sessions import claude_log, claude_session, codex_log
from runtally.importers.sessions.claude_log import ClaudeLog
from runtally.importers.sessions.codex_log import CodexLog
from runtally.importers.sessions.cursors import Claims, Cursor
from runtally.importers.sessions.files import CLAUDE, Agent, LogFile, as_text, parent_session
from runtally.importers.sessions.logs import Findings, LineFormat, Log, set_time
from runtally_api.accounting.v1.events_pb2 import Event, Usage
from service_kit.environment import user_at_host

T = TypeVar("T")
L = TypeVar("L", ClaudeLog, CodexLog)

# An event with this many responses is far below the 4 MiB that a request may hold.
_PER_EVENT = 2000
# The gap of a session whose log is gone. Its own log closes it, whichever is imported first.
_COPIED = "copied"


class SessionReader:
    def __init__(self, agent: Agent, listing: Mapping[bytes, list[LogFile]]) -> None:
        """`listing` has the files of every session in the folder."""
        self._agent = agent
        self._listing = listing

    def read(self, cursor: Cursor, problems: list[str]) -> list[Event]:
        """Moves the cursor to the end of the session's files."""
        cursor.files = self._listing[cursor.name]
        pairs = self._read_claude(cursor) if self._agent is CLAUDE else self._read_codex(cursor)
        events: list[Event] = []
        claims = Claims()
        for log, found in pairs:
            problems += found.problems
            if found.failed:
                cursor.files, log.file.changed_ns = [], 0
            log.session_id = log.session_id or as_text(cursor.name)
            events += self._events(log, found)
            claims.gaps.update((log.session_id, name) for name in log.gaps)
            claims.remainders |= found.remainders
        cursor.state = msgspec.msgpack.encode({log.file.path: log for log, _ in pairs})
        events += self._retractions(pairs[0][0], cursor.claims, claims)
        cursor.claims = claims
        return events

    def _read_codex(self, cursor: Cursor) -> list[tuple[Log, Findings]]:
        # While a file is being compressed or archived, it can be there twice.
        file = min(cursor.files, key=lambda file: (file.path.endswith(b".zst"), -file.size))
        # Its name ends in the thread's id, which is needed if the first line cannot be read.
        new = CodexLog(LogFile(file.path), session_id=as_text(cursor.name[-36:]))
        log = next(iter(_saved_logs(cursor, CodexLog).values()), new)
        return [(log, _read_file(codex_log.FORMAT, log, file))]

    def _read_claude(self, cursor: Cursor) -> list[tuple[Log, Findings]]:
        # A file that has been deleted stays here, as its responses are still in the totals.
        logs = _saved_logs(cursor, ClaudeLog)
        found: dict[bytes, Findings] = defaultdict(Findings)
        gone = {basename(path): path for path in logs.keys() - {file.path for file in cursor.files}}
        # Sorted by path, so the totals in the main file are read before the files that they cover.
        for file in cursor.files:
            if file.path not in logs and (moved_from := gone.pop(basename(file.path), None)):
                logs[file.path] = logs.pop(moved_from)
            log = logs.setdefault(file.path, ClaudeLog(LogFile(file.path)))
            found[file.path] = _read_file(claude_log.FORMAT, log, file)
        together = list(logs.values())
        for path, log in logs.items():
            if not parent_session(path) and not claude_session.note_missing_files(log, together):
                self._add_remainders(log, together, found[path])
            # The original has the same responses, and a copy counts only if that is gone.
            copies = found[path].copies
            found[path].copies = {
                key: usage for key, usage in copies.items() if key[0].encode() not in self._listing
            }
        return [(log, found[path]) for path, log in logs.items()]

    def _add_remainders(self, log: ClaudeLog, together: list[ClaudeLog], found: Findings) -> None:
        if claude_session.inherits_totals(log) and not log.inherited:
            for file in self._listing.get(log.copied_from.encode(), [])[:1]:
                original = ClaudeLog(LogFile(file.path))
                _read_file(claude_log.FORMAT, original, file)
                log.inherited = claude_session.inheritance(log, original)
        claude_session.note_unknown_inheritance(log, together)
        for usage in claude_session.remainders(log, together):
            found.responses["", usage.response_id] = usage
            found.remainders[usage.response_id] = usage.time.ToMilliseconds()

    def _events(self, log: Log, found: Findings) -> Iterator[Event]:
        owners: dict[tuple[str, str], list[Usage]] = defaultdict(list)
        for (node, _), usage in found.responses.items():
            owners[log.session_id, node].append(usage)
        for (session_id, _), usage in found.copies.items():
            owners[session_id, ""].append(usage)
        event = None
        for (session_id, node), usages in owners.items():
            for part in _parts(usages):
                event = self._event(log, node, part[0].time.ToMilliseconds())
                observed = event.session_observed
                observed.session_id = session_id
                observed.responses.extend(part)
                if session_id != log.session_id:
                    observed.gaps.add(id=_COPIED, reason="only what a fork copied is known of it")
                elif self._agent is CLAUDE:
                    observed.closed_gaps.append(_COPIED)
                yield event
        if found.limits:
            if not event:
                yield (event := self._event(log, "", log.time))
            event.session_observed.limits.extend(found.limits.values())
        node = "compaction" if log.node_id == "model-calls" else log.node_id
        for gaps in _parts(list(log.gaps.items())):
            event = self._event(log, node, min(time for _, (time, _) in gaps))
            for name, (time, reason) in gaps:
                gap = event.session_observed.gaps.add(id=name, reason=reason)
                if time:
                    set_time(gap.time, time)
            yield event

    def _retractions(self, log: Log, before: Claims, now: Claims) -> Iterator[Event]:
        """An earlier import may have seen a request before its answer, or the totals too early."""
        for session_id, gaps in groupby(sorted(before.gaps - now.gaps), lambda gap: gap[0]):
            for part in _parts([name for _, name in gaps]):
                event = self._event(log, "", log.time)
                event.session_observed.session_id = session_id
                event.session_observed.closed_gaps.extend(part)
                yield event
        for name in before.remainders.keys() - now.remainders.keys():
            event = self._event(log, "", before.remainders[name])
            nothing = Usage(response_id=name, remainder=True, input_tokens=0, output_tokens=0)
            nothing.model = name.partition(":")[2].rpartition(":")[0]
            nothing.time.CopyFrom(event.time)
            event.session_observed.responses.append(nothing)
            yield event

    def _event(self, log: Log, node: str, time: int) -> Event:
        event = Event(node_id=node or "main")
        set_time(event.time, time or log.time or log.file.changed_ns // 1_000_000 or 1)
        observed = event.session_observed
        observed.session_id, observed.parent_session_id = log.session_id, log.parent_session_id
        observed.source, observed.project = self._agent.source, log.project
        observed.user = sendable(user_at_host())
        if log.branch:
            observed.labels["branch"] = log.branch
        return event


def _parts(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + _PER_EVENT] for start in range(0, len(items), _PER_EVENT))


def _saved_logs(cursor: Cursor, kind: type[L]) -> dict[bytes, L]:
    with suppress(msgspec.DecodeError):
        return msgspec.msgpack.decode(cursor.state, type=dict[bytes, kind])  # type: ignore[valid-type]
    return {}


def _read_file(line_format: LineFormat[Any], log: ClaudeLog | CodexLog, file: LogFile) -> Findings:
    found = Findings()
    if file != log.file:
        for lines in line_format.new_lines(log, file, found):
            log.read(lines, found)
    return found
