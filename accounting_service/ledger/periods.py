"""Time in the ledger. Spend is kept by quarter of an hour, on which every zone's days begin."""

import re
from calendar import monthrange
from collections.abc import Iterable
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
PERIODS = ("day", "week", "month")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_END_SECONDS = int(datetime(9999, 1, 1, tzinfo=UTC).timestamp())
END_OF_TIME = _END_SECONDS * SECOND
ALL_QUARTERS = range(END_OF_TIME // QUARTER)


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


def day_changes(utc_days: Iterable[int], zone: tzinfo) -> list[int]:
    """How many quarters into any of these UTC days a new day begins in the zone, if not at once."""
    starts = {_first_quarter(day_of(day + QUARTERS_PER_DAY - 1, zone), zone) for day in utc_days}
    return sorted({start % QUARTERS_PER_DAY for start in starts} - {0})


def quarters_between(since: str, until: str, zone: tzinfo, now: int) -> range:
    """The window from one day to another, both included. An empty day leaves that side open."""
    today = day_of(now // QUARTER, zone)
    first = _days_named("since", since, today)[0] if since else date.min
    last = _days_named("until", until, today)[1] if until else date.max
    if first > last:
        raise InvalidArgument(f"since ({since}) is after until ({until})")
    return _quarters_of_days(first, last, zone)


def quarters_named(period: str, text: str, zone: tzinfo, now: int) -> range:
    """The "day", "week" or "month" that `text` names, or all that it touches."""
    first, last = _days_named(period, text, day_of(now // QUARTER, zone))
    return _quarters_of_days(_period_of(period, first)[0], _period_of(period, last)[1], zone)


def current_period(period: str, zone: tzinfo, now: int) -> range:
    return quarters_named(period, "today", zone, now)


def period_name(period: str, day: date) -> str:
    """A week is named by its Monday."""
    first = _period_of(period, day)[0].isoformat()
    return first[:7] if period == "month" else first


def _period_of(period: str, day: date) -> tuple[date, date]:
    if period == "month":
        return day.replace(day=1), day.replace(day=monthrange(day.year, day.month)[1])
    if period == "week":
        monday = day - timedelta(days=day.weekday())
        return monday, min(monday, date.max - timedelta(days=6)) + timedelta(days=6)
    return day, day


def _quarters_of_days(first: date, last: date, zone: tzinfo) -> range:
    stop = ALL_QUARTERS.stop if last == date.max else _first_quarter(last + timedelta(days=1), zone)
    return range(_first_quarter(first, zone), stop)


def _first_quarter(day: date, zone: tzinfo) -> int:
    midnight = datetime(day.year, day.month, day.day, tzinfo=zone)
    return -((_EPOCH - midnight) // timedelta(microseconds=QUARTER))


def _days_named(field: str, text: str, today: date) -> tuple[date, date]:
    """The first and the last of them."""
    word = text.strip().lower()
    try:
        if word in ("today", "yesterday"):
            return _period_of("day", today - timedelta(days=word == "yesterday"))
        if word in ("week", "month"):
            return _period_of(word, today)
        if previous := re.fullmatch(r"last[- ](week|month)", word):
            return _period_of(previous[1], _period_of(previous[1], today)[0] - timedelta(days=1))
        if recent := re.fullmatch(r"([1-9][0-9]{0,6})([dw])", word):
            days = int(recent[1]) * (7 if recent[2] == "w" else 1)
            ago = today - timedelta(days=days)
            # So `since` 2w with `until` 1w is the 7 days before the last 7.
            return (ago, ago) if field == "until" else (ago + timedelta(days=1), today)
        if re.fullmatch(r"\d{4}-\d\d", word):
            return _period_of("month", date.fromisoformat(f"{word}-01"))
        return _period_of("day", date.fromisoformat(text.strip()))
    except (ValueError, OverflowError):
        raise InvalidArgument(
            f"{field} is {text[:100]!r}; give a day as YYYY-MM-DD, a month as YYYY-MM, today, "
            "yesterday, week, month, last-week, last-month, or days or weeks as in 7d or 2w"
        ) from None
