"""The `runtally` command."""

from runtally.cli.entry import main

__all__ = ["main"]
