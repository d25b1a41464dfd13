"""The `anthropic` provider: the Messages API."""

import os
from typing import Any

import anthropic

from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.plain.exchange import TIMEOUT, client_options, exchange
from executor_service.providers.plain.readers import MessagesReader
from executor_service.providers.plain.settings import api_key, base_url, credential
from executor_service.providers.registry import get_provider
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
    return next(filter(os.environ.get, get_provider("anthropic").key_variables), None)


async def ask(request: Request, attempt: Attempt) -> Reply | Failed:
    token = credential(request, "ANTHROPIC_AUTH_TOKEN")
    key = "" if token else api_key(request, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")
    if not (key or token):
        return failures.no_login("anthropic")
    url = base_url(request, "ANTHROPIC_BASE_URL") or "https://api.anthropic.com"
    client = anthropic.AsyncAnthropic(
        http_client=anthropic.DefaultAsyncHttpxClient(**await client_options(attempt)),
        api_key=key or None,
        auth_token=token or None,
        base_url=url,
        max_retries=0,
        timeout=TIMEOUT,
    )
    async with client:
        betas = ",".join(request.options.betas)
        opening = client.post(
            "/v1/messages",
            body=_body(request),
            options={"headers": {"anthropic-beta": betas} if betas else {}},
            cast_to=object,
            stream=True,
            stream_cls=anthropic.AsyncStream[object],
        )
        reader = MessagesReader(request.model, url)
        return await exchange("anthropic", opening, anthropic.AnthropicError, reader, attempt)


def _body(request: Request) -> dict[str, Any]:
    options = request.options
    prompt, schema = fit_schema(request.prompt, request.output_schema)
    body: dict[str, Any] = {
        "model": request.model,
        "stream": True,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": _MAX_ANSWER_TOKENS,
    }
    if options.system_prompt:
        body["system"] = options.system_prompt
    if options.thinking:
        body["thinking"] = {"type": options.thinking}
    if options.thinking == "enabled":
        budget = options.thinking_budget_tokens or DEFAULT_THINKING_BUDGET_TOKENS
        body["thinking"]["budget_tokens"] = budget
        body["max_tokens"] += budget
    if options.effort:
        body["output_config"] = {"effort": request.effort_among(CLAUDE_EFFORTS)}
    if schema:
        output_config = body.setdefault("output_config", {})
        output_config["format"] = {"type": "json_schema", "schema": schema}
    return body
