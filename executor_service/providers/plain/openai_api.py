"""The `openai` provider: Chat Completions, which is what compatible servers speak."""

import os
from typing import Any

import openai

from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.plain.exchange import TIMEOUT, client_options, exchange
from executor_service.providers.plain.readers import ChatReader
from executor_service.providers.plain.settings import api_key, base_url
from executor_service.providers.request import Reply, Request
from executor_service.providers.schemas import fit_schema

# Which others exist depends on the model, and the API does not say.
_COMMON_EFFORTS = ("low", "medium", "high")


def find_login() -> str | None:
    return "OPENAI_API_KEY" if os.environ.get("OPENAI_API_KEY") else None


async def ask(request: Request, attempt: Attempt) -> Reply | Failed:
    if not (key := api_key(request, "OPENAI_API_KEY", "OPENAI_BASE_URL")):
        return failures.no_login("openai")
    url = base_url(request, "OPENAI_BASE_URL") or "https://api.openai.com/v1"
    client = openai.AsyncOpenAI(
        http_client=openai.DefaultAsyncHttpxClient(**await client_options(attempt)),
        api_key=key,
        base_url=url,
        max_retries=0,
        timeout=TIMEOUT,
    )
    async with client:
        opening = client.post(
            "/chat/completions",
            body=_body(request),
            cast_to=object,
            stream=True,
            stream_cls=openai.AsyncStream[object],
        )
        reader = ChatReader(request.model, url)
        return await exchange("openai", opening, openai.OpenAIError, reader, attempt)


def _body(request: Request) -> dict[str, Any]:
    prompt, schema = fit_schema(request.prompt, request.output_schema)
    messages = [{"role": "user", "content": prompt}]
    if request.options.system_prompt:
        messages.insert(0, {"role": "system", "content": request.options.system_prompt})
    body: dict[str, Any] = {
        "model": request.model,
        "messages": messages,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if request.options.effort:
        body["reasoning_effort"] = request.effort_among(_COMMON_EFFORTS)
    if schema:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "output", "strict": True, "schema": schema},
        }
    return body
