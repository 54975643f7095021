"""Tests `read_items` and its consistency with `places` and `identities`."""

import json
from pathlib import Path

import numpy as np
import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.data import identities, places
from keras_vlad.data.geo.projection import get_metric_positions
from keras_vlad.data.item import Item
from keras_vlad.data.reader import read_items

ROOM_IMAGES = [f"{room}/{room}_{n}.jpg" for room in ("hall", "kitchen", "lab") for n in "abc"]
MADRID = (40.4, -3.7)


def test_paths_are_absolute_and_inner_symlinks_are_preserved(write_images, monkeypatch):
    root = write_images("map/b.jpg", "elsewhere/a.jpg")
    (root / "map/link").symlink_to("../elsewhere")
    monkeypatch.chdir(root)
    assert read_items("map/../map") == [
        Item(f"{root}/map/b.jpg"),
        Item(f"{root}/map/link/a.jpg", place="link"),
    ]
    assert read_items("map/b.jpg") == [Item(f"{root}/map/b.jpg")]


def test_item_preserves_all_table_columns(write_images):
    directory = write_images("a.jpg")
    (directory / "t.csv").write_text(
        "path,easting,northing,zone,place,heading,date,sequence,Weather\n"
        "./a.jpg,500000,0,31N,pier,-90,1 May 2024 10:30,monday,fog"
    )
    fields = {"zone": 31, "heading": 270, "taken": "2024-05-01T10:30:00", "sequence": "monday"}
    item = Item(f"{directory}/a.jpg", 0, 3, 500_000, 0, place="pier", columns={"Weather": "fog"}, **fields)
    assert read_items(directory) == read_items(directory / "t.csv") == [item]
    assert Item.from_record(json.loads(json.dumps(item.to_record()))) == item


def test_read_items_matches_places_positions_and_roles(write_images):
    directory = write_images("database/a.jpg", "database/b.jpg", "queries/a.jpg")
    (directory / "database/poses.csv").write_text("path,x,y,z\na.jpg,0,0,0\nb.jpg,1,0,60")
    (directory / "queries/poses.csv").write_text("path,x,y,z\na.jpg,1,0,50")
    items, dataset = read_items(directory), places(directory)
    assert (
        [Path(item.path) for item in items] == dataset.photos == places(*sorted(directory.iterdir())).photos
    )
    assert [item.role for item in items] == ["database", "database", "query"]
    assert (
        get_metric_positions(items).tolist()
        == dataset.positions.tolist()
        == [[0, 0, 0], [1, 0, 60], [1, 0, 50]]
    )


def test_directory_contents_override_table_rows(write_images, captured_logs):
    write_images("real/listed.jpg")
    root = write_images("real/new.jpg", gps=MADRID)
    (root / "alias").symlink_to("real")
    (root / "real/t.csv").write_text(f"path,lat,lon\n{root}/alias/listed.jpg,1,2\ndeleted.jpg,3,4")
    result = {item.path: item.latitude for item in read_items(root / "alias")}
    assert result == {f"{root}/real/listed.jpg": 1, f"{root}/real/new.jpg": pytest.approx(40.4)}
    assert "omits 1 of the images" in captured_logs()


@pytest.mark.parametrize("layout", ["day/1.jpg night/1.jpg", "a/1.jpg b/7.jpg", "train/1.jpg val/1.jpg"])
def test_read_items_accepts_ambiguous_layouts(write_images, layout):
    items = read_items(write_images(*layout.split()))
    assert [item.place for item in items] == [name.split("/")[0] for name in layout.split()]


def test_empty_source_requires_allow_empty(tmp_path):
    with pytest.raises(InputError, match="No images"):
        read_items(tmp_path)
    (tmp_path / "t.csv").write_text("path,person,lat,lon\n")
    for source, people in [(tmp_path, True), (tmp_path / "t.csv", True), (tmp_path / "t.csv", False)]:
        assert read_items(source, people=people, allow_empty=True) == []
        with pytest.raises(InputError, match="lists no images"):
            read_items(source, people=people)


def test_face_table_overrides_directory(write_images):
    directory = write_images("party/both.jpg", "party/unlisted.jpg")
    header = "path,person,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5\n"
    ada, bo = "party/both.jpg,Ada,1,1,3,1,2,2,1,3,3,3\n", "party/both.jpg,Bo,5,1,7,1,6,2,5,3,7,3\n"
    (directory / "faces.csv").write_text(header + ada + bo)
    items = read_items(directory, people=True)
    assert [item.person for item in items] == identities(directory).names == ["Ada", "Bo"]
    assert items[0].key != items[1].key
    (directory / "faces.csv").write_text(header + bo)
    assert read_items(directory, people=True) == items[1:]
    (directory / "faces.csv").write_text("path,person\nparty/both.jpg,Ada\nparty/both.jpg,Bo")
    with pytest.raises(InputError, match=r"line 3: .* landmarks of each"):
        read_items(directory, people=True)


def test_generic_id_column_conflicts_with_subdirectories(write_images):
    directory = write_images(*ROOM_IMAGES)
    (directory / "files.csv").write_text(
        "id,filename\n" + "".join(f"{n},{name}\n" for n, name in enumerate(ROOM_IMAGES))
    )
    for reader in (identities, lambda directory: read_items(directory, people=True)):
        with pytest.raises(InputError, match=r"its subdirectories, or the column `id` of files\.csv"):
            reader(directory)


@pytest.mark.parametrize(("gps", "other_layout"), [(MADRID, "gps"), (None, "places")])
def test_generic_label_column_conflicts_with_layout(write_images, captured_logs, gps, other_layout):
    directory = write_images(*ROOM_IMAGES, gps=gps)
    rows = "".join(f"{name},{['sunny', 'rainy'][n % 2]}\n" for n, name in enumerate(ROOM_IMAGES))
    (directory / "labels.csv").write_text(f"file,label\n{rows}")
    with pytest.raises(InputError, match=rf"its table labels\.csv, or .*layout='{other_layout}'"):
        places(directory)
    assert set(places(directory / "labels.csv").labels) == {"sunny", "rainy"}
    assert all(item.has_position == bool(gps) for item in read_items(directory))
    assert "labels.csv, although" in captured_logs()


def test_partial_table_conflicts_with_layout(write_images):
    directory = write_images(*ROOM_IMAGES)
    (directory / "markers.csv").write_text(f"image,x,y\n{ROOM_IMAGES[0]},320,240")
    with pytest.raises(InputError, match=r"its table markers\.csv, or as a directory for each place"):
        places(directory)


def test_single_fix_does_not_override_place_directories(write_images):
    write_images(*ROOM_IMAGES)
    directory = write_images(ROOM_IMAGES[0], gps=MADRID)
    assert places(directory).labels.tolist() == [item.place for item in read_items(directory)]


def test_outlier_fix_keeps_layout_ambiguous(write_images):
    write_images(*ROOM_IMAGES, gps=MADRID)
    directory = write_images(ROOM_IMAGES[0], gps=(48.8, 2.3))
    with pytest.raises(InputError, match=r"layout='gps'.*layout='places'"):
        places(directory)
    assert all(item.place and item.has_position for item in read_items(directory))


def test_single_fix_does_not_override_aligned_sequences(write_images):
    write_images(*(f"{sequence}/{n}.jpg" for sequence in ("day", "night") for n in range(5)))
    directory = write_images("day/0.jpg", "night/0.jpg", gps=MADRID)
    with pytest.raises(InputError, match=r"layout='gps'.*layout='frames'"):
        places(directory / "day", directory / "night")
    np.testing.assert_array_equal(places(directory).labels, list("0123401234"))


def test_tables_in_subdirectories_are_merged(write_images):
    directory = write_images(*(f"{day}/a.jpg" for day in "abc"))
    for day in "abc":
        (directory / day / "gps.csv").write_text("path,lat,lon\na.jpg,1,2")
    assert places(directory).lat_lon.tolist() == [
        [item.latitude, item.longitude] for item in read_items(directory)
    ]
    (directory / "a/gps.csv").write_text("path,x,y\na.jpg,1,2")
    with pytest.raises(InputError, match="one map or on several"):
        places(directory)


def test_images_outside_database_and_queries_are_logged(write_images, captured_logs):
    directory = write_images("database/a.jpg", "queries/a.jpg", "night/a.jpg", gps=MADRID)
    assert (len(places(directory)), len(read_items(directory))) == (2, 3)
    assert "night/a.jpg" in captured_logs()
