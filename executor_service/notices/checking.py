"""Checks a target's form, and sends nothing."""

from urllib.parse import urlsplit

from executor_service.graph.targets import Target
from executor_service.notices import addresses, posting
from service_kit.errors import InvalidArgument


def check(target: Target, directory: str) -> str:
    """Says how notices would be sent. Raises RuntallyError if none could be."""
    if target.command:
        return "gets notices on stdin"
    address = addresses.address_of(target, addresses.environment_for(directory))
    if not address.is_webhook:
        if address.secret:
            raise InvalidArgument("only a webhook, with http:// or https://, can have `secret`")
        service = posting.service(address.url)
        if not service.enabled:
            raise InvalidArgument(f"{service.service_name} needs something that is not installed")
        return str(service.service_name)
    try:
        parts = urlsplit(address.url)
        is_sound = parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise InvalidArgument("the URL needs a host, and any port must be from 1 to 65535")
    if address.secret:
        posting.signer(address.secret)
    return f"webhook, signed with {'its `secret`' if address.secret else addresses.KEY_FILE}"
