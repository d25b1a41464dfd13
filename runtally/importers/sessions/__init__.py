"""Imports the session logs of Claude Code and Codex: usage and identifiers, and no text."""

from runtally.importers.sessions.folders import import_folder, take_in_new_sessions

__all__ = ["import_folder", "take_in_new_sessions"]
