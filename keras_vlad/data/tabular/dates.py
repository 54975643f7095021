"""Converts dates and times in common notations to ISO 8601."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta

from keras_vlad.core.log import log_warning
from keras_vlad.data.tabular.header import normalize_column_name
from keras_vlad.data.tabular.reader import Table

_ISO_8601 = re.compile(r"[12]\d{3}-\d\d-\d\d([T ]\d\d:.*)?")
# Notations of EXIF and file names. dateutil 4.0 is 4-10x slower on them, rejects `202405`, `2024_05_01` and
# `20240501_103205`, drops the date of `2024:05:01 10:32:05`, and parses `2024-05-01T10-32-05` as 10:00.
_YEAR_MONTH = re.compile(r"((?:19|20)\d\d)-?(0[1-9]|1[0-2])")
_YEAR_FIRST = re.compile(r"(\d{4})[-:/._](\d\d?)[-:/._](\d\d?)(?:[ T_-](\d\d)[-:._](\d\d)[-:._](\d\d))?")
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:[ T_-]?(\d\d)(\d\d)(\d\d)?\d*)?(?:[.Z+-].*)?")
# dateutil guesses the order of day and month in these, separately for each value.
_YEAR_LAST = re.compile(r"^\D*(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d)")
_UNIX_SECONDS_RANGE = (3e8, 2e9)  # 1979 to 2033.
_SERIAL_DAY_RANGE = (25_000, 60_000)


def parse_datetime(text: str, *, day_first: bool | None = None, day_numbers: bool = False) -> str | None:
    """Returns `text` in ISO 8601, or `None` if it has no date, like an offset into a recording.

    Args:
        text: A date in words or digits, or a Unix time in s, ms, µs or ns.
        day_first: Whether 01/02/2024 is in February. If `None`, such a date is returned in its own order.
        day_numbers: Whether a smaller number identifies a day, like the spreadsheet serial date 45413.5.

    Raises:
        ValueError: If `text` is neither a date nor a time.
    """
    if not text.strip("0:-/ T\0"):
        return None
    if match := _YEAR_MONTH.fullmatch(text):
        return f"{match[1]}-{match[2]}"
    with suppress(ValueError):
        if _ISO_8601.fullmatch(text):
            return _format_iso(datetime.fromisoformat(text).replace(tzinfo=None))
        if match := _YEAR_FIRST.fullmatch(text) or _COMPACT.fullmatch(text):
            return _format_iso(datetime(*map(int, filter(None, match.groups()))))  # type: ignore[arg-type]
    if re.fullmatch(r"\d+([.,]\d*)?([eE][-+]?\d+)?", text):
        return _convert_number(float(text.replace(",", ".")), day_numbers)
    if (match := _YEAR_LAST.search(text)) and (day_first is None or len(match[4]) == 2):
        return f"{int(match[1]):02}/{int(match[3]):02}/{match[4]}"
    from dateutil import parser

    text = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", text)  # dateutil parses EXIF's 2024:05:01 as a time of day.
    try:
        parsed = parser.parse(text, default=datetime.min, ignoretz=True, dayfirst=bool(match and day_first))
    except OverflowError as error:
        raise ValueError(text) from error
    return _format_iso(parsed) if parsed.year > 1 else None


def parse_date_column(table: Table) -> list[str | None]:
    """Returns the `date` column in ISO 8601. Invalid cells give `None` and a warning."""
    cells, column_name = table.get_cells("date"), table.get_column_name("date")
    day_first, day_numbers = _infer_day_first(cells), "date" in normalize_column_name(column_name)
    if cells and not day_numbers and all(re.fullmatch(r"4\d{4}([.,]\d+)?", cell) for cell in cells):
        log_warning(
            f"{table.path}: `{column_name}` could be seconds or a spreadsheet's serial dates, so it is not "
            "used. For serial dates, rename the column to `date`."
        )
    dates: dict[str, str | None] = {}
    for cell in set(cells):
        with suppress(ValueError):
            dates[cell] = parse_datetime(cell, day_first=day_first, day_numbers=day_numbers)
    if invalid_rows := [row for row, cell in enumerate(cells) if cell not in dates]:
        message = f"{cells[invalid_rows[0]]!r} is not a date. Expected a format such as 2024-05-01."
        log_warning(f"{table.make_error(invalid_rows[0], message)} Undated images: {len(invalid_rows):,}.")
    ambiguous_rows = [row for row, cell in enumerate(cells) if "/" in (dates.get(cell) or "")]
    if ambiguous_rows and any("-" in (date or "") for date in dates.values()):
        raise table.make_error(
            ambiguous_rows[0],
            f"{cells[ambiguous_rows[0]]!r} could have the day or the month first, and other rows use another "
            "format. Write all dates as YYYY-MM-DD.",
        )
    return [dates.get(cell) for cell in cells]


def get_day_number(taken: str | None) -> float:
    """Returns a number that identifies the day of `taken`, such as 20240501, or NaN for `None`."""
    return float(re.sub(r"\D", "", taken.partition("T")[0])) if taken else math.nan


def _infer_day_first(texts: Iterable[str]) -> bool | None:
    """Returns whether the day precedes the month in `texts`, or `None` if all are ambiguous."""
    for match in filter(None, map(_YEAR_LAST.search, texts)):
        if max(int(match[1]), int(match[3])) > 12:
            return int(match[1]) > 12
    return None


def _convert_number(number: float, day_numbers: bool) -> str | None:
    """Converts a Unix time or a serial date. Neither dateutil nor `datetime` infers the unit."""
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        if _UNIX_SECONDS_RANGE[0] < (seconds := number / ticks_per_second) < _UNIX_SECONDS_RANGE[1]:
            return _format_iso(datetime(1970, 1, 1) + timedelta(seconds=seconds))
    if day_numbers and _SERIAL_DAY_RANGE[0] < number < _SERIAL_DAY_RANGE[1]:
        return _format_iso(datetime(1899, 12, 30) + timedelta(days=number))
    return str(int(number)) if day_numbers else None


def _format_iso(value: datetime) -> str:
    return value.isoformat(timespec="seconds").removesuffix("T00:00:00")
