"""What a set of events adds up to. Plain functions and values, without I/O."""
