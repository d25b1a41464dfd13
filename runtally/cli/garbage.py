"""Keeps the garbage collector away from imports, which make many objects and no garbage."""

import gc


def pause_collecting() -> None:
    gc.disable()


def collect_new_objects_only() -> None:
    """What exists now is never looked at again, not even as the interpreter exits."""
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()
