"""Self-contained pages: no script, no network, and every value escaped."""
