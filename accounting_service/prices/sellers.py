"""Which seller a model's name points to. Sellers are named as in genai-prices."""

import re

BEDROCK = "aws"
OPENROUTER = "openrouter"

_BEDROCK_MAKERS = (
    "amazon|anthropic|deepseek|google|meta|minimax|mistral|moonshotai|nvidia|openai|qwen|writer"
    "|xai|zai"
)
_FORMS = {
    BEDROCK: re.compile(rf"arn:aws[\w-]*:bedrock:.+|([a-z-]+\.)?({_BEDROCK_MAKERS})\..+"),
    "google": re.compile(r"claude-.+@\d{8}"),
    # Open models have names such as `qwen/qwen3-32b` on many hosts, and on the user's own.
    OPENROUTER: re.compile(r"(anthropic/|openai/(?!gpt-oss)|google/gemini|x-ai/).+"),
}


def seller_in(model: str) -> str:
    """Empty if the name is not in a reseller's form."""
    return next((seller for seller, form in _FORMS.items() if form.fullmatch(model.lower())), "")
