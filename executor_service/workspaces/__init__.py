"""Where a run's nodes work: a folder of its own, a git worktree, a clone or a given directory."""
