"""Sends one notice to one URL. It runs as a process, which can be ended if the target hangs.

Its input is a JSON list of the URL, a webhook's key or "", and the notice.
"""

from __future__ import annotations

import json
import re
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from service_kit.errors import InvalidArgument, RuntallyError, Unavailable

if TYPE_CHECKING:
    from apprise import NotifyBase
    from standardwebhooks import Webhook

_CONTROL_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Just after the sign with which a chat service would call someone, such as `@here` or `<!channel>`.
_MENTIONS = re.compile(r"(?<=<)(?=[!@#])|(?<=(?<!\w)@)(?=\w)")


def signer(secret: str) -> Webhook:
    from standardwebhooks import Webhook

    if not re.fullmatch(r"(whsec_)?([A-Za-z0-9+/]{4}){4,}([A-Za-z0-9+/]{2,3}={0,2})?", secret):
        raise InvalidArgument("`secret` must be base64; make one with `openssl rand -base64 32`")
    return Webhook(secret)


def service(url: str) -> NotifyBase:
    from apprise import Apprise, AppriseAsset

    asset = AppriseAsset(app_id="runtally", app_desc="runtally", interpret_emojis=False)
    if (found := Apprise.instantiate(url, asset=asset)) is None:
        raise InvalidArgument("Apprise does not understand this URL")
    return found


def inert(text: str) -> str:
    """Text that can neither call people in a chat nor steer a terminal."""
    return _MENTIONS.sub("\u200b", _CONTROL_CHARACTERS.sub("", text))


def _post_webhook(url: str, secret: str, notice: dict[str, Any]) -> None:
    import requests

    body, now = json.dumps(notice), datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": notice["id"],
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": signer(secret).sign(notice["id"], now, body),
    }
    try:
        # A redirect would turn the request into a GET, whose success means nothing.
        answer = requests.post(url, body, headers=headers, allow_redirects=False, stream=True)
    except requests.RequestException as error:
        # Its message would show the URL's path.
        raise Unavailable(type(error).__name__) from None
    if not 200 <= answer.status_code < 300:
        raise Unavailable(f"HTTP status {answer.status_code}")


def _post_message(url: str, notice: dict[str, Any]) -> None:
    from apprise import Apprise, NotifyFormat, NotifyType, OverflowMode

    target = service(url)
    if target.overflow_mode == OverflowMode.UPSTREAM:
        # Most services would refuse a long text, however often it is tried.
        target.overflow_mode = OverflowMode.TRUNCATE
    kinds = {"completed": NotifyType.SUCCESS, "failed": NotifyType.FAILURE}
    if not Apprise(target).notify(
        title=inert(notice["title"]),
        body=inert(notice["text"]),
        body_format=NotifyFormat.TEXT,
        notify_type=kinds.get(notice["event"], NotifyType.WARNING),
    ):
        raise Unavailable(f"{target.service_name} did not take it")


def main() -> None:
    url, secret, notice = json.load(sys.stdin.buffer)
    try:
        if secret:
            _post_webhook(url, secret, notice)
        else:
            _post_message(url, notice)
    except RuntallyError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
