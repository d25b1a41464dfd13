"""One call to a provider, with the checks that every reply gets."""

import asyncio

from executor_service.graph.contexts import Attempt
from executor_service.graph.outcomes import Completed, Failed
from executor_service.providers.registry import check_available, get_provider
from executor_service.providers.replies import accept_reply
from executor_service.providers.request import Request
from service_kit.environment import hide


async def call(name: str, request: Request, attempt: Attempt) -> Completed | Failed:
    """Usage, the session id and the transcript go to `attempt` while the call runs."""
    check_available(name)
    provider = get_provider(name)
    if provider.needs_model and not request.model:
        return Failed(f"provider {name} has no default model; set `model`")
    # A server or a library may quote the key in an error, and errors are stored.
    for variable in provider.key_variables:
        hide(request.variable(variable).strip())
    driver = await asyncio.to_thread(provider.load_driver)
    reply = await driver.ask(request, attempt)
    if isinstance(reply, Failed):
        return reply
    return await asyncio.to_thread(accept_reply, reply, request.output_schema)
