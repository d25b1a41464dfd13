"""A target's URL and key with their variables filled in, and kept out of what is shown."""

import base64
import os
import re
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import NamedTuple

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.targets import Target
from executor_service.processes.environment import inherited_environment
from executor_service.workspaces.model import WorkspaceRequest
from executor_service.workspaces.variables import read_variables
from service_kit.environment import hide
from service_kit.errors import InvalidArgument
from service_kit.home import create_private_file

KEY_FILE = "webhook-secret"

_SCHEME = re.compile(r"(\w+)://")


class Address(NamedTuple):
    url: str
    secret: str

    @property
    def is_webhook(self) -> bool:
        return self.url.lower().startswith(("http://", "https://"))


def environment_for(directory: str) -> dict[str, str]:
    """This process's variables, and those of the `.env` files that the project's nodes get."""
    return inherited_environment() | read_variables(WorkspaceRequest(directory=directory))


def address_of(target: Target, environment: Mapping[str, str]) -> Address:
    return Address(_filled(target.url, environment), _filled(target.secret, environment))


def own_key(data_dir: Path) -> str:
    """Signs the webhooks that have no `secret`. It is made on first use."""
    create_private_file(data_dir / KEY_FILE, b"whsec_" + base64.b64encode(os.urandom(32)))
    return (data_dir / KEY_FILE).read_text("ascii").strip()


def hide_secrets(target: Target, environment: Mapping[str, str]) -> None:
    """Most URLs of chat services and webhooks are passwords, whatever their variables are named."""
    for text in (target.url, target.secret):
        template = Template(text.strip())
        hide(template.safe_substitute(environment))
        for name in template.get_identifiers():
            hide(environment.get(name, "").strip())


def variables_mark(target: Target) -> str:
    """The variables that the target takes from this process: their names, and a hash of them."""
    named = Template(f"{target.url} {target.secret} {target.command}").get_identifiers()
    # A command's shell sets PWD itself.
    return _mark([name for name in named if name in os.environ and name != "PWD"])


def has_variables(mark: str) -> bool:
    return mark == _mark(mark.split()[:-1])


def _mark(names: list[str]) -> str:
    return " ".join([*names, short_hash(*[os.environ.get(name, "") for name in names])])


def name_of(target: Target) -> str:
    """For messages. Any part of a URL after its scheme may be a token."""
    if target.command:
        return "command"
    scheme = _SCHEME.match(target.url)
    return scheme[0] if scheme else f"${next(iter(Template(target.url).get_identifiers()), '')}"


def _filled(text: str, environment: Mapping[str, str]) -> str:
    template = Template(text)
    if missing := [name for name in template.get_identifiers() if not environment.get(name)]:
        raise InvalidArgument(f"${missing[0]} is not set")
    return template.safe_substitute(environment).strip()
