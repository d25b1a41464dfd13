"""Codex, through openai-codex."""
