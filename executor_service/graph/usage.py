"""Turning the fields that a script or function reports into a usage report."""

import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real

from executor_service.graph.text import sendable
from runtally_api.accounting.v1.events_pb2 import Usage

_FIGURES = frozenset(each.name for each in Usage.DESCRIPTOR.fields if each.type == each.TYPE_DOUBLE)


def usage_from_fields(fields: Mapping[str, object]) -> Usage:
    """One response, exactly as reported, because accounting is the one validator.

    A null stays unset, anything else that is not a number becomes NaN, and other keys are ignored.
    """
    usage = Usage()
    for name, value in fields.items():
        if value is None:
            continue
        if name in _FIGURES:
            setattr(usage, name, _as_double(value))
        elif name == "model":
            usage.model = sendable(str(value))
    return usage


def _as_double(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, Decimal, Real)):
        return math.nan
    try:
        number = float(value)
    except (OverflowError, ValueError):
        return math.nan
    # 2**53 + 1 would round down to a count that accounting accepts.
    return math.nextafter(number, math.inf) if isinstance(value, int) and value > number else number
