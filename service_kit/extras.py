"""The command that adds an optional extra to this installation, however it was made."""

import json
import shlex
import sys
from pathlib import Path
from typing import Any


def install_command(extra: str) -> str:
    """Such as `uv tool install '/src/runtally[claude,codex]'`."""
    import tomllib
    from importlib.metadata import distribution

    installed = distribution("runtally")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    receipt = Path(sys.prefix, "uv-receipt.toml")
    extras = {extra}
    if receipt.exists():
        # uv removes whichever extras the command leaves out.
        requirements = tomllib.loads(receipt.read_text("utf-8"))["tool"]["requirements"]
        extras.update(*(one.get("extras", ()) for one in requirements if one["name"] == "runtally"))
        words = ["uv", "tool", "install"]
    elif (installed.read_text("INSTALLER") or "").strip() == "uv":
        words = ["uv", "pip", "install", "--python", sys.executable]
    else:
        words = [sys.executable, "-m", "pip", "install"]
    if origin.get("dir_info", {}).get("editable"):
        words.append("--editable")
    return shlex.join([*words, _requirement(origin, f"[{','.join(sorted(extras))}]")])


def _requirement(origin: dict[str, Any], extras: str) -> str:
    """runtally is on no index, so this names the place that it came from."""
    from urllib.parse import unquote

    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        revision = vcs.get("requested_revision", "")
        return f"runtally{extras} @ {vcs['vcs']}+{url}{revision and f'@{revision}'}"
    if url.startswith("file://"):
        return unquote(url.removeprefix("file://")) + extras
    return f"runtally{extras} @ {url}" if url else f"PATH_TO_RUNTALLY{extras}"
