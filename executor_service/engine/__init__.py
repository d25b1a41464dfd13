"""Drives runs: it does the waiting, and records what node kinds return."""
