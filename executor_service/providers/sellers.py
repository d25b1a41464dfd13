"""Who sold a response, if not the model's maker. The names are those of genai-prices.

Where only the model's name shows the seller, accounting works that out.
"""

import re
from urllib.parse import urlsplit

_HOSTS = {
    "aws": r"bedrock[\w-]*\.[\w.-]+\.(amazonaws\.com|api\.aws)",
    "google": r"([\w-]+-)?aiplatform(\.[\w.]+)?\.googleapis\.com",
    "azure": r"(openai|cognitiveservices|services\.ai)\.azure\.com",
    "openrouter": r"openrouter\.ai",
    "cerebras": r"api\.cerebras\.ai",
    "fireworks": r"api\.fireworks\.ai",
    "groq": r"api\.groq\.com",
    "together": r"api\.together\.(xyz|ai)",
}
_RESPONSE_IDS = {"aws": r"msg_bdrk_", "google": r"msg_vrtx_", "openrouter": r"gen-\d+-"}


def seller_of(*, base_url: str = "", response_id: str = "") -> str:
    """Empty if nothing shows that there is one. The address is the surer sign."""
    host = urlsplit(base_url).hostname or ""
    by_host = (name for name, end in _HOSTS.items() if re.search(rf"(^|\.){end}$", host))
    by_id = (name for name, start in _RESPONSE_IDS.items() if re.match(start, response_id))
    return next(by_host, "") or next(by_id, "")


def name_to_price(asked: str, answered: str) -> str:
    """Bedrock answers `us.anthropic.NAME` as `NAME`, but the region changes the price."""
    return asked if not answered or f"anthropic.{answered}" in asked else answered
