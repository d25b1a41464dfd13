"""Seeing an agent program through one call, so that it leaves no process behind but an idle one."""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed, Stopped
from executor_service.processes.environment import inherited_environment
from executor_service.processes.trees import end_processes, list_processes
from executor_service.providers.agent_process import AgentProcess, ProcessEnded, Refused
from executor_service.providers.request import Reply, Request

# How long an interrupted program has to give its last usage and close.
_LAST_WORDS_SECONDS = 0.75

_Ended = Reply | Failed | Stopped


class Conversation(Protocol):
    @property
    def outcome(self) -> _Ended | None:
        """How the model's work ended, as soon as that is known."""

    async def talk(self) -> _Ended:
        """Make the call and report all its usage. Close the process, unless it is reusable."""

    async def interrupt(self) -> None:
        """Make `talk` end soon. If the final answer has arrived, let it end by itself."""


def program_environment(request: Request) -> dict[str, str]:
    return {**inherited_environment(), **request.env}


def mark_for(request: Request, attempt: Attempt) -> Mapping[str, str]:
    """A process that may serve later attempts must not be ended as one of this attempt's."""
    suffix = "-agent" if request.idle_processes else ""
    return {name: value + suffix for name, value in attempt.process_mark.items()}


async def supervise(
    conversation: Conversation, process: AgentProcess, request: Request, attempt: Attempt
) -> _Ended:
    """When cancelled, this still returns a reply that is whole by the time the program ends."""
    talk = asyncio.create_task(conversation.talk())
    try:
        reply = await asyncio.shield(talk)
        if request.idle_processes and process.is_reusable:
            request.idle_processes.keep(process)
        else:
            await process.end()
    except BaseException as error:
        # The processes are ended even if a second stop ends our wait for that.
        is_settled = await asyncio.shield(_stop(conversation, talk, process))
        if isinstance(error, asyncio.CancelledError) and isinstance(conversation.outcome, Reply):
            if not is_settled:
                attempt.mark_short()
            return conversation.outcome
        raise
    return reply


async def _stop(
    conversation: Conversation, talk: asyncio.Task[_Ended], process: AgentProcess
) -> bool:
    """Returns whether `talk` has reported all that it will."""
    # Started first: a tool that has cleared its environment is found only through its parent.
    listing = asyncio.create_task(list_processes(process.mark))
    interruption = asyncio.create_task(_interrupt(conversation))
    await asyncio.wait([talk], timeout=_LAST_WORDS_SECONDS)
    interruption.cancel()
    talk.cancel()
    await end_processes(process.mark, also=await listing)
    await asyncio.wait([talk], timeout=_LAST_WORDS_SECONDS)
    await process.close()
    await asyncio.to_thread(shutil.rmtree, process.folder, ignore_errors=True)
    return talk.done()


async def _interrupt(conversation: Conversation) -> None:
    # The program may be starting or ending, and is about to be ended anyway.
    with suppress(ProcessEnded, Refused):
        await conversation.interrupt()
