"""Seeing an agent program through one call, so that it leaves no process behind."""

import asyncio
import os
from contextlib import suppress
from typing import Protocol

from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed, Stopped
from executor_service.processes.trees import end_processes, list_processes
from executor_service.providers.request import Reply, Request
from service_kit.environment import SECRET_VARIABLES

# How long an interrupted program has to give its last usage and close.
_LAST_WORDS_SECONDS = 0.75
_STOP_SECONDS = 1.0


class Conversation(Protocol):
    @property
    def outcome(self) -> Reply | Failed | Stopped | None:
        """How the model's work ended, as soon as that is known."""

    async def talk(self) -> Reply | Failed | Stopped:
        """Start the program, make the call, report all its usage and close the program."""

    async def interrupt(self) -> None:
        """Make `talk` end soon. If the final answer has arrived, let it end by itself."""


def program_environment(request: Request, attempt: Attempt) -> dict[str, str]:
    """What to add to this process's environment, which both SDKs pass on whole."""
    blanked = dict.fromkeys(os.environ.keys() & set(SECRET_VARIABLES), "")
    return {**blanked, **request.env, **attempt.process_mark}


async def supervise(conversation: Conversation, attempt: Attempt) -> Reply | Failed | Stopped:
    """When cancelled, this still returns a reply that is whole by the time the program ends."""
    talk = asyncio.create_task(conversation.talk())
    try:
        reply = await asyncio.shield(talk)
        await end_processes(attempt.process_mark)
    except BaseException as error:
        # The processes are ended even if we stop waiting for that.
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await _stop(conversation, talk, attempt)
        if isinstance(error, asyncio.CancelledError) and isinstance(conversation.outcome, Reply):
            if not talk.done():
                attempt.mark_short()
            return conversation.outcome
        raise
    return reply


async def _stop(
    conversation: Conversation, talk: asyncio.Task[Reply | Failed | Stopped], attempt: Attempt
) -> None:
    # Started first: a tool that has cleared its environment is found only through its parent.
    listing = asyncio.create_task(list_processes(attempt.process_mark))
    interruption = asyncio.create_task(_interrupt(conversation))
    try:
        await asyncio.wait([talk], timeout=_LAST_WORDS_SECONDS)
    finally:
        interruption.cancel()
        talk.cancel()
        await end_processes(attempt.process_mark, also=await listing)
    await asyncio.wait([talk])


async def _interrupt(conversation: Conversation) -> None:
    # The program may be starting or ending, and is about to be ended anyway.
    with suppress(Exception):
        await conversation.interrupt()
