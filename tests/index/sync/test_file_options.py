"""Each file keeps its own `every`, `track`, `offset`, `layout` and `images` across updates."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from keras_vlad import Index, Item, KerasVladError
from keras_vlad.workflows.remove import remove_entries
from tests.runtime.stored import FACE_MODEL
from tests.streets import render_view, save_image
from tests.videos import NOON, write_track, write_video

LATITUDES = {"north.gpx": 50, "south.gpx": -30}
DEGREES_PER_SECOND = 1e-4


def write_drive(path, number):
    """Writes two frames, at 0 and 0.5 seconds."""
    return write_video(
        path,
        [render_view(number, 0), render_view(number, 2)],
        rate=2,
        tags={"creation_time": NOON.isoformat()},
    )


def get_positions(index):
    return {
        (record["path"], record.get("time")): record.get("latitude") for record in index.store.iter_records()
    }


def get_entries(index):
    store = index.store
    return dict(
        zip(
            map(Item.from_record, store.iter_records()),
            store.descriptors.take(store.get_entry_ids()),
            strict=True,
        )
    )


@pytest.fixture
def north_track(tmp_path):
    """Writes both tracks, and returns the northern one."""
    for name, latitude in LATITUDES.items():
        write_track(
            tmp_path / name, [(second, latitude + DEGREES_PER_SECOND * second, 8) for second in range(40)]
        )
    return tmp_path / "north.gpx"


@dataclass
class ExpectedFile:
    """The expected state of a file in the index. `options` is None until it is indexed."""

    options: dict | None = None
    indexed_path: Path | None = None
    is_removed: bool = False


def compute_positions(path, options):
    if path.suffix == ".png":
        return {(str(path), None): None}
    start = LATITUDES[options["track"].name] if "track" in options else None
    return {
        (str(path), time): start and start + DEGREES_PER_SECOND * (time + options.get("offset", 0))
        for time in ([0] if options.get("every") == 1 else [0, 0.5])
    }


@pytest.mark.parametrize("seed", range(8))
def test_random_updates_match_reference_and_fresh_index(model, north_track, tmp_path, seed):
    rng, root, index_directory = random.Random(seed), tmp_path / "source", tmp_path / "index"
    directories = [root, root / "a", root / "a/deep", root / "b"]
    choices = {"every": [0.5, 1], "offset": [0, 7, 20], "track": [tmp_path / name for name in LATITUDES]}
    defaults, files = {directory: {} for directory in directories}, {}
    # One image in each directory is never changed, so that no directory is empty.
    anchors = [
        save_image(directory / "anchor.png", render_view(90 + number))
        for number, directory in enumerate(directories)
    ]
    Index.build(model, root, index_directory)

    def update_and_check(scope, explicit):
        inside = {path: file for path, file in files.items() if path.is_relative_to(scope)}
        if not any(path.suffix == ".mp4" for path in inside):
            explicit.pop("track", None)
        for directory in directories:
            defaults[directory] |= explicit if directory.is_relative_to(scope) else {}
        for path, file in files.items():
            if path in inside and not file.is_removed:
                inherited = [defaults[each] for each in directories if path.is_relative_to(each)]
                options = {name: value for each in inherited for name, value in each.items()}
                file.options, file.indexed_path = (
                    (options if file.options is None else file.options) | explicit,
                    path,
                )
            elif file.indexed_path and file.indexed_path.is_relative_to(scope):  # Moved out of scope.
                file.options = file.indexed_path = None
        index = Index.build(model, scope, index_directory, **explicit)
        expected = {}
        for path in [*inside, *anchors]:
            if path.is_relative_to(scope) and not (file := files.get(path, ExpectedFile({}))).is_removed:
                expected |= compute_positions(path, file.options)
        actual = {
            key: value for key, value in get_positions(index).items() if Path(key[0]).is_relative_to(scope)
        }
        assert actual == pytest.approx(expected, abs=1e-7)
        return index

    for step in range(30):
        action = (
            rng.choice(["add"] * 3 + ["rename"] * 2 + ["update"] * 5 + ["delete", "remove"])
            if files
            else "add"
        )
        path, new_path = rng.choice([*files] or [None]), rng.choice(directories) / str(step)
        if action == "add" and rng.random() < 0.8:
            files[write_drive(new_path.with_suffix(".mp4"), step)] = ExpectedFile()
        elif action == "add":
            files[save_image(new_path.with_suffix(".png"), render_view(step))] = ExpectedFile()
        elif action == "rename":
            files[path.rename(new_path.with_suffix(path.suffix))] = files.pop(path)
        elif action == "delete":
            files.pop(path)
            path.unlink()
        elif action == "remove" and files[path].indexed_path == path:
            remove_entries(index_directory, [path])
            files[path] = ExpectedFile(is_removed=True)
        elif action == "update":
            explicit = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
            update_and_check(rng.choice([path, path, *directories]), explicit)

    actual = get_entries(update_and_check(root, {}))
    for path, file in files.items():
        if file.is_removed:
            path.unlink()
    fresh = Index.build(model, root, tmp_path / "fresh")
    for path, file in files.items():
        if file.options and path.suffix == ".mp4":
            fresh = Index.build(model, path, tmp_path / "fresh", **file.options)
    expected = get_entries(fresh)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[item] for item in expected], [*expected.values()], atol=1e-6)


@pytest.mark.parametrize("name", ["a.mp4", "day/a.mp4"])
def test_video_keeps_options_when_directory_is_indexed(build_index, north_track, tmp_path, name):
    video = write_drive(tmp_path / "images" / name, 0)
    other, image = (
        write_drive(video.with_name("b.mp4"), 1),
        save_image(tmp_path / "images/c.png", render_view(2)),
    )
    options = {"track": north_track, "offset": 10, "every": 1}
    build_index(video, **options)
    expected = compute_positions(video, options) | compute_positions(other, {}) | compute_positions(image, {})
    index = build_index()
    assert get_positions(index) == pytest.approx(expected, abs=1e-7)
    assert get_positions(build_index(offset=20))[str(video), 0] == pytest.approx(50.002, abs=1e-7)


def test_counts_separate_unchanged_from_updated_entries(build_index, north_track, tmp_path, captured_logs):
    videos = [write_drive(tmp_path / f"images/{number}.mp4", number) for number in range(3)]
    build_index(track=north_track)
    captured_logs()
    build_index(videos[0], offset=5)
    assert "; 0 unchanged; 2 updated without embedding; 0 changed" in captured_logs()
    build_index()
    assert "; 6 unchanged; 0 updated without embedding; 0 changed" in captured_logs()


def test_options_are_matched_by_content(build_index, north_track, tmp_path):
    first, second = (write_drive(tmp_path / f"images/{name}.mp4", number) for number, name in enumerate("ab"))
    build_index(track=north_track)
    build_index(first, offset=10)
    build_index(second, offset=20)
    third = second.rename(second.with_name("c.mp4"))
    first.rename(second)
    write_drive(first, 5)
    positions = get_positions(build_index())
    actual = [positions[str(video), 0] for video in (first, second, third)]
    assert actual == pytest.approx([50, 50.001, 50.002], abs=1e-7)


def test_track_path_is_relocated_and_missing_track_raises(build_index, north_track, tmp_path):
    write_drive(tmp_path / "images/a.mp4", 0)
    build_index(track=north_track)
    (tmp_path / "far").mkdir()
    source = (tmp_path / "images").rename(tmp_path / "far/images")
    expected = pytest.approx(compute_positions(source / "a.mp4", {"track": north_track}), abs=1e-7)
    assert get_positions(build_index(source)) == expected
    north_track.unlink()
    with pytest.raises(KerasVladError, match=r"north\.gpx"):
        build_index(source)
    assert get_positions(Index.open(tmp_path / "index")) == expected


def test_layout_is_stored_per_subdirectory(build_index, tmp_path):
    for place_index, name in enumerate("ab"):
        save_image(
            tmp_path / f"images/{name}/@{500000 + 900 * place_index}@5700000@30@U@@@.png",
            render_view(place_index),
        )
    build_index()
    build_index("images/a", layout="places")
    labels = [(record.get("place"), record.get("easting")) for record in build_index().store.iter_records()]
    assert labels == [("a", None), (None, 500900)]


def test_face_video_keeps_its_sampling_interval(tmp_path, captured_logs):
    videos = [write_drive(tmp_path / f"people/{name}/talk.mp4", number) for number, name in enumerate("ab")]
    save_image(tmp_path / "people/a/portrait.png", render_view(7))

    def build_index(source=tmp_path / "people", name="index", **options):
        return get_entries(Index.build(FACE_MODEL, source, tmp_path / name, cropped=True, **options))

    build_index()
    build_index(videos[1], every=1)
    videos[1].rename(videos[1].with_name("renamed.mp4"))
    build_index()
    records = Index.open(tmp_path / "index").store.iter_records()
    intervals = {Path(record["path"]).name: record.get("reading", {}).get("every") for record in records}
    assert intervals == {"talk.mp4": None, "portrait.png": None, "renamed.mp4": 1}
    build_index(name="sets", sets=True)
    captured_logs()
    build_index(videos[0], name="sets")  # The set keeps its other member.
    assert "0 to add" in captured_logs()
