"""The life of a run: its stored state, and the one table that changes it. No I/O and no clock."""
