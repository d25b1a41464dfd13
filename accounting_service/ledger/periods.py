"""Time in the ledger. Spend is kept by quarter of an hour, on which every zone's days begin."""

from datetime import UTC, date, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from google.protobuf.timestamp_pb2 import Timestamp

from service_kit.errors import InvalidArgument

# Times are microseconds since 1970.
SECOND = 1_000_000
MINUTE = 60 * SECOND
QUARTER = 15 * MINUTE
DAY = 96 * QUARTER
QUARTERS_PER_DAY = DAY // QUARTER

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_END_SECONDS = int(datetime(9999, 1, 1, tzinfo=UTC).timestamp())
ALL_QUARTERS = range(_END_SECONDS * SECOND // QUARTER)


def read_time(timestamp: Timestamp) -> int | None:
    """None unless it lies in the years 1970 to 9998."""
    seconds, nanos = timestamp.seconds, timestamp.nanos
    if 0 <= seconds < _END_SECONDS and 0 <= nanos < 1_000_000_000:
        return seconds * SECOND + nanos // 1000
    return None


def to_timestamp(time: int) -> Timestamp:
    return Timestamp(seconds=time // SECOND, nanos=time % SECOND * 1000)


def to_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time)


def zone_named(name: str) -> tzinfo:
    try:
        return ZoneInfo(name) if name not in ("", "UTC") else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgument(
            f"{name[:100]!r} is not a time zone; use an IANA name such as Asia/Tokyo"
        ) from None


def day_of(quarter: int, zone: tzinfo) -> date:
    return to_datetime(quarter * QUARTER).astimezone(zone).date()


def quarters_between(since: str, until: str, zone: tzinfo) -> range:
    """The window from one day to another, both included. An empty day leaves that side open."""
    first, last = _parse_day("since", since, date.min), _parse_day("until", until, date.max)
    if first > last:
        raise InvalidArgument(f"since ({since}) is after until ({until})")
    return _quarters_of_days(first, last, zone)


def current_period(period: str, zone: tzinfo, now: int) -> range:
    """The quarters of the "day" or "month" that it is now."""
    today = day_of(now // QUARTER, zone)
    if period == "day":
        return _quarters_of_days(today, today, zone)
    first = today.replace(day=1)
    next_first = (first + timedelta(days=31)).replace(day=1)
    return _quarters_of_days(first, next_first - timedelta(days=1), zone)


def _quarters_of_days(first: date, last: date, zone: tzinfo) -> range:
    stop = ALL_QUARTERS.stop if last == date.max else _first_quarter(last + timedelta(days=1), zone)
    return range(_first_quarter(first, zone), stop)


def _first_quarter(day: date, zone: tzinfo) -> int:
    midnight = datetime(day.year, day.month, day.day, tzinfo=zone)
    return -((_EPOCH - midnight) // timedelta(microseconds=QUARTER))


def _parse_day(field: str, text: str, default: date) -> date:
    try:
        return date.fromisoformat(text) if text else default
    except ValueError:
        raise InvalidArgument(f"{field} is {text[:100]!r}; give a day as YYYY-MM-DD") from None
