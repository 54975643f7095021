import inspect
import json

import gpxpy
import numpy as np
import pytest

from keras_vlad import Follower, Index, Item
from keras_vlad.core.errors import InputError
from keras_vlad.index.route_export import write_route
from keras_vlad.index.temporal.config import SequenceConfig
from tests.streets import render_view, save_image, write_street
from tests.videos import NOON, write_track, write_video

# Map positions: normal speed, a stop, half speed, double speed, and reverse.
TRAJECTORY = [*range(20), *[20] * 8, *np.arange(21, 40).repeat(2), *range(40, 100, 2), *range(99, 50, -1)]


def make_path_descriptors(count=200, seed=0):
    """Returns descriptors along a path, each correlated with its neighbors."""
    steps = np.random.default_rng(seed).normal(size=(count + 2, 256))
    return (steps[:-2] + steps[1:-1] + steps[2:]) / np.sqrt(3)


def add_noise(descriptors, noise):
    return descriptors + noise * np.random.default_rng(1).normal(size=descriptors.shape)


def build_map(descriptors, entries=None):
    index = Index(dim=256)
    index.add(descriptors, entries)
    return index


def get_top_ids(results):
    return np.array([result.matches[0].row for result in results])


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_sequence_improves_recall(is_shuffled):
    order = np.random.default_rng(0).permutation(200) if is_shuffled else np.arange(200)
    index = build_map(
        make_path_descriptors()[order],
        [Item(easting=5.0 * place, northing=0) for place in order] if is_shuffled else None,
    )
    camera_bias = 3 * np.random.default_rng(5).normal(size=256)
    frames = add_noise(make_path_descriptors()[TRAJECTORY], 4) + camera_bias
    single_frame_recall, sequence_recall = (
        np.mean(abs(order[get_top_ids(index.search_all(frames, sequence=sequence))] - TRAJECTORY) <= 2)
        for sequence in (False, True)
    )
    assert single_frame_recall < 0.75 and sequence_recall > 0.85


def test_online_and_batch_results_are_equal():
    index, frames = build_map(make_path_descriptors()), add_noise(make_path_descriptors()[:60], 6)
    follower = Follower(index)
    online = [follower.search(frame) for frame in frames]
    np.testing.assert_array_equal(get_top_ids(online), get_top_ids(index.search_all(frames, sequence=True)))


def test_first_frame_after_cut_is_correct():
    places = [*range(30), *range(150, 160), *range(70, 80)]
    results = build_map(make_path_descriptors()).search_all(
        add_noise(make_path_descriptors()[places], 1.5), sequence=True
    )
    assert np.abs(get_top_ids(results) - places).max() <= 1


def test_follower_tracks_index_changes():
    index = build_map(make_path_descriptors()[:3], [*"abc"])
    follower = Follower(index)
    assert follower.search(make_path_descriptors()[2]).matches[0].path == "c"
    index.add(make_path_descriptors()[3:6], [*"def"])
    assert follower.search(make_path_descriptors()[4]).matches[0].path == "e"
    assert follower.search(make_path_descriptors()[5], exclude_last=2).matches[0].path == "d"
    assert not Follower(Index(dim=256)).search(make_path_descriptors()[0]).matches


@pytest.fixture(scope="module")
def drives(tmp_path_factory):
    """A directory with an indexed drive past 16 places, and a query drive that leaves the map twice."""
    directory = tmp_path_factory.mktemp("drives")
    write_video(directory / "map.mp4", [render_view(place) for place in range(16)], rate=2)
    write_track(directory / "map.gpx", [(second, 50 + second / 1000, 8) for second in range(9)])
    query_frames = [render_view(place, 1) for place in [2, 3, 3, 4, 70, 71, 72, 9, 8, 7]] + [
        0 * render_view(0),
        render_view(6, 1),
    ]
    write_video(directory / "query.mkv", query_frames, rate=2, tags={"creation_time": NOON.isoformat()})
    Index.build("vlad_sift", directory / "map.mp4", directory / "map")
    return directory


def test_video_leaves_and_reenters_map_with_gpx_route(drives, cli, tmp_path):
    process = cli("search", drives / "map", drives / "query.mkv", "--json", "--route", tmp_path / "route.gpx")
    lines = [json.loads(line) for line in process.stdout.splitlines()]
    assert [line["time"] for line in lines] == [frame / 2 for frame in range(12)]
    actual = [2 * line["matches"][0]["time"] if line["matches"] else line["verdict"] for line in lines]
    assert actual == [2, 3, 3, 4, *["unknown"] * 3, 9, 8, 7, "unknown", 6]

    segments = gpxpy.parse((tmp_path / "route.gpx").read_text()).tracks[0].segments
    assert [len(segment.points) for segment in segments] == [4, 3, 1]
    point = segments[1].points[0]
    assert (point.latitude, (point.time - NOON).total_seconds()) == (pytest.approx(50.0045, abs=1e-6), 3.5)


def test_unverified_calibration_does_not_affect_verified_sequence(model, tmp_path):
    write_street(tmp_path / "images", range(30))
    frames = [render_view(place, 1) for place in [3, 4, 5, *range(100, 130)]]
    index = Index.build(model, tmp_path / "images", tmp_path / "calibrated", verify=False)
    assert index.calibrate(false_accept_rate=0.1).measure == "margin"
    index.save(tmp_path / "calibrated")
    actual, expected = (
        Index.build(model, tmp_path / "images", tmp_path / name, verify=True).search_all(
            frames, sequence=True
        )
        for name in ("calibrated", "uncalibrated")
    )
    assert [result.verdict for result in actual] == ["match"] * 3 + ["unknown"] * 30
    assert [result.to_json() for result in actual] == [result.to_json() for result in expected]


def test_geojson_route_overwrites_only_routes(drives, tmp_path):
    index = Index.open(drives / "map")
    results = index.search_all(drives / "query.mkv")
    for _ in range(2):
        assert write_route(index, results, tmp_path / "route.geojson") == 8
    geometries = [
        feature["geometry"] for feature in json.loads((tmp_path / "route.geojson").read_text())["features"]
    ]
    assert [geometry["type"] for geometry in geometries] == ["LineString", "LineString", "Point"]
    assert geometries[2]["coordinates"] == pytest.approx([8, 50.003], abs=1e-6)
    with pytest.raises(InputError, match="not replaced"):
        write_route(index, results, drives / "map.gpx")
    with pytest.raises(InputError, match="latitudes and longitudes"):
        write_route(build_map(make_path_descriptors()), results, tmp_path / "other.gpx")


def test_directory_is_searched_in_natural_order(drives, tmp_path):
    for place in range(8, 12):
        save_image(tmp_path / f"{place}.png", render_view(place, 1))
    results = Index.open(drives / "map").search_all(tmp_path, sequence=True)
    assert [2 * result.matches[0].time for result in results] == [8, 9, 10, 11]


def test_config_sets_candidate_counts():
    descriptors = make_path_descriptors()
    follower = Follower(build_map(descriptors), config=SequenceConfig(retrieved_count=4, predicted_count=3))
    assert [len(follower.search(frame, top=50).matches) for frame in descriptors[:3]] == [4, 7, 7]


def test_follower_search_has_keywords_of_index_search():
    actual, expected = (
        {
            name: p.default
            for name, p in inspect.signature(method).parameters.items()
            if p.kind is p.KEYWORD_ONLY
        }
        for method in (Follower.search, Index.search)
    )
    assert actual | {"sequence": None} == expected
