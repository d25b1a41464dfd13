"""The recorder for programs without an event loop. Delivery runs on a thread of its own."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TypeVar

from runtally.loop_thread import OnLoopThread, constructor
from runtally.recorder.asynchronous import AsyncRecorder
from runtally.recorder.journal import Attempt, Journal
from runtally.recorder.usage import usages_of

T = TypeVar("T")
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
        reports = usages_of(usage, model, response_id, time)
        _written(partial(self._journal.report, self._attempt, reports))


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
        reports = usages_of(usage, model, response_id, time)
        _written(partial(self._inner.journal.response, node, reports))

    @contextmanager
    def step(
        self, node: str, *, iteration: str = "", spends_nothing: bool = False
    ) -> Iterator[Step]:
        journal = self._inner.journal
        attempt = _written(partial(journal.start_attempt, node, iteration, spends_nothing))
        step = Step(journal, attempt)
        try:
            yield step
        except BaseException as error:
            _written(partial(journal.end_attempt, attempt, "", error))
            raise
        _written(partial(journal.end_attempt, attempt, step.output, None))

    def flush(self, timeout: float = 10.0) -> bool:
        return self.call(lambda recorder: recorder.flush(timeout))


def _written(write: Callable[[], T]) -> T:
    """Ctrl-C can raise anywhere on the main thread, so that thread only waits for a write."""
    main = threading.main_thread()
    # In an `atexit` function the main thread counts as ended, and no other can be started.
    if threading.current_thread() is not main or not main.is_alive():
        return write()
    with ThreadPoolExecutor(1) as writer:
        return writer.submit(write).result()
