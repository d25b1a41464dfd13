"""One call to a provider, with the checks that every reply gets."""

import asyncio
from collections.abc import Awaitable

from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Completed, Failed, Stopped
from executor_service.providers.registry import check_available, get_provider
from executor_service.providers.replies import accept_reply
from executor_service.providers.request import Reply, Request
from service_kit.environment import hide

# How long a plain API's stream has to end after a stop.
_LAST_FRAMES_SECONDS = 0.3


async def call(name: str, request: Request, attempt: Attempt) -> Completed | Failed | Stopped:
    """Usage, the session id and the transcript go to `attempt` while the call runs.

    A call that is cancelled by a stop of its attempt still completes if its whole answer arrives,
    because that answer is paid for.
    """
    check_available(name)
    provider = get_provider(name)
    if provider.needs_model and not request.model:
        return Failed(f"provider {name} has no default model; set `model`")
    # A server or a library may quote the key in an error, and errors are stored.
    for variable in provider.key_variables:
        hide(request.variable(variable).strip())
    driver = await asyncio.to_thread(provider.load_driver)
    asking = asyncio.create_task(driver.ask(request, attempt))
    checking = asyncio.create_task(_checked(asking, request))
    try:
        return await asyncio.shield(checking)
    except asyncio.CancelledError:
        # An agent's driver sees to this itself, since its program could send another request.
        waits = attempt.stopped and not provider.bundled_program
        try:
            await asyncio.wait([asking], timeout=_LAST_FRAMES_SECONDS if waits else 0)
        finally:
            asking.cancel()
        outcome = await checking
        if attempt.stopped and isinstance(outcome, Completed):
            return outcome
        raise


async def _checked(
    asking: Awaitable[Reply | Failed | Stopped], request: Request
) -> Completed | Failed | Stopped:
    reply = await asking
    if not isinstance(reply, Reply):
        return reply
    return await asyncio.to_thread(accept_reply, reply, request.output_schema)
