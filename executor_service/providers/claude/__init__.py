"""Claude Code, through claude-agent-sdk."""
