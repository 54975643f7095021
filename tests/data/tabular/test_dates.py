import numpy as np
import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.data.tabular.dates import parse_datetime


@pytest.mark.parametrize(
    ("morning", "evening", "next_day"),
    [
        ("2024-05-01T08:00:00+02:00", "2024-5-1 19:00", "2024-05-02"),
        ("2024:05:01 08:00:00", "2024:05:01 19:00:00.25+02:00", "2024:05:02 08:00:00"),
        ("Wed May  1 08:32:05 2024", "May 1st 2024 7pm", "02-May-24"),
        ("20240501_080000", "20240501190000123", "20240502"),
        ("2024-05-01_08-00-00", "20240501T190000Z", "2024.05.02"),
        ("1714550400.175304", "1714590000000", "1.7146368e9"),
        ("1714550400000000", "1714590000000000000", "1714636800000000000"),
        ("45413.33", "45413.8", "45414"),
    ],
)
def test_date_formats(load_table, morning, evening, next_day):
    dataset = load_table(
        f"path;x;y;date\na.jpg;0;0;{morning}\nc.jpg;5;0;{evening}\nsub/b, é.jpg;9;0;{next_day}"
    )
    assert dataset.dates.tolist() == [20240501, 20240501, 20240502]


def test_day_month_order_is_never_guessed(load_table, captured_logs):
    def load_dates(*cells):
        return load_table(
            "path;x;y;date\na.jpg;0;0;{}\nc.jpg;5;0;{}\nsub/b, é.jpg;9;0;{}".format(*cells)
        ).dates

    assert load_dates("01/02/2024", "13/02/2024 10:00", "2024-02-01").tolist() == [
        20240201,
        20240213,
        20240201,
    ]
    assert load_dates("01/02/2024", "2/13/2024 3:00 PM", "2024-01-02").tolist() == [
        20240102,
        20240213,
        20240102,
    ]
    first, second, third = load_dates("01/02/2024 08:00", "1/2/2024", "02/01/2024")
    assert first == second != third
    with pytest.raises(InputError, match=r"line 2: .* the day or the month first"):
        load_dates("01/02/2024", "2024-02-01", "")
    np.testing.assert_array_equal(load_dates("2024-02-01", "soon", ""), [20240201, np.nan, np.nan])
    assert "line 3: 'soon' is not a date" in captured_logs()


@pytest.mark.parametrize(
    "text",
    ["2024-05-01T10:32:05.5+02:00", "2024-05-01T10:32:05Z", "2024:05:01 10:32:05", "2024-05-01T10-32-05"],
)
def test_parse_datetime_keeps_local_time_of_day(text):
    assert parse_datetime(text) == "2024-05-01T10:32:05"
