"""Tells people and programs that a run has paused or ended, or that a budget is running out."""
