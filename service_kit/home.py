"""Where local state lives, and making files and folders that only their owner can read."""

import os
from contextlib import suppress
from pathlib import Path

from service_kit.environment import variable
from service_kit.errors import FailedPrecondition, InvalidArgument


def home_dir() -> Path:
    """RUNTALLY_HOME, else ~/.local/share/runtally or XDG's data folder. It may not exist yet."""
    if chosen := variable("RUNTALLY_HOME"):
        return typed_path(chosen, "RUNTALLY_HOME")
    import platformdirs

    usual = platformdirs.user_data_path("runtally")
    return _without_space(usual) if usual.parent.name == "Application Support" else usual


def _without_space(usual: Path) -> Path:
    """The space in macOS's data folder would split a path that an agent writes without quotes.

    Version 0.1 kept its state there. Runs and git hold its paths, so it is linked and not moved.
    """
    plain = Path.home() / ".local" / "share" / "runtally"
    if not usual.is_dir():
        return plain
    with suppress(OSError):
        plain.parent.mkdir(parents=True, exist_ok=True)
        plain.symlink_to(usual)
    return plain if plain.exists() and plain.samefile(usual) else usual


def typed_path(text: str, subject: str) -> Path:
    """A path that a person wrote, made absolute and with its `~` expanded."""
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        user = text.partition("/")[0]
        raise InvalidArgument(f"{subject} is {text!r}, but {user} is no user's home") from None


def private_dir(path: Path) -> Path:
    """Create the folder for its owner alone. One that exists keeps its permissions."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise FailedPrecondition(f"{path} is a file, where a folder is needed") from None
    except OSError as error:
        raise FailedPrecondition(f"cannot create the folder {path}: {error.strerror}") from error
    return path


def private_opener(path: str, flags: int) -> int:
    """For `open(..., opener=private_opener)`: a file that it creates is its owner's alone."""
    return os.open(path, flags, 0o600)


def create_private_file(path: Path, content: bytes = b"") -> None:
    """Create the file whole, for its owner alone, unless it exists. Safe in a race."""
    if path.exists():
        return
    import tempfile

    try:
        with tempfile.NamedTemporaryFile(dir=private_dir(path.parent), delete=False) as draft:
            draft.write(content)
        try:
            os.link(draft.name, path)
        finally:
            os.unlink(draft.name)
    except FileExistsError:
        pass
    except OSError as error:
        raise FailedPrecondition(f"cannot create {path}: {error.strerror}") from error
