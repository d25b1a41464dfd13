"""Reads the lines of one of Codex's rollout files, without I/O.

Each response has a `token_usage_record`. Older files have only `token_count` events, which carry a
running total and no id, and which a fork or subagent replays from its parent's file.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from executor_service.providers.sellers import seller_of
from runtally.importers.sessions.logs import (
    Count,
    Findings,
    LineFormat,
    Log,
    Moment,
    milliseconds,
    set_time,
)
from runtally_api.accounting.v1.events_pb2 import LimitReading, Usage

_MODEL_ITEMS = frozenset({"reasoning", "function_call", "custom_tool_call"})
_TURN_STARTS = ("task_started", "turn_started")
_TURN_ENDS = ("task_complete", "turn_complete")
# A replay is written all at once, so a pause this long ends one whose ids do not say when.
_PAUSE_MS = 1000


class _Counts(Struct, gc=False):
    input_tokens: Count
    output_tokens: Count
    cached_input_tokens: Count | None = None
    cache_write_input_tokens: Count | None = None
    reasoning_output_tokens: Count | None = None


class _Info(Struct, gc=False):
    total_token_usage: _Counts
    last_token_usage: _Counts


class _Window(Struct, gc=False):
    used_percent: float
    window_minutes: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    resets_at: Annotated[int, Meta(ge=0, lt=2**37)] | str | None = None


class _Limits(Struct, gc=False):
    limit_id: str | None = None
    primary: _Window | None = None
    secondary: _Window | None = None


class _Settings(Struct, gc=False):
    service_tier: str | None = None


class _Git(Struct, gc=False):
    branch: str | None = None


class _Payload(Struct, gc=False):
    type: str = ""
    role: str = ""
    id: str | None = None
    turn_id: str | None = None
    thread_id: str | None = None
    response_id: str | None = None
    model: str | None = None
    usage: _Counts | None = None
    info: _Info | None = None
    rate_limits: _Limits | None = None
    error: Any = None
    thread_settings: _Settings | None = None
    cwd: str | None = None
    git: _Git | None = None
    source: Any = None
    parent_thread_id: str | None = None
    forked_from_id: str | None = None
    history_base: Any = None
    subagent_history_start_ordinal: Count | None = None


class _Line(Struct, gc=False):
    timestamp: Moment
    type: str
    payload: _Payload
    ordinal: Count | None = None


FORMAT = LineFormat(_Line, ("session_meta", "turn_context", "token_usage_record", "event_msg"))


class CodexLog(Log):
    has_meta: bool = False
    model: str = ""
    service_tier: str = ""
    # The lines that were copied from another thread end at this ordinal, or when `replaying` does.
    first_ordinal: int = 0
    replaying: bool = False
    replay_has_ids: bool = False
    # Input and output, as in the last `token_count`.
    total: tuple[int, int] | None = None
    expects_records: bool = False
    last_record: tuple[str, int] = ("", 0)
    # Since the last `token_count`, a record has been read.
    recorded: bool = False
    # The model has written something whose usage has not been read.
    usage_is_due: bool = False
    turn: str = ""
    turn_is_old: bool = False
    # This turn's `token_count` events that brought no usage. A cut stream leaves nothing else.
    repeats: int = 0
    repeats_at_last_record: int = 0
    repeated_before_last_record: bool = False

    def read(self, lines: list[_Line], found: Findings) -> None:
        limits: dict[str, tuple[int, _Window]] = {}
        for line in lines:
            kind, payload = line.type, line.payload
            if kind == "response_item":
                if payload.type in _MODEL_ITEMS or payload.role == "assistant":
                    self.usage_is_due = True
                if not self.replaying:
                    continue
            elif kind == "event_msg":
                kind = payload.type
                if kind == "item_completed":
                    continue
            previous, self.time = self.time, milliseconds(line.timestamp)
            if kind == "turn_context":
                self.model = payload.model or self.model
            if kind == "session_meta":
                self._read_meta(payload, has_ordinals=line.ordinal is not None)
            elif (line.ordinal or 0) < self.first_ordinal or (
                self.replaying and self._is_replayed(payload, previous)
            ):
                self.usage_is_due = False
                self.total = _pair(payload.info.total_token_usage) if payload.info else self.total
            elif kind == "token_count":
                self._read_count(payload.info, found)
                _note_limits(payload.rate_limits, self.time, limits)
            elif kind == "token_usage_record":
                self._read_record(payload, found)
            else:
                self._read_turn(kind, payload)
        found.limits |= {name: _reading(name, *timed) for name, timed in limits.items()}

    def _read_meta(self, meta: _Payload, *, has_ordinals: bool) -> None:
        # A file's first line is about its own thread, and any later one is a copy.
        if meta.id != self.session_id and (self.has_meta or self.gaps):
            self.replaying = not self.first_ordinal
            return
        self.has_meta = True
        self.session_id, self.project = meta.id or self.session_id, meta.cwd or ""
        self.branch = (meta.git and meta.git.branch) or ""
        self.parent_session_id = meta.parent_thread_id or _spawned_by(meta.source)
        self.first_ordinal = (meta.subagent_history_start_ordinal or 0) if has_ordinals else 0
        self.replaying = bool(meta.forked_from_id) and not (meta.history_base or self.first_ordinal)
        # The file may be read again from its top.
        self.total, self.recorded, self.expects_records = None, False, bool(meta.history_base)
        self.last_record, self.replay_has_ids = ("", 0), False

    def _is_replayed(self, payload: _Payload, previous: int) -> bool:
        """A replayed turn is older than the thread, as their ids show."""
        thread, turn = _time_in_id(self.session_id), _time_in_id(payload.turn_id or "")
        if thread and turn:
            self.replay_has_ids = True
            self.replaying = turn < thread
        elif not self.replay_has_ids:
            self.replaying = self.time - max(previous, thread) < _PAUSE_MS
        return self.replaying

    def _read_record(self, record: _Payload, found: Findings) -> None:
        name = record.response_id or ""
        is_copy = record.thread_id and record.thread_id != self.session_id
        if is_copy or (name, self.time) == self.last_record:
            return
        # A gateway may give every response the same id.
        is_own = name and name != self.last_record[0]
        self.last_record, self.expects_records = (name, self.time), True
        if record.usage and any(_pair(record.usage)):
            self._count(name if is_own else f"at {self.time}", record.usage, found)
            self.recorded = True
            self.repeated_before_last_record = self.repeats > self.repeats_at_last_record
            self.repeats_at_last_record = self.repeats

    def _read_count(self, info: _Info | None, found: Findings) -> None:
        if info and not any(_pair(info.last_token_usage)):
            return  # Codex's own estimate of the context, as after a compaction.
        before, self.total = self.total, _pair(info.total_token_usage) if info else self.total
        if self.recorded:
            self.recorded = False
        elif info and self.total != before and (self.usage_is_due or not self.expects_records):
            name, last = f"total {self.total} at {self.time}", info.last_token_usage
            self._count(name, last, found)
            self.turn_is_old = True
            if before and info.total_token_usage.input_tokens > before[0] + last.input_tokens:
                self.gaps[name] = (self.time, "the running total grew by more than its responses")
        else:
            self.repeats += 1

    def _count(self, name: str, counts: _Counts, found: Findings) -> None:
        self.usage_is_due = False
        found.responses["", name] = usage = Usage(
            response_id=name,
            model=self.model,
            model_assumed=True,
            input_tokens=counts.input_tokens,
            output_tokens=counts.output_tokens,
            cache_read_tokens=counts.cached_input_tokens,
            cache_write_tokens=counts.cache_write_input_tokens,
            reasoning_tokens=counts.reasoning_output_tokens,
            service_tier=self.service_tier,
        )
        if name.startswith("gen-"):
            usage.seller = seller_of(response_id=name)
        set_time(usage.time, self.time)

    def _read_turn(self, kind: str, payload: _Payload) -> None:
        if kind in _TURN_STARTS:
            self.turn = payload.turn_id or str(self.time)
            self.gaps[f"turn:{self.turn}"] = (self.time, "a turn has no end in the log")
            self.repeats = self.repeats_at_last_record = 0
            self.turn_is_old = self.usage_is_due = self.repeated_before_last_record = False
        elif kind in _TURN_ENDS:
            self.gaps.pop(f"turn:{self.turn}", None)
            if _text_at(payload.error, "codex_error_info") == "usage_limit_exceeded":
                self.repeats -= 1
            if not self.turn_is_old and (self.repeats > 0 or self.usage_is_due):
                reason = "a response was cut off, or came without usage"
                self.gaps[f"lost:{self.turn}"] = (self.time, reason)
        elif kind == "turn_aborted":
            self.gaps.pop(f"turn:{self.turn}", None)
            self.gaps[f"stopped:{self.time}"] = (self.time, "a turn was interrupted")
        elif kind == "compacted":
            # A compaction repeats the count before its own request.
            self.repeats -= self.repeated_before_last_record
            self.repeats_at_last_record = self.repeats
            self.repeated_before_last_record = False
        elif payload.thread_settings:
            self.service_tier = payload.thread_settings.service_tier or ""


def _pair(counts: _Counts) -> tuple[int, int]:
    return counts.input_tokens, counts.output_tokens


def _time_in_id(name: str) -> int:
    """A UUID of version 7 begins with the time that it was made. 0 for any other id."""
    try:
        return int(name[:8] + name[9:13], 16) if len(name) == 36 and name[14] == "7" else 0
    except ValueError:
        return 0


def _spawned_by(source: object) -> str:
    return _text_at(source, "subagent", "thread_spawn", "parent_thread_id")


def _text_at(value: object, *keys: str) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else ""


def _note_limits(limits: _Limits | None, time: int, latest: dict[str, tuple[int, _Window]]) -> None:
    if limits:
        # Some models have limits of their own, beside the subscription's.
        prefix = "" if limits.limit_id in (None, "codex") else f"{limits.limit_id} "
        if limits.primary:
            latest[prefix + "primary"] = time, limits.primary
        if limits.secondary:
            latest[prefix + "secondary"] = time, limits.secondary


def _reading(name: str, time: int, window: _Window) -> LimitReading:
    reading = LimitReading(
        name=name, used_percent=window.used_percent, window_minutes=window.window_minutes or 0
    )
    set_time(reading.time, time)
    if isinstance(window.resets_at, int):
        reading.resets_at.seconds = window.resets_at
    return reading
