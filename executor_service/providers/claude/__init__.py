"""Claude Code, through its stream-json protocol."""
