"""Importing and calling the Python functions of `call` nodes."""
