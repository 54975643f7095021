import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from keras_vlad.core.errors import InputError
from keras_vlad.data import places
from keras_vlad.data.tabular.reader import read_table


@pytest.mark.parametrize(
    "text",
    [
        'path,lat,lon\na.jpg,51.5,-0.125\n"sub/b, é.jpg",51.25,-0.5\nc.jpg,0,0',
        "\ufeffSurvey, May\r\n\r\nFile Name;Latitude (°);Longitude (°)\r\n"
        "a.jpg;51,5;-0,125\r\n;;\r\nsub\\b, é.jpg;51,25;-0,5\r\n",
        "# notes\nlng\tid\tlat\timage\t\n\N{MINUS SIGN}0.125\t1\t 51.5 \ta.jpg\n"
        "-.5\t2\t5.125e1\tsub/b, é.jpg\n\t3\tNA\tc.jpg",
    ],
    ids=["plain", "spreadsheet", "typed"],
)
def test_table_dialects(load_table, text):
    dataset = load_table(text)
    assert [image.name for image in dataset.photos] == ["a.jpg", "b, é.jpg"]
    assert dataset.photos[1].is_file()
    assert dataset.lat_lon.tolist() == [[51.5, -0.125], [51.25, -0.5]]


def test_meters_roles_headings_and_dates(load_table):
    dataset = load_table("path,x,y,heading,date,role\na.jpg,0,0,90,2024-05-01,query\nc.jpg,3,4,,,database")
    assert [dataset.photos[row].name for row in dataset.queries] == ["a.jpg"]
    assert pdist(dataset.positions) == [5]
    np.testing.assert_array_equal([dataset.headings, dataset.dates], [[np.nan, 90], [np.nan, 20240501]])


@pytest.mark.parametrize(
    "cells",
    [("692,785.5", "1,234"), ("692.785,5", "1.234"), ("692\xa0785,5", "1 234"), ("692'785.5", "1234")],
)
def test_thousands_separators(load_table, cells):
    assert load_table("path;x;y\na.jpg;{};0\nc.jpg;{};0".format(*cells)).positions[:, 0].tolist() == [
        692785.5,
        1234,
    ]


def test_place_labels_are_normalized(load_table):
    assert load_table("path,place\na.jpg,le café\nc.jpg,le\xa0cafe\u0301").labels.tolist() == ["le café"] * 2


def test_separate_database_and_query_tables(write_images):
    directory = write_images("database/a.jpg", "queries/a.jpg")
    for name in ("database", "queries"):
        (directory / f"{name}.csv").write_text("path,lat,lon\na.jpg,1,2")
    dataset = places(directory)
    assert (dataset.photos, dataset.is_unsplit) == (
        [directory / "database/a.jpg", directory / "queries/a.jpg"],
        False,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,lat,lon\na.jpg,139.7,35.6", "line 2: latitude 139.7 .* swapped"),
        ("path,lat,lon\na.jpg,51.5,0.1\nc.jpg,51.5,0.2\nd.jpg,0.1,51.5", "line 4: .* swapped"),
        ("path,lat,lon\na.jpg,5712741,692785", "out of range"),
        ("path,lat,lon\na.jpg,0,0", "0, 0 counts as no GPS fix"),
        ("path,x,y\na.jpg,-0.12,51.5\nc.jpg,-0.13,51.51", "For degrees, name the columns"),
        ("path,lat,lon\na.jpg,north,1", "line 2: the latitude is 'north'"),
        ("path;x;y\na.jpg;1,234;5", "line 2: the easting is '1,234'"),
        ("path,lat,lon\na.jpg,51,5,0,1", "line 2: more cells than the header"),
        ("path,lat,lon\na.jpg,1,2\n\na.jpg,1,2", "line 4: .* already on line 2"),
        ("path,lat,lon,split\na.jpg,1,2,train\nc.jpg,1,2,val", "a table each"),
        ("path,lat,lon\nelsewhere.jpg,1,2", r"elsewhere\.jpg does not exist"),
        ("path,lat\na.jpg,1", "Found: path, latitude"),
        ("path,lat,lon\n", "no rows"),
        ("path,x,y\na.jpg,1,2\nTotal,1,2", "line 3: 'Total' is not an image"),
    ],
)
def test_invalid_table_error_messages(load_table, text, message):
    with pytest.raises(InputError, match=message):
        load_table(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_rejects_non_utf8_encodings(load_table, encoding):
    with pytest.raises(InputError, match="CSV UTF-8"):
        load_table("path,lat,lon\né.jpg,1,2", encoding)


@given(
    st.lists(
        st.tuples(st.from_regex(r"[a-z][ ,;\"'|é]{0,4}z", fullmatch=True), st.floats(-1e7, 1e7)), min_size=1
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_csv_writer_round_trip(tmp_path_factory, rows, delimiter, quoting):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("Name", "X"), *rows])
    dataset = read_table(path, {"name": ["name"], "x": ["x"]}, required=["name"])
    assert list(zip(dataset.get_required_cells("name"), dataset.parse_numbers("x"), strict=True)) == rows
