"""Keeps the garbage collector away from objects that are not garbage, in our own processes."""

import gc

# More than a busy executor's runs hold at once. Below that, they are looked at over and over.
_NEW_OBJECTS = 10_000


def pause_collecting() -> None:
    """For imports, which make many objects and no garbage."""
    gc.disable()


def collect_new_objects_only() -> None:
    """What exists now is never looked at again, not even as the interpreter exits."""
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS)
    gc.enable()
