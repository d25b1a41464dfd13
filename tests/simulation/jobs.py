"""What really happened to one run, and the rules about which work may start."""

import re
import zlib
from collections import Counter
from dataclasses import dataclass

from tests.simulation.expectations import Expectation, State
from tests.simulation.rules import AT_ONCE, STALE
from tests.simulation.scheduler import Process
from tests.simulation.workflows import DELAY_SECONDS, Node


@dataclass
class Work:
    """One real execution of a node."""

    # Its usage is reported under this model's name, which identifies it in the ledger.
    name: str
    node: Node
    task: str
    process: Process
    began: float
    # How many resumes had been sent, and which edition of the files was known to be in use.
    resumes: int
    edition: int
    session: str = ""
    tokens: int = 0
    # When the limit that it ran into is lifted.
    retry_at: float = 0.0
    ended: float | None = None
    result: str | State = State.WAITING
    # Its node has since been due with other inputs.
    outdated: bool = False

    @property
    def is_running(self):
        return self.ended is None and self.process.alive


def comment_on(question):
    """An answer names its question, and becomes the gate's output. So it shows where it went."""
    return f"seen-{zlib.crc32(question.encode()):x}"


class Job:
    def __init__(self, world, name, workflow):
        self.name = name
        self.workflow = workflow
        self.run_id = ""
        self.works = []
        # For each edition of the files, how often each node has been edited.
        self.editions = [{}]
        # The oldest edition that the run may be using.
        self.edition = 0
        self.resumes = 0
        # Resumes that may take effect at any time: second ones, and those that got no answer.
        self.stray_resumes = 0
        self.decisions = {}
        self.has_budget = self.cancelled = self.rejected = False
        # The nodes of sub-runs that a rejection may have cancelled.
        self.replaceable = set()
        # A person accepted that results were lost, so older ones or none may stand.
        self.forced = False
        # A person has resumed with `fresh`.
        self.began_afresh = False
        # Pairs of a Work and a next one that may follow it only if its end or session was lost.
        self.repeated, self.restarted, self.too_soon = [], [], []
        self._world = world
        self._by_task = {}
        self._by_place = {}
        self._given = {}
        self._checkout = {}
        # The earliest time at which each delay may end.
        self._delays = {}
        self._strays_used = Counter()

    @property
    def tokens(self):
        return sum(work.tokens for work in self.works)

    def result_of(self, node, task):
        if node.kind == "delay":
            if task not in self._delays:
                self._delays[task] = self._world.now + DELAY_SECONDS
                self._world.after(DELAY_SECONDS, self.note_changed_inputs)
            return "satisfied" if self._has_passed(self._delays[task]) else State.WAITING
        if task in self.decisions:
            return comment_on(task) if self.decisions[task] == "approve" else State.FAILED
        return self._by_task[task].result if task in self._by_task else State.WAITING

    def with_checkout(self, task):
        return re.sub(r"@(\w+)", lambda name: self._checkout[name[1]], task)

    def expectations(self):
        return [Expectation(self, versions) for versions in self.editions[self.edition :]]

    def begin(self, task, session=""):
        """`session` is that of the earlier Work which this one continues."""
        world = self._world
        node = self.workflow.by_name[task.partition("|")[0]]
        name = f"work-{self.name}-{len(self.works)}"
        work = Work(name, node, task, world.process, world.now, self.resumes, self.edition)
        work.session = session or name
        world.note(f"{name} begins {task}" + f" in the session of {session}" * bool(session))
        self._check_is_due(task)
        if before := self._by_place.get(_place(task)):
            self._check_repetition(before, work)
        self.works.append(work)
        self._by_task[task] = self._by_place[_place(task)] = work
        return work

    def end(self, work, result):
        self._world.note(f"{work.name} ends with {result}")
        work.ended, work.result = self._world.now, result
        if isinstance(result, str):
            self._checkout[work.node.name] = result
        self.note_changed_inputs()

    def check_completed(self):
        expectations = self.expectations()
        if not self.forced and not any(isinstance(each.result, str) for each in expectations):
            self._world.found(STALE, f"job {self.name} completed at {_shown(expectations[-1])}")

    def note_changed_inputs(self):
        for expectation in self.expectations():
            for task in expectation.tasks:
                if (work := self._by_place.get(_place(task))) and work.task != task:
                    work.outdated = True
            for place, given in expectation.given.items():
                if self._given.setdefault(place, given) != given:
                    self._given[place] = given
                    self._outdate(self.workflow.by_name[place[0]])

    def _outdate(self, node):
        """What was done inside this loop or sub-run, or after this wait, may be done again."""
        inside = {each.name for each in node.with_body()}
        for work in self._by_place.values():
            follows_wait = not node.body and node.name in work.node.edited_with
            work.outdated |= follows_wait or work.node.name in inside

    def _has_passed(self, moment):
        """Waits go by the wall clock, so one that is wrong may end them at any time."""
        faults = self._world.faults
        return self._world.now >= moment or faults["clock jump"] or faults["clock skew"]

    def _check_is_due(self, task):
        expectations = self.expectations()
        if not self.forced and not any(task in each.tasks for each in expectations):
            self._world.found(STALE, f"{task} is not among {_shown(expectations[-1])}")

    def _check_repetition(self, before, work):
        # A real executor's watchdog ends the nodes of a frozen one.
        if before.is_running and not before.process.frozen:
            self._world.found(AT_ONCE, f"{work.name} began during {before.name}: {work.task}")
        if before.task != work.task or before.outdated or self.forced or self._was_edited(before):
            return
        if not (self._has_passed(before.retry_at) or self._was_resumed(before)):
            self.too_soon.append((before, work))
        is_unfinished = work.node.kind == "agent" and not isinstance(before.result, str)
        may_restart = self.began_afresh or work.node.name in self.replaceable
        if is_unfinished and work.session != before.session and not may_restart:
            self.restarted.append((before, work))
        if isinstance(before.result, str):
            follows_failure = "none" in work.task.split("|")
            renewable = work.node.always_run or work.node.name in self.replaceable
            if not ((renewable or follows_failure) and self._was_resumed(before)):
                self.repeated.append((before, work))
        elif before.ended is None and not (
            self.workflow.rerun_uncertain or self._was_resumed(before)
        ):
            self.repeated.append((before, work))

    def _was_edited(self, work):
        first, *later = self.editions[min(work.edition, self.edition) :]
        return any(first.get(n) != each.get(n) for each in later for n in work.node.edited_with)

    def _was_resumed(self, work):
        if self.resumes > work.resumes:
            return True
        self._strays_used[_place(work.task)] += 1
        return self._strays_used[_place(work.task)] <= self.stray_resumes


def round_of(task):
    """The round of its loop that a task belongs to, counted from 1."""
    previous = task.split("|")[5]
    return int(previous.split()[-1]) + 1 if previous else 1


def _place(task):
    name, _, _, item, *_ = task.split("|")
    return name, item, round_of(task)


def _shown(expectation):
    return "; ".join(f"{task} -> {result}" for task, result in expectation.tasks.items())
