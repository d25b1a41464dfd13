"""Method calls in both directions over the one gRPC stream between a pod and its executor.

A message is JSON. It is decoded into the annotated types of the method that it names, so the
other side can reach only the methods that were offered, and only with values of those types.
"""

import asyncio
import inspect
import itertools
from base64 import b64decode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, get_type_hints

import grpc
import msgspec
from google.protobuf.message import Message

from executor_service.graph.text import sendable
from executor_service.launchers.attempts import failure_from
from service_kit.channels import MAX_MESSAGE_BYTES
from service_kit.errors import FailedPrecondition, NotFound, RuntallyError
from service_kit.masking import mask

P = ParamSpec("P")
T = TypeVar("T")

SERVICE, METHOD = "runtally.Pods", "Attach"


class Stream(Protocol):
    async def read(self) -> Any: ...

    async def write(self, message: bytes, /) -> None: ...


class _Call(msgspec.Struct, tag=True):
    method: str
    arguments: msgspec.Raw
    # 0 if it gets no answer.
    number: int = 0


class _Answer(msgspec.Struct, tag=True):
    number: int
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    is_not_found: bool = False


class Link:
    """Messages are sent and begun in order. Those sent before `exchange` wait for it."""

    def __init__(self, *offered: object) -> None:
        """The other side may call the public methods of `offered`."""
        self._methods = {
            name: getattr(target, name)
            for target in offered
            for name, _ in inspect.getmembers(type(target), inspect.isfunction)
            if not name.startswith("_")
        }
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._numbers = itertools.count(1)
        self._asked: dict[int, tuple[asyncio.Future[Any], Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._closed: asyncio.Future[RuntallyError] = asyncio.get_running_loop().create_future()

    def ask(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **_: P.kwargs
    ) -> asyncio.Future[T]:
        """Call an async method of the other side, given as `Class.method`."""
        if self._closed.done():
            raise self._closed.result()
        number, answer = next(self._numbers), asyncio.get_running_loop().create_future()
        self._outgoing.put_nowait(_encode(_Call(method.__name__, _raw(args), number)))
        self._asked[number] = (answer, _types_of(method)[1])
        return answer

    def tell(
        self, method: Callable[Concatenate[Any, P], None], *args: P.args, **_: P.kwargs
    ) -> None:
        """Call a plain method of the other side."""
        if not self._closed.done():
            self._outgoing.put_nowait(_encode(_Call(method.__name__, _raw(args))))

    async def exchange(self, stream: Stream) -> None:
        """Returns when the stream ends or the link is closed. Raises if a message is unsound."""
        tasks = [asyncio.create_task(work(stream)) for work in (self._read, self._write)]
        try:
            waits: list[asyncio.Future[Any]] = [*tasks, self._closed]
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    def close(self, error: RuntallyError) -> None:
        """Every open call, and every later one, raises the error."""
        if not self._closed.done():
            self._closed.set_result(error)
        for task in self._answering:
            task.cancel()
        while self._asked:
            answer, _ = self._asked.popitem()[1]
            if not answer.done():
                answer.set_exception(error)

    async def _write(self, stream: Stream) -> None:
        # Reading tells why the stream has ended.
        with suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            while True:
                await stream.write(await self._outgoing.get())
        await asyncio.wait([self._closed])

    async def _read(self, stream: Stream) -> None:
        while isinstance(frame := await stream.read(), bytes):
            message: _Call | _Answer = msgspec.json.decode(frame, type=_Call | _Answer)
            if isinstance(message, _Answer):
                self._take(message)
            elif message.number:
                self._answering.add(task := asyncio.create_task(self._answer(message)))
                task.add_done_callback(self._answering.discard)
                await asyncio.sleep(0)  # It begins before the next message does.
            else:
                self._perform(message)

    def _perform(self, call: _Call) -> Any:
        try:
            method = self._methods[call.method]
            arguments = _decode(call.arguments, _types_of(method.__func__)[0])
        except (KeyError, msgspec.DecodeError) as error:
            raise FailedPrecondition(
                f"the pod and its executor do not agree on `{call.method[:40]}` ({error}); "
                "build the pod's image on the executor's version of runtally"
            ) from None
        return method(*arguments)

    async def _answer(self, call: _Call) -> None:
        try:
            frame = _encode(_Answer(call.number, _raw(await self._perform(call))))
            if len(frame) > MAX_MESSAGE_BYTES:
                raise FailedPrecondition(f"a pod can send {MAX_MESSAGE_BYTES >> 20} MiB at most")
        except Exception as error:
            text = sendable(mask(failure_from(error).error))
            frame = _encode(_Answer(call.number, error=text, is_not_found=type(error) is NotFound))
        self._outgoing.put_nowait(frame)

    def _take(self, message: _Answer) -> None:
        answer, result_type = self._asked[message.number]
        if answer.cancelled():
            pass
        elif message.error is None:
            answer.set_result(_decode(message.result, result_type))
        else:
            kind = NotFound if message.is_not_found else FailedPrecondition
            answer.set_exception(kind(message.error))
        del self._asked[message.number]


@cache
def _types_of(method: Callable[..., object]) -> tuple[Any, Any]:
    """Those of its arguments, as one tuple, and of its result."""
    hints = get_type_hints(method)
    result = hints.pop("return")
    return tuple.__class_getitem__(tuple(hints.values())), result


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(_encode(value))


def _encode(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=_to_json)


def _decode(raw: msgspec.Raw, kind: Any) -> Any:
    return msgspec.json.decode(raw, type=kind, dec_hook=_from_json)


def _to_json(value: object) -> bytes | str:
    if isinstance(value, Message):
        return value.SerializeToString()
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent to or from a pod")


def _from_json(kind: type, value: Any) -> object:
    return kind.FromString(b64decode(value)) if issubclass(kind, Message) else Path(value)
