"""How a stop reaches everything that is running below it."""

import asyncio
from types import TracebackType
from typing import Protocol

from executor_service.graph.outcomes import Stopped

# How long a call has to hand in its last usage before its processes are ended.
GRACE_SECONDS = 1.2


class _Member(Protocol):
    def stop(self, why: Stopped) -> None: ...


class StopScope:
    """A run or a node. Stopping it stops all that is inside it. The first reason holds."""

    __slots__ = ("_members", "_parents", "stopped")

    def __init__(self, *parents: "StopScope") -> None:
        self.stopped: Stopped | None = None
        self._members: set[_Member] = set()
        self._parents = parents
        for parent in parents:
            parent.add(self)

    def add(self, member: _Member) -> None:
        self._members.add(member)
        if self.stopped:
            member.stop(self.stopped)

    def discard(self, member: _Member) -> None:
        self._members.discard(member)

    def stop(self, why: Stopped) -> None:
        if self.stopped is None:
            self.stopped = why
            for member in list(self._members):
                member.stop(why)

    def close(self) -> None:
        for parent in self._parents:
            parent.discard(self)


class Stoppable:
    """A `with` block that is cancelled, and left quietly, when it or its scope is stopped."""

    __slots__ = ("_cancels", "_scope", "_task", "_timer", "stopped")

    def __init__(self, scope: StopScope) -> None:
        self.stopped: Stopped | None = None
        self._scope = scope
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.Handle | None = None
        self._cancels = 0

    @property
    def interrupted(self) -> bool:
        """The stop reached the block before it was done."""
        return self._cancels > 0

    def __enter__(self) -> "Stoppable":
        self._task = asyncio.current_task()
        self._scope.add(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> bool:
        task, self._task = self._task, None
        self._scope.discard(self)
        if self._timer:
            self._timer.cancel()
        if not (self._cancels and task):
            return False
        for _cancel in range(self._cancels):
            task.uncancel()
        return kind is asyncio.CancelledError and not task.cancelling()

    def stop(self, why: Stopped) -> None:
        if self.stopped is None and self._task:
            self.stopped = why
            # Not at once: a task that stops itself might leave the block with the cancel pending.
            self._timer = self._task.get_loop().call_soon(self._cancel, self._task)

    def _cancel(self, task: asyncio.Task[object]) -> None:
        self._cancels += 1
        task.cancel()
        self._timer = task.get_loop().call_later(GRACE_SECONDS, self._cancel, task)
