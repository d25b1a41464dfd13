"""Why a run must not go on until a person has said so. `top` is the top-level run of its tree."""

from executor_service.graph.outcomes import Paused, PauseKind
from executor_service.graph.recovery import Snapshot, needs_a_person
from executor_service.lifecycle.run import Run

_NODES_NAMED = 5


def reason_to_hold(run: Run, top: Run, snapshot: Snapshot) -> Paused | None:
    """Why no node of the run may start."""
    if reason := lost_events_reason(top, snapshot.missing_events):
        return Paused(reason, PauseKind.UNCERTAIN)
    if snapshot.pruned and not top.resume_state.forced:
        return lost_output_pause(run, _names(snapshot.pruned))
    recovery = run.resume_state.recovery
    if in_flight := [key for key, was in snapshot.records.items() if needs_a_person(was, recovery)]:
        return Paused(
            "its executor stopped with work in flight, which may have had effects: "
            f"{_names(in_flight)}; {run.command('resume')} goes on with that",
            PauseKind.UNCERTAIN,
        )
    return None


def lost_events_reason(top: Run, missing_events: int) -> str | None:
    if missing_events <= top.resume_state.accepted_missing:
        return None
    return (
        f"accounting lacks {missing_events} of this run's events, as after restoring an old "
        f"backup or with the wrong database; restore them, or {_how_to_force(top)}"
    )


def lost_output_pause(run: Run, what: str) -> Paused:
    reason = f"the output of {what} was pruned or lost; {_how_to_force(run)}"
    return Paused(reason, PauseKind.UNCERTAIN)


def lost_secret_pause(run: Run, node_id: str) -> Paused:
    reason = (
        f"the output of {node_id} holds the value of a secret variable that has changed or is "
        f"unset here; set it and resume, or {_how_to_force(run)}"
    )
    return Paused(reason, PauseKind.UNCERTAIN)


def _how_to_force(run: Run) -> str:
    return f"accept paying for the lost nodes again with {run.command('resume', '--force')}"


def _names(nodes: list[tuple[str, str]]) -> str:
    names = [f"{node} (iteration {number})" if number else node for node, number in nodes]
    return ", ".join(names[:_NODES_NAMED]) + ", ..." * (len(names) > _NODES_NAMED)
