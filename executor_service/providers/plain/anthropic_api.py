"""The `anthropic` provider: the Messages API."""

import asyncio
import os
from typing import Any

import anthropic
import anthropic.resources  # Otherwise the first request imports it, on the event loop.

from executor_service.graph.contexts import Attempt
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.plain.exchange import TIMEOUT, api_key, exchange
from executor_service.providers.plain.readers import MessagesReader
from executor_service.providers.request import (
    CLAUDE_EFFORTS,
    DEFAULT_THINKING_BUDGET_TOKENS,
    Reply,
    Request,
)
from executor_service.providers.schemas import fit_schema

# The API needs a limit, and every current model allows this one.
_MAX_ANSWER_TOKENS = 32_000


def find_login() -> str | None:
    return next(filter(os.environ.get, ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")), None)


async def ask(request: Request, attempt: Attempt) -> Reply | Failed:
    token = request.variable("ANTHROPIC_AUTH_TOKEN")
    key = "" if token else api_key(request, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")
    if not (key or token):
        return failures.no_login("anthropic")
    client = await asyncio.to_thread(
        anthropic.AsyncAnthropic,
        api_key=key or None,
        auth_token=token or None,
        base_url=request.variable("ANTHROPIC_BASE_URL") or "https://api.anthropic.com",
        max_retries=0,
        timeout=TIMEOUT,
    )
    async with client:
        opening = client.messages.create(stream=True, **_arguments(request))
        reader = MessagesReader(request.model)
        return await exchange("anthropic", opening, anthropic.AnthropicError, reader, attempt)


def _arguments(request: Request) -> dict[str, Any]:
    options = request.options
    prompt, schema = fit_schema(request.prompt, request.output_schema)
    arguments: dict[str, Any] = {
        "model": request.model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": _MAX_ANSWER_TOKENS,
    }
    if options.system_prompt:
        arguments["system"] = options.system_prompt
    if options.thinking:
        arguments["thinking"] = {"type": options.thinking}
    if options.thinking == "enabled":
        budget = options.thinking_budget_tokens or DEFAULT_THINKING_BUDGET_TOKENS
        arguments["thinking"]["budget_tokens"] = budget
        arguments["max_tokens"] += budget
    if options.effort:
        arguments["output_config"] = {"effort": request.effort_among(CLAUDE_EFFORTS)}
    if schema:
        output_config = arguments.setdefault("output_config", {})
        output_config["format"] = {"type": "json_schema", "schema": schema}
    if options.betas:
        arguments["extra_headers"] = {"anthropic-beta": ",".join(options.betas)}
    return arguments
