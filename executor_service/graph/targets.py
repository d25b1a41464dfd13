"""Where notices go: an entry of the config's `notify:`."""

from typing import Literal

from msgspec import Struct

NoticeEvent = Literal["paused", "failed", "completed", "budget"]


class Target(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Variables in `url` and `secret` stay as they were written until a notice is sent."""

    url: str = ""
    command: str = ""
    # The key that signs a webhook.
    secret: str = ""
    # Default: all of them.
    on: NoticeEvent | tuple[NoticeEvent, ...] | None = None

    def __post_init__(self) -> None:
        if bool(self.url.strip()) == bool(self.command.strip()):
            raise ValueError("needs either `url` or `command`")
        if self.url and "://" not in self.url and "$" not in self.url:
            raise ValueError("needs a `url` with a scheme, such as https:// or slack://")
        if self.command and self.secret:
            raise ValueError("cannot have `secret`, which signs a webhook")

    @property
    def can_read_its_machine(self) -> bool:
        """Through a command, a variable, or one of Apprise's options, which can name files."""
        has_options = "?" in self.url and not self.url.lower().startswith(("http://", "https://"))
        return bool(self.command) or "$" in self.url + self.secret or has_options

    def wants(self, event: NoticeEvent) -> bool:
        return self.on is None or event in ((self.on,) if isinstance(self.on, str) else self.on)
