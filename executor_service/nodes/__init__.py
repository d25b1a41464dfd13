"""The kinds of node: one module each, with its keys, checks and behaviour."""
