"""Makes a response count once when several attempts and sessions have reported it.

`settle` takes nodes and sessions as their own events give them, and decides what counts in each:

1. A session's response that an attempt reported counts in that attempt.
2. So does whatever else the session spent while the attempt ran. An exact attempt has it already,
   in its remainder. Any other gains it, and its remainder shrinks by as much.
3. A log's remainder shrinks by what others reported and the log does not have.
4. Of all that are left with one provider's id, the lowest rank and then the earliest counts it.

Nothing passes between two teams, whatever ids their events give.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from accounting_service.ledger.counting import reported
from accounting_service.ledger.identity import Rank, Sighting, absorb, pair
from accounting_service.ledger.nodes import Attempt, Node, NodeKey
from accounting_service.ledger.periods import MINUTE
from accounting_service.ledger.reports import AGGREGATE, Report, provider_ids_in
from accounting_service.ledger.runs import Run, may_be_same
from accounting_service.ledger.sessions import Gap, Session, near
from accounting_service.ledger.sums import NOTHING, UNKNOWN
from service_kit.session_ids import whole_session

_PROVIDERS_OF_RECORDERS = ("", "external")
_LEGS = ("input", "output", "cost", "cache_read", "cache_write", "reasoning")


class Party(NamedTuple):
    """What settling needs to know of a run."""

    team: str
    # A user's or team's own token sent it, so its figures never lower an executor's.
    is_self_reported: bool


def party_of(run: Run) -> Party:
    return Party(run.origin.team, run.sender is not None)


class _Call:
    def __init__(self, key: NodeKey, attempt: Attempt, party: Party) -> None:
        self.attempt = attempt
        self.party = party
        lines, exact, _ = reported(attempt)
        self.is_exact = exact and not any(line.amount.short for line in lines)
        self.is_voided = any(line.voided for line in lines)
        is_recorded = party.is_self_reported or attempt.start.provider in _PROVIDERS_OF_RECORDERS
        rank = Rank.RECORDER if is_recorded else Rank.MODEL_CALL
        self.order = (rank, attempt.started_at, key, attempt.invocation, attempt.number)
        last = max([attempt.last_event_at, *(line.time for line in lines)])
        self.times = range(attempt.started_at, last + 1)
        self.responses: list[Sighting] = []
        self.remainders: list[Sighting] = []
        for line in lines:
            each = self._sighting(line, rank)
            each.is_self_reported = party.is_self_reported
            is_sum = line.remainder or (line.response_id == AGGREGATE and not each.names)
            is_sum |= each.rank is Rank.AGGREGATE
            (self.remainders if is_sum else self.responses).append(each)
        # What sessions show that it spent, beyond `responses`.
        self.unseen: list[Sighting] = []
        # Its remainders, less `unseen`.
        self.left = [replace(each) for each in self.remainders]

    def _sighting(self, line: Report, rank: Rank) -> Sighting:
        if line.response_id != AGGREGATE:
            names = tuple(provider_ids_in([line.response_id]))
            return Sighting(line, rank, names, line.aliases, line.time)
        names = tuple(provider_ids(self.attempt))
        if len(self.attempt.responses) > 1:
            return Sighting(line, Rank.AGGREGATE, names if self.is_exact else (), (), line.time)
        return Sighting(line, rank, names, (), line.time)

    def counted(self) -> list[Sighting]:
        if self.is_exact:
            return self.responses + self.remainders
        return self.responses + self.unseen + self.left


def provider_ids(attempt: Attempt) -> list[str]:
    """Those of its responses that are not stored apart."""
    names = provider_ids_in(attempt.responses)
    return [*names, *attempt.aggregate.aliases] if attempt.aggregate else names


def settle(
    nodes: Mapping[NodeKey, Node], sessions: Iterable[Session], runs: Mapping[str, Run]
) -> dict[NodeKey, Node]:
    """Sets `settled` in the nodes' attempts, and returns them with the nodes of the sessions."""
    calls = [
        _Call(key, attempt, party_of(runs[key[0]]))
        for key, node in nodes.items()
        for attempt in node.attempts
        if not attempt.start.spends_nothing
    ]
    calls.sort(key=lambda call: call.order)
    drivers: dict[str, list[_Call]] = {}
    for call in calls:
        for session_id in () if call.is_voided else call.attempt.sessions:
            drivers.setdefault(session_id, []).append(call)

    sessions = sorted(sessions, key=lambda session: session.id)
    rests = []
    own_drivers = []
    for session in sessions:
        team = runs[session.run_id].origin.team
        own = [call for call in drivers.get(session.id, []) if may_be_same(call.party.team, team)]
        rest, gaps = _hand_over(session, own)
        rests.append((_of_team(rest, team), gaps))
        own_drivers.append(own)
    for (rest, _), own in zip(rests, own_drivers, strict=True):
        _shrink_remainders(rest, own)

    in_sessions = [each for rest, _ in rests for each in rest]
    in_sessions.sort(key=lambda each: (not each.in_log, each.time))
    trusted: list[Sighting] = []
    self_reported: list[Sighting] = []
    for call in calls:
        group = self_reported if call.party.is_self_reported else trusted
        group += _of_team(call.counted(), call.party.team)
    lost = _lost([*_aggregates_first(trusted), *_aggregates_first(self_reported), *in_sessions])
    for call in calls:
        if counted := call.counted():
            lines = (each.report for each in counted if id(each) not in lost)
            call.attempt.settled = [line for line in lines if line.amount != NOTHING]
    settled = dict(nodes)
    for node in nodes.values():
        node.shared = True
    for session, (rest, gaps) in zip(sessions, rests, strict=True):
        settled |= session.nodes((each for each in rest if id(each) not in lost), gaps)
    return settled


def settle_alone(session: Session) -> dict[NodeKey, Node]:
    """`settle` for a session that shares nothing with any other, nor with an attempt."""
    sightings = session.sightings()
    _shrink_remainders(sightings, [])
    return session.nodes(sightings, session.open_gaps())


def _hand_over(session: Session, drivers: Sequence[_Call]) -> tuple[list[Sighting], list[Gap]]:
    """Gives the attempts that drove a session their part of it, and returns the rest."""
    sightings, gaps = session.sightings(), session.open_gaps()
    if not drivers:
        return sightings, gaps

    def driver_at(time: int) -> _Call | None:
        running = (call for call in drivers if time in call.times)
        return max(running, key=lambda call: call.times.start, default=None)

    known = []
    for call in drivers:
        for each in call.responses:
            times = call.times if call.attempt.end.outcome else near(each.time)
            is_here = whole_session(each.report.session_id or call.attempt.session_id) == session.id
            known.append((each, times if is_here else range(0)))
    pairs, unpaired = pair(known, (each for each in sightings if not each.report.remainder))
    for kept, other in pairs:
        absorb(kept, other)
    rest = [each for each in sightings if each.report.remainder]
    for each in unpaired:
        if driver := driver_at(each.time):
            each.report = replace(each.report, session_id=session.id)
            driver.unseen.append(each)
            _take_off(driver.left, each.report)
        else:
            rest.append(each)
    return rest, [gap for gap in gaps if not driver_at(gap.time)]


def _shrink_remainders(rest: list[Sighting], drivers: Sequence[_Call]) -> None:
    remainders = [each for each in rest if each.report.remainder]
    if not remainders:
        return
    remainders.sort(key=lambda each: (each.time, each.report.response_id))
    others = [(each.time, each) for each in rest if not each.in_log and not each.report.remainder]
    others.sort(key=lambda timed: (timed[0], timed[1].report.response_id))
    for call in drivers:
        spent = (*call.responses, *call.unseen, *call.left)
        others += ((call.times.start, each) for each in spent if not each.in_log)
    for time, each in others:
        _take_off([later for later in remainders if later.time + MINUTE >= time], each.report)


def _take_off(remainders: Sequence[Sighting], response: Report) -> None:
    """From the first remainder that may hold the response. Its model may be spelt another way."""
    holding = [each for each in remainders if each.report.amount.input + each.report.amount.output]
    if not holding or not response.amount.input + response.amount.output:
        return
    chosen = next((each for each in holding if each.report.model == response.model), holding[0])
    whole, part = chosen.report.amount, response.amount
    legs = {leg: max(getattr(whole, leg) - getattr(part, leg), 0) for leg in _LEGS}
    if legs["input"] or legs["output"]:
        chosen.report = replace(chosen.report, amount=replace(whole, **legs, roughly_priced=1))
    else:
        nothing = UNKNOWN if whole.short else NOTHING
        chosen.report = replace(chosen.report, amount=nothing, unpriced="", price=0)


def _of_team(sightings: list[Sighting], team: str) -> list[Sighting]:
    for each in sightings:
        each.team = team
    return sightings


def _aggregates_first(sightings: list[Sighting]) -> list[Sighting]:
    return sorted(sightings, key=lambda each: each.rank is not Rank.AGGREGATE)


def _lost(in_order: list[Sighting]) -> set[int]:
    """The `id` of each sighting whose response an earlier one has. That one absorbs it."""
    # By name, and then by team.
    owners: dict[str, dict[str, Sighting]] = {}
    lost = set()
    for each in in_order:
        if each.report.voided:
            continue
        earlier = (owner for name in each.names for owner in owners.get(name, {}).values())
        owner = next((owner for owner in earlier if may_be_same(owner.team, each.team)), each)
        if owner is not each and each.rank is not Rank.AGGREGATE:
            lost.add(id(each))
            if owner.rank is not Rank.AGGREGATE:
                absorb(owner, each)
        for name in each.names:
            owners.setdefault(name, {}).setdefault(owner.team, owner)
    return lost
