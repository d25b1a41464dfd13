"""The recorder for programs without an event loop. Delivery runs on a thread of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from runtally.loop_thread import OnLoopThread, constructor
from runtally.recorder.asynchronous import AsyncRecorder
from runtally.recorder.journal import Attempt, Journal
from runtally.recorder.usage import usages_of

_INIT = constructor(AsyncRecorder)


@dataclass
class Step:
    """One attempt of a node. Its `output` is kept if the block ends without an exception."""

    _journal: Journal
    _attempt: Attempt
    output: str = ""

    def record(
        self, usage: object, *, model: str = "", response_id: str = "", time: datetime | None = None
    ) -> None:
        self._journal.report(self._attempt, usages_of(usage, model, response_id, time))


class Recorder(OnLoopThread[AsyncRecorder]):
    """Use it with `with`, from any threads. Its arguments and methods are AsyncRecorder's."""

    __init__ = _INIT

    @property
    def run_id(self) -> str:
        return self._inner.run_id

    def record(
        self,
        usage: object,
        *,
        model: str = "",
        node: str = "model",
        response_id: str = "",
        time: datetime | None = None,
    ) -> None:
        self._inner.journal.response(node, usages_of(usage, model, response_id, time))

    @contextmanager
    def step(
        self, node: str, *, iteration: str = "", spends_nothing: bool = False
    ) -> Iterator[Step]:
        journal = self._inner.journal
        attempt = journal.start_attempt(node, iteration, spends_nothing)
        step = Step(journal, attempt)
        try:
            yield step
        except BaseException as error:
            journal.end_attempt(attempt, "", error)
            raise
        journal.end_attempt(attempt, step.output, None)

    def flush(self, timeout: float = 10.0) -> bool:
        return self.call(lambda recorder: recorder.flush(timeout))
