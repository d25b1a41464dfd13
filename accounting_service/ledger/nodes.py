"""A node's attempts, as its events build them up.

Events are applied in the order of (invocation, sequence). When one arrives out of that order the
node is built again from its stored events, so the result depends only on the set of them.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from msgspec import field
from msgspec.structs import replace

from accounting_service.ledger.entries import MAX_NOTES, Entry
from accounting_service.ledger.names import tidy_name
from accounting_service.ledger.periods import QUARTER
from accounting_service.ledger.reports import AGGREGATE, Report
from accounting_service.ledger.sums import NOTHING, Fate, Stored, Sum, total_of
from runtally_api.accounting.v1.events_pb2 import STOP_REASON_SUPERSEDED
from service_kit.session_ids import whole_session

# A node keeps this much of an error, or of any other text. Its event has all of it.
MAX_TEXT_LENGTH = 2**16
# An output up to this size is copied to its node, so that a snapshot need not fetch the event.
COPIED_OUTPUT_BYTES = 512
# The kind of the call that stands for an agent of an observed session.
SESSION = "observed session"

Position = tuple[int, int]
# run_id, node_id, iteration
NodeKey = tuple[str, str, str]
# A time, and the position that breaks ties.
StartOrder = tuple[int, int, int]


class Outcome(IntEnum):
    NONE = 0
    COMPLETED = 1
    FAILED = 2
    STOPPED = 3
    SKIPPED = 4


class Start(Stored):
    kind: str = ""
    fingerprint: str = ""
    provider: str = ""
    model: str = ""
    spends_nothing: bool = False
    resume_state: str = ""
    continues_session: str = ""


class End(Stored):
    outcome: Outcome = Outcome.NONE
    sequence: int = 0
    time: int = 0
    all_reported: bool = False
    # A small output, else the error, the stop's detail or the reason for skipping.
    text: str = ""
    output_bytes: int = 0
    fingerprint: str = ""
    structured: bool = False
    output_chunks: int = 0
    not_sent: bool = False
    stop_reason: Any = 0
    resume_state: str = ""


class Result(Stored):
    """What became of an attempt's work."""

    fate: Fate
    # The invocation of the attempt that decides it. If that closes, an OPEN fate means failure.
    invocation: int


NOT_STARTED = Start()
NOT_ENDED = End()


class Attempt(Stored):
    invocation: int
    number: int
    first_sequence: int
    started_at: int
    last_event_at: int
    start: Start
    end: End
    # The latest report of each response.
    responses: dict[str, Report] = field(default_factory=dict)
    aggregate: Report | None = None
    last_report_at: int | None = None
    session_id: str = ""
    # It completed, and so did a later call that did not continue it.
    repeated: bool = False
    notes: tuple[str, ...] = ()
    # The sequence and size of each chunk of its output.
    chunks: list[tuple[int, int]] = field(default_factory=list)
    # Responses that are stored apart, added up by model, quarter and price.
    merged: list[Report] = field(default_factory=list)
    output_pruned: bool = False
    # Set if a later attempt went on in its session: the result of that attempt.
    continued: Result | None = None
    # Every session that it has named.
    sessions: tuple[str, ...] = ()
    # Set where others report its responses too: what counts here, in place of its own reports.
    settled: list[Report] | None = None


class Node(Stored):
    """One node in one iteration."""

    first: Position
    last: Position
    # In the order of (invocation, number).
    attempts: list[Attempt] = field(default_factory=list)
    # How many pages of old attempts are stored apart, and the latest attempt on them.
    old_pages: int = 0
    last_old: Position = (0, 0)
    # It shares a response or a session, so it is settled again with each event.
    shared: bool = False


def start_order(attempt: Attempt) -> StartOrder:
    return attempt.started_at, attempt.invocation, attempt.first_sequence


def went_ahead(attempt: Attempt) -> bool:
    """Whether it was neither skipped nor ended before anything was sent."""
    return attempt.end.outcome is not Outcome.SKIPPED and not attempt.end.not_sent


def result_of(attempt: Attempt) -> Result:
    end = attempt.end
    if end.outcome is Outcome.COMPLETED:
        fate = Fate.REPEATED if attempt.repeated else Fate.COMPLETED
    elif attempt.continued:
        return attempt.continued
    elif end.outcome is Outcome.NONE:
        fate = Fate.OPEN
    else:
        fate = Fate.SUPERSEDED if end.stop_reason == STOP_REASON_SUPERSEDED else Fate.FAILED
    return Result(fate, attempt.invocation)


def new_node(first: Entry) -> Node:
    return Node((first.invocation, first.sequence), (0, 0))


def can_apply(node: Node, entries: Iterable[Entry]) -> bool:
    """Whether entries that are in order follow the node's, and concern no attempt set apart."""
    for entry in entries:
        if (entry.invocation, entry.sequence) <= node.last:
            return False
        if node.old_pages and _may_change_old_attempts(node, entry):
            return False
    return True


def _may_change_old_attempts(node: Node, entry: Entry) -> bool:
    named = (attempt_invocation(entry), entry.attempt)
    is_current = _find(node, named)[1] is not None
    if entry.kind == "node_started" and (is_current or entry.payload.continues_session):
        return True
    return bool(entry.attempt) and named <= node.last_old and not is_current


def attempt_invocation(entry: Entry) -> int:
    if entry.kind == "usage_reported":
        return entry.payload.attempt_invocation or entry.invocation
    return entry.invocation


def apply(node: Node, entries: Iterable[Entry]) -> None:
    for entry in entries:
        take_entry(node, entry)
    relate_attempts(node)


def relate_attempts(node: Node) -> None:
    """Marks the attempts that later ones have continued or repeated.

    A chain is an attempt with those that went on in its session, one after another.
    """
    if len(node.attempts) < 2:
        return
    continuation: Result | None = None
    chain_completed = later_chain_completed = False
    for attempt in reversed(node.attempts):
        attempt.repeated, attempt.continued = False, None
        if attempt.start.spends_nothing or not went_ahead(attempt):
            continue
        if continuation is None:
            later_chain_completed |= chain_completed
            chain_completed = False
        attempt.continued = continuation
        if attempt.end.outcome is Outcome.COMPLETED:
            attempt.repeated, chain_completed = later_chain_completed, True
        continuation = result_of(attempt) if attempt.start.continues_session else None


def take_entry(node: Node, entry: Entry) -> None:
    """Call `relate_attempts` after the last one."""
    node.last = (entry.invocation, entry.sequence)
    attempt = _attempt_for(node, entry)
    kind, payload = entry.kind, entry.payload
    if entry.invocation == attempt.invocation:
        attempt.last_event_at = entry.time
    if entry.digest:
        attempt.output_pruned = True
    for report in entry.reports:
        _take_report(attempt, report, entry)

    if kind == "node_started":
        attempt.start = Start(
            tidy_name(payload.kind),
            payload.fingerprint[:MAX_TEXT_LENGTH],
            tidy_name(payload.provider),
            tidy_name(payload.model),
            payload.spends_nothing,
            payload.resume_state[:MAX_TEXT_LENGTH],
            payload.continues_session[:MAX_TEXT_LENGTH],
        )
    elif kind == "output_chunk":
        if not attempt.end.outcome:
            attempt.chunks.append((entry.sequence, len(payload.text.encode())))
    elif kind == "node_skipped":
        reason = payload.reason[:MAX_TEXT_LENGTH]
        _end(attempt, End(Outcome.SKIPPED, entry.sequence, entry.time, text=reason))
    else:
        if session_id := payload.session_id:
            attempt.session_id = session_id[:MAX_TEXT_LENGTH]
            _note_session(attempt, tidy_name(whole_session(session_id)))
        if kind != "usage_reported":
            _end(attempt, _end_of(entry))


def _note_session(attempt: Attempt, session_id: str) -> None:
    if session_id and session_id not in attempt.sessions:
        attempt.sessions += (session_id,)


def _attempt_for(node: Node, entry: Entry) -> Attempt:
    invocation, number = attempt_invocation(entry), entry.attempt
    if not number:
        number = 1
        if node.attempts and (latest := node.attempts[-1]).invocation == invocation:
            number = latest.number + 1 if latest.end.outcome else latest.number
    index, attempt = _find(node, (invocation, number))
    if attempt is None:
        attempt = Attempt(
            invocation, number, entry.sequence, entry.time, entry.time, NOT_STARTED, NOT_ENDED
        )
        node.attempts.insert(index, attempt)
    return attempt


def _find(node: Node, wanted: Position) -> tuple[int, Attempt | None]:
    """The attempt of that invocation and number, or where it would stand."""
    index = len(node.attempts)
    while index:
        attempt = node.attempts[index - 1]
        position = (attempt.invocation, attempt.number)
        if position <= wanted:
            return index, attempt if position == wanted else None
        index -= 1
    return 0, None


def _take_report(attempt: Attempt, report: Report, entry: Entry) -> None:
    if report.problem and len(attempt.notes) < MAX_NOTES and report.problem not in attempt.notes:
        attempt.notes += (report.problem,)
    if report.session_id:
        _note_session(attempt, report.session_id)
    is_aggregate = report.response_id == AGGREGATE
    earlier = attempt.aggregate if is_aggregate else attempt.responses.get(report.response_id)
    if earlier is not None and earlier.amount.reports:
        old, new = earlier.amount, report.amount
        if entry.invocation != attempt.invocation:
            # It was read from what the attempt left behind, which its own holder may have passed.
            if not new.reports or new.input + new.output < old.input + old.output:
                return
        elif not new.reports:
            report = replace(earlier, amount=replace(old, short=1))
    if is_aggregate:
        attempt.aggregate = report
    else:
        attempt.responses[report.response_id] = report
    if report.amount.reports:
        attempt.last_report_at = entry.time


def _end_of(entry: Entry) -> End:
    payload = entry.payload
    end = End(Outcome.COMPLETED, entry.sequence, entry.time)
    end.fingerprint = payload.fingerprint[:MAX_TEXT_LENGTH]
    end.resume_state = payload.resume_state[:MAX_TEXT_LENGTH]
    if entry.kind == "node_completed":
        output = payload.output
        end.output_bytes = len(output.encode())
        if end.output_bytes <= COPIED_OUTPUT_BYTES:
            end.text = output
        end.all_reported = payload.all_reported
        end.structured = payload.structured
        end.output_chunks = payload.output_chunks
    elif entry.kind == "node_failed":
        end.outcome = Outcome.FAILED
        end.text = payload.error[:MAX_TEXT_LENGTH]
        end.all_reported = payload.all_reported
        end.not_sent = payload.not_sent
    else:
        end.outcome = Outcome.STOPPED
        end.text = payload.detail[:MAX_TEXT_LENGTH]
        end.stop_reason = payload.reason
        end.all_reported = payload.all_reported
        end.not_sent = payload.not_sent
    return end


def _end(attempt: Attempt, end: End) -> None:
    # An attempt's first end stands, so a stopped call's answer is never used.
    if not attempt.end.outcome:
        attempt.end = end


def set_old_attempts_apart(node: Node) -> Node | None:
    """Takes out the attempts that no event in order is likely to touch, as a page of their own."""
    if any(attempt.start.continues_session for attempt in node.attempts):
        # The end of a chain decides how all of its attempts count.
        return None
    current: list[Attempt] = []
    old: list[Attempt] = []
    for attempt in node.attempts[:-1]:
        outcome = attempt.end.outcome
        settled = attempt.repeated or attempt.start.spends_nothing
        may_change = not outcome or (outcome is Outcome.COMPLETED and not settled)
        (current if may_change else old).append(attempt)
    if not old:
        return None
    node.attempts = [*current, node.attempts[-1]]
    node.old_pages += 1
    node.last_old = max(node.last_old, (old[-1].invocation, old[-1].number))
    return Node(node.first, node.last, old)


def set_responses_apart(attempt: Attempt) -> list[Report]:
    """Takes out the attempt's single responses, and leaves their sums."""
    responses = list(attempt.responses.values())
    attempt.responses, attempt.merged = {}, merged_lines((*attempt.merged, *responses))
    return responses


def merged_lines(lines: Iterable[Report]) -> list[Report]:
    """Added up as far as they can be while they still count in the same rows."""
    groups: dict[tuple[Any, ...], list[Sum]] = {}
    for each in lines:
        key = (each.model, each.time // QUARTER, each.price, each.unpriced, each.model_assumed)
        groups.setdefault((key, each.terms, each.session_id), []).append(each.amount)
    merged = []
    for ((model, quarter, price, unpriced, assumed), terms, session_id), sums in groups.items():
        if (amount := total_of(sums)) != NOTHING:
            line = Report("", model, quarter * QUARTER, amount, price, unpriced)
            line.model_assumed, line.terms, line.session_id = assumed, terms, session_id
            merged.append(line)
    return merged


def bring_response_back(attempt: Attempt, response: Report) -> None:
    """Undoes `set_responses_apart` for one response, so that a new report can replace it."""
    attempt.responses[response.response_id] = response
    attempt.merged.append(replace(response, amount=-response.amount))
