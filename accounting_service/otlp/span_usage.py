"""Reads usage from a span's attributes, under the names that libraries give it.

In each list the GenAI conventions' name comes first. `llm.` is OpenInference, `ai.` is Vercel's
AI SDK, and `litellm.usage.` is what `with_litellm_usage` adds.
"""

import re

from accounting_service.otlp.records import Attributes
from runtally_api.accounting.v1.events_pb2 import Usage

_INPUT = (
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.prompt_tokens",
    "llm.token_count.prompt",
    "litellm.usage.prompt_tokens",
)
_OUTPUT = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
    "litellm.usage.completion_tokens",
    "litellm.usage.output_tokens",
)
_CACHE_READ = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "llm.token_count.prompt_details.cache_read",
    "ai.usage.inputTokenDetails.cacheReadTokens",
    "ai.usage.cachedInputTokens",
    "litellm.usage.cached_tokens",
    "litellm.usage.cache_read_input_tokens",
)
_CACHE_WRITE = (
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "llm.token_count.prompt_details.cache_write",
    "ai.usage.inputTokenDetails.cacheWriteTokens",
    "litellm.usage.cache_write_tokens",
    "litellm.usage.cache_creation_input_tokens",
)
_CACHE_WRITE_1H = (
    "anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
    "gen_ai.usage.details.ephemeral_1h_input_tokens",
    "litellm.usage.ephemeral_1h_input_tokens",
)
_REASONING = (
    "gen_ai.usage.reasoning.output_tokens",
    "llm.token_count.completion_details.reasoning",
    "ai.usage.outputTokenDetails.reasoningTokens",
    "ai.usage.reasoningTokens",
    "litellm.usage.reasoning_tokens",
)
_ANSWERING_MODEL = ("gen_ai.response.model", "llm.model_name", "embedding.model_name")
_SERVICE_TIER = ("openai.response.service_tier", "gen_ai.openai.response.service_tier")
_SELLERS = {
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.vertex_ai": "google",
    "groq": "groq",
    "openrouter": "openrouter",
}
_COUNT_IN_PYTHON_DICT = re.compile(r"'(\w+)': (\d+)")
_MAX_DICT_LENGTH = 4096


def model_of(given: Attributes) -> str:
    return given.text(*_ANSWERING_MODEL, "gen_ai.request.model")


def usage_of(given: Attributes, *, embeds: bool) -> Usage:
    read, written = given.count(*_CACHE_READ), given.count(*_CACHE_WRITE)
    cached = (read or 0) + (written or 0)
    input_tokens, output_tokens = given.count(*_INPUT), given.count(*_OUTPUT)
    if input_tokens is not None and 0 <= input_tokens < cached:
        input_tokens += cached  # This library leaves the cache out of the input.
    if embeds and input_tokens is not None and output_tokens is None:
        output_tokens = 0
    return Usage(
        model=model_of(given),
        model_assumed=not given.text(*_ANSWERING_MODEL),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=given.count(*_CACHE_WRITE_1H),
        reasoning_tokens=given.count(*_REASONING),
        seller=_SELLERS.get(given.text("gen_ai.provider.name", "gen_ai.system"), ""),
        service_tier=given.text(*_SERVICE_TIER),
        session_id=given.text("gen_ai.conversation.id", "session.id"),
    )


def with_litellm_usage(given: Attributes) -> Attributes:
    """LiteLLM has the cache's counts only in the text of a Python dict.

    It writes each call over the last one on its caller's span. A child span keeps the provider's
    own answer, with the real id.
    """
    provider = next((name for name in ("anthropic", "openai") if f"llm.{name}.usage" in given), "")
    text = given.get(f"llm.{provider}.usage" if provider else "metadata.usage_object")
    if not isinstance(text, str):
        return given
    more = Attributes(
        (f"litellm.usage.{name}", count)
        for name, count in _COUNT_IN_PYTHON_DICT.findall(text[:_MAX_DICT_LENGTH])
    )
    if provider:
        more["gen_ai.response.id"] = given.text(f"llm.{provider}.id")
        more["gen_ai.response.model"] = given.text(f"llm.{provider}.model")
    if (own := more.count("litellm.usage.input_tokens")) is not None:
        # Anthropic's input leaves out the cache, and its names for the cache are its own.
        names = ("cache_read_input_tokens", "cache_creation_input_tokens")
        cached = sum(more.count(f"litellm.usage.{name}") or 0 for name in names)
        more["litellm.usage.prompt_tokens"] = own + cached
    return Attributes(more | given)
