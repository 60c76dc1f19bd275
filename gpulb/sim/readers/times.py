"""Reads a column of times, as programs write them and as spreadsheets rewrite them."""

import contextlib
import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NoReturn

from gpulb.sim.readers.rows import Row, TraceError

_DAY = 86_400
_CLOCK = re.compile(
    r"(?P<date>.*?)[\sT,]*(?<!\d)(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:[.,]\d+)?))?\s*(?P<half>[AP])?(?:\.?M\.?)?\s*(?:Z|UTC|GMT)?"
    r"\s*(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?",
    re.IGNORECASE,
)
_CLEAR_DATES = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DATE_ORDERS = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"))
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", re.IGNORECASE)
_SPREADSHEET_DAYS = (36_526, 73_050)  # The years 2000 to 2099.


def read_times(rows: Sequence[Row]) -> list[float]:
    """Seconds after the earliest."""
    numbers = [_number(row.values.get("time")) for row in rows]
    if None in numbers:
        times = _dates(rows) if numbers[0] is None else _refuse(rows[numbers.index(None)])
    else:
        plain = [number or 0.0 for number in numbers]
        times = [number * _unit(plain[0], rows[0]) for number in plain]
    first = min(times)
    return [round(time - first, 6) for time in times]


def _number(value: object) -> float | None:
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _unit(first: float, row: Row) -> float:
    """Unix time shows its unit by its size. Mooncake counts in milliseconds from its start."""
    for least, unit in ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3), (1e9, 1.0)):
        if first >= least:
            return unit
    if row.from_json or "hashids" in row.values:
        return 1e-3
    return _DAY if _SPREADSHEET_DAYS[0] <= first < _SPREADSHEET_DAYS[1] and first % 1 else 1.0


def _dates(rows: Sequence[Row]) -> list[float]:
    with contextlib.suppress(ValueError):
        moments = [datetime.fromisoformat(str(row.values.get("time"))) for row in rows]
        return [moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in moments]
    parts = [_split(row) for row in rows]
    first_rows = {date: row for (date, _), row in zip(parts[::-1], rows[::-1], strict=True)}
    days = _days(first_rows)
    return [days[date] * _DAY + seconds for date, seconds in parts]


def _split(row: Row) -> tuple[str, float]:
    """The date's text, and the seconds into that day."""
    found = _CLOCK.fullmatch(str(row.values.get("time")).strip()[:100])
    if not found or int(found["hour"]) > 24 or int(found["minute"]) > 59:
        _refuse(row)
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].upper() == "P")
    seconds = 3600 * hour + 60 * int(found["minute"]) + (_number(found["second"]) or 0.0)
    if found["sign"]:
        offset = 3600 * int(found["hours"]) + 60 * int(found["minutes"] or 0)
        seconds -= offset if found["sign"] == "+" else -offset
    return found["date"], seconds


def _days(dates: dict[str, Row]) -> dict[str, int]:
    """Days after the first. Day and month may come in either order, if that changes nothing."""
    if dates.keys() == {""}:
        return {"": 0}
    readings = []
    for order in _DATE_ORDERS:
        days = {date: _day(date, (*_CLEAR_DATES, *order)) for date in dates}
        if all(days.values()):
            readings.append({date: day - min(days.values()) for date, day in days.items()})
    if not readings:
        _refuse(dates[min(days, key=days.__getitem__)])
    if readings[0] != readings[-1]:
        date, row = min(dates.items(), key=lambda entry: entry[1].line)
        problem = f"in {date!r}, either number could be the month; save dates as 2024-01-31"
        raise TraceError(problem, row.line)
    return readings[0]


def _day(date: str, formats: Sequence[str]) -> int:
    words = " ".join(re.findall(r"[A-Za-z]+|\d+", _WEEKDAY.sub("", date)))
    for spelling in formats:
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, spelling).toordinal()
    return 0


def _refuse(row: Row) -> NoReturn:
    value = str(row.values.get("time", ""))[:60]
    raise TraceError(f"{value!r} is not a time, such as 2024-01-31 18:15:46.68", row.line)
