from pathlib import Path

import numpy as np
import pytest
from pyproj import Geod, Transformer
from scipy.spatial.distance import cdist, pdist

from keras_vlad.core.errors import InputError
from keras_vlad.data import places


def test_at_names(write_images):
    dataset = places(
        write_images(
            "database/@0584744.97@4476709.92@17@T@@@pano@@-20@@@@20140302_101500@@.jpg",
            "queries/@0584747.97@4476713.92@.jpg",
        )
    )
    assert pdist(dataset.positions) == pytest.approx([5])
    assert (dataset.database.tolist(), dataset.queries.tolist(), dataset.is_unsplit) == ([0], [1], False)
    np.testing.assert_array_equal([dataset.headings, dataset.dates], [[340, np.nan], [20140302, np.nan]])
    assert dataset.lat_lon[0] == pytest.approx([40.4366, -80.0008], abs=1e-3)


@pytest.mark.parametrize(
    ("start", "azimuth", "zones"),
    [
        ((-0.00007, 51.48), 90, [(32630, "30@U"), (32631, "31@U")]),
        ((179.99995, -16.8), 90, [(32760, "60@K"), (32701, "1@K")]),
        ((32.5, -0.00004), 0, [(32736, "36@M"), (32636, "36@N")]),
    ],
    ids=["zone border", "date line", "equator"],
)
def test_distance_is_preserved_across_zone_boundaries(write_images, start, azimuth, zones):
    points = [start, Geod(ellps="WGS84").fwd(*start, azimuth, 10)[:2]]
    for index, (point, (code, zone)) in enumerate(zip(points, zones, strict=True)):
        east, north = Transformer.from_crs(4326, code, always_xy=True).transform(*point)
        write_images(f"names/@{east:.2f}@{north:.2f}@{zone}@.jpg")
        directory = write_images(f"exif/{index}.jpg", gps=point[::-1])
    for layout in ("names", "exif"):
        assert pdist(places(directory / layout).positions) == pytest.approx([10], abs=0.02)


def test_images_without_fix_are_logged_and_skipped(write_images, captured_logs):
    write_images("good.jpg", gps=(-33.86, -70.2))
    write_images("zero.jpg", gps=(0, 0))
    directory = write_images("untagged.png")
    (directory / "broken.jpg").write_text("?")
    (directory / "phone.heic").write_bytes(
        (Path(__file__).parents[2] / "stored/quarters_sideways.heic").read_bytes()
    )
    np.testing.assert_allclose(places(directory).lat_lon, [[-33.86, -70.2], [-33.86, 151.2]])
    message = captured_logs()
    assert all(name in message for name in ("zero.jpg", "untagged.png", "broken.jpg"))


def test_camera_jpegs(real_data):
    dataset = places(real_data / "formats/exif_gps")
    assert dataset.lat_lon[0] == pytest.approx([43.467448, 11.885127], abs=1e-6)
    assert (len(dataset), set(dataset.dates)) == (9, {20081022})


def test_directory_per_place(write_images):
    dataset = places(
        write_images(*(f"{room}/{n}.jpg" for room in ("hall", "kitchen", "lab") for n in (1, 2)))
    )
    assert (dataset.kind, dataset.is_unsplit) == ("places", True)
    np.testing.assert_array_equal(
        cdist(dataset.positions, dataset.positions) <= 25, np.kron(np.eye(3), np.ones((2, 2)))
    )


def test_unrelated_csv_is_ignored(write_images):
    directory = write_images("@1@2@.jpg", "@1@3@.JPG")
    (directory / "notes.csv").write_bytes("café,opens\n1,2".encode("cp1252"))
    assert len(places(directory)) == 2


def test_database_and_query_places_match_by_name(write_images):
    dataset = places(write_images("ref/a/1.jpg", "ref/b/1.jpg", "query/b/2.jpg", "query/c/2.jpg"))
    assert dataset.get_ground_truth().has_positive().tolist() == [True, False]


def test_sequences_align_by_frame_number(write_images):
    directory = write_images(
        *(f"day/{n}.jpg" for n in range(12)), *(f"night/n_{n:03}.jpg" for n in range(1, 12))
    )
    for dataset in (places(directory), places(directory / "day", directory / "night")):
        frames = np.array([int(image.stem.removeprefix("n_")) for image in dataset.photos])
        frame_offsets, meters = np.abs(frames[:, None] - frames), cdist(dataset.positions, dataset.positions)
        np.testing.assert_array_equal([meters <= 10, meters <= 25], [frame_offsets == 0, frame_offsets <= 2])
        assert {dataset.photos[index].parent.name for index in dataset.queries} == {"night"}


def test_ambiguous_layout_requires_layout_argument(write_images):
    write_images("two/a/9.jpg", "two/a/10.jpg", "two/b/50.jpg", "two/b/51.jpg")
    write_images(*(f"sequences/{sequence}/{n}.jpg" for sequence in "abc" for n in range(25)))
    directory = write_images(
        *(f"rooms/{room}/{room}{n}.jpg" for room in "abc" for n in (1, 2)), gps=(40.4, -3.7)
    )
    for name, other_layout in {"two": "frames", "sequences": "frames", "rooms": "gps"}.items():
        with pytest.raises(InputError, match=f"layout='{other_layout}'.* or .*layout='places'"):
            places(directory / name)
        assert places(directory / name, layout="places").kind == "places"
    assert places(directory / "two", layout="frames").labels.tolist() == ["1", "0", "0", "1"]
    assert len(places(directory / "sequences", layout="frames").queries) == 50


def test_geotagged_subdirectories_use_gps_layout(write_images):
    for step in range(3):
        directory = write_images(f"monday/{step}.jpg", f"friday/{step}.jpg", gps=(48 + step / 1000, 2))
    assert places(directory).kind == "metres"


def test_invalid_directory_error_messages(write_images):
    directory = write_images("city/train/a/1.jpg", "city/val/a/1.jpg", "plain/a.jpg")
    expected_messages = {
        "city": "Pass one: .*train, .*val",
        "plain": "They need `@` file names",
        "gone": "There is no",
    }
    for name, message in expected_messages.items():
        with pytest.raises(InputError, match=message):
            places(directory / name)


def test_london_and_gardens_point(real_data):
    london, sequences = places(real_data / "london/val"), places(real_data / "gardens_point")
    assert [
        len(indices) for dataset in (london, sequences) for indices in (dataset.database, dataset.queries)
    ] == [
        799,
        649,
        200,
        200,
    ]
    assert london.positions[0].tolist() == [692785.48, 5712741.34, 0]
