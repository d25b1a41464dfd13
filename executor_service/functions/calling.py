"""Calling a function by its name, and turning whatever happens into an outcome."""

from __future__ import annotations

import asyncio
import inspect
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from executor_service.expressions.json_values import compact_json
from executor_service.functions.context import CallContext
from executor_service.functions.importing import import_from_project
from executor_service.functions.tasks import containing_exits
from executor_service.functions.threads import in_thread
from executor_service.graph.outcomes import Completed, Failed
from executor_service.graph.text import sendable
from executor_service.processes.capture import OUTPUT_LIMIT_BYTES, OUTPUT_TOO_LARGE

if TYPE_CHECKING:
    from executor_service.expressions.scope import Scope
    from executor_service.graph.model import Attempt, Step

_ERROR_CHARACTERS = 2000


@dataclass(slots=True)
class _Function:
    call: Callable[[CallContext], object]
    is_async: bool


_functions: dict[tuple[Path | None, str], _Function] = {}


async def call_function(
    target: str, scope: Scope, step: Step, attempt: Attempt
) -> Completed | Failed:
    key = (step.run.import_directory, target)
    function = _functions.get(key)
    if function is None:
        found = await in_thread(partial(_find, target, step.run.import_directory, attempt))
        if isinstance(found, Failed):
            return found
        function = _functions[key] = found
    start = partial(_start, function, CallContext(step, attempt, scope), attempt)
    if function.is_async:
        result = start()
    else:
        result = await in_thread(start)
    if isinstance(result, (Completed, Failed)):
        return result
    try:
        return _outcome_of(await containing_exits(result))
    except BaseException as error:
        task = asyncio.current_task()
        stopping = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
        if stopping or isinstance(error, GeneratorExit):
            raise
        return _failure(error, attempt)


def _find(target: str, directory: Path | None, attempt: Attempt) -> _Function | Failed:
    module, _, name = target.partition(":")
    try:
        function = attrgetter(name)(import_from_project(module, directory))
    except BaseException as error:
        where = "" if directory else " (a server finds only the modules installed with it)"
        return _failure(error, attempt, f"cannot import {target}{where}: ")
    if not callable(function):
        return Failed(f"{target} is not a function")
    call = function if _has_parameters(function) else lambda _: function()
    return _Function(call, inspect.iscoroutinefunction(function))


def _has_parameters(function: Callable[..., object]) -> bool:
    try:
        return bool(inspect.signature(function, follow_wrapped=False).parameters)
    except (TypeError, ValueError):
        return True


def _start(
    function: _Function, context: CallContext, attempt: Attempt
) -> Completed | Failed | Awaitable[object]:
    try:
        attempt.mark_sent()
        result = function.call(context)
        if isinstance(result, str) or not inspect.isawaitable(result):
            return _outcome_of(result)
    except BaseException as error:
        return _failure(error, attempt)
    return result


def _outcome_of(result: object) -> Completed | Failed:
    if result is None:
        return Completed("")
    try:
        text = result if isinstance(result, str) else compact_json(msgspec.to_builtins(result))
    except TypeError as error:
        return Failed(f"the function must return text, a JSON value or None: {error}")
    encoded = text.encode(errors="replace")
    if len(encoded) > OUTPUT_LIMIT_BYTES:
        return Failed(OUTPUT_TOO_LARGE)
    return Completed(encoded.decode(), structured=text is not result)


def _failure(error: BaseException, attempt: Attempt, prefix: str = "") -> Failed:
    """Line numbers stay out of the message, where 401 or 429 would decide about a retry."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") in (__package__, "importlib"):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    attempt.log(sendable("".join(report.format())))
    message = f"{prefix}{type(error).__name__}: {report}".removesuffix(": ")
    return Failed(sendable(message[:_ERROR_CHARACTERS]))
