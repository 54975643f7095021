"""Updates detect renamed, relabeled and relocated files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from keras_vlad import Index
from keras_vlad.media.crops import FACE_LANDMARKS
from tests.index.helpers import get_field_values, write_people
from tests.runtime.stored import FACE_MODEL
from tests.streets import render_view, save_image, write_street


@pytest.fixture
def build_face_index(tmp_path):
    return lambda source="people", **options: Index.build(
        FACE_MODEL, tmp_path / source, tmp_path / "index", **options
    )


@pytest.mark.parametrize("transfer", ["move", "copy", "copy without times"])
def test_index_moved_with_source_searches_and_updates(model, tmp_path, captured_logs, transfer):
    write_street(tmp_path / "old/images", range(4))
    Index.build(model, tmp_path / "old/images", tmp_path / "old/map")
    copy = shutil.copyfile if transfer == "copy without times" else shutil.copy2
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=copy)
    if transfer == "move":
        shutil.rmtree(tmp_path / "old")
    image_paths = sorted((tmp_path / "new/images").iterdir())
    assert Index.open(tmp_path / "new/map").search(render_view(2)).matches[0].path == str(image_paths[2])
    image_paths.pop(0).unlink()
    image_paths += write_street(tmp_path / "new/images", [9])
    captured_logs()
    index = Index.build(model, tmp_path / "new/images", tmp_path / "new/map")
    assert get_field_values(index) == [*map(str, image_paths)] and "1 to add" in captured_logs()


def test_source_and_index_move_independently(build_index, image_paths, tmp_path, captured_logs):
    build_index()
    (tmp_path / "images").rename(tmp_path / "moved")
    captured_logs()
    assert get_field_values(build_index("moved")) == [
        str(tmp_path / "moved" / image_path.name) for image_path in image_paths
    ]
    assert "0 to add" in captured_logs()
    (tmp_path / "far").mkdir()
    index = Index.open((tmp_path / "index").rename(tmp_path / "far/index"))
    assert Path(index.search(render_view(3)).matches[0].path).exists()


def test_same_file_names_are_not_treated_as_a_move(build_index, tmp_path):
    for disk in range(2):
        for number in range(3):
            save_image(tmp_path / f"disk{disk}/IMG_{number}.png", render_view(10 * disk + number))
    build_index("disk0")
    shutil.rmtree(tmp_path / "disk0")
    assert len(build_index("disk1")) == 6


def test_rename_and_position_change_skip_embedding(build_index, tmp_path, captured_logs):
    first, second = (
        save_image(tmp_path / f"images/{name}.png", render_view(place_index))
        for place_index, name in enumerate("ab")
    )
    table = tmp_path / "images/positions.csv"
    table.write_text("path,lat,lon\na.png,10,20\nb.png,11,20\n")
    build_index()
    first.rename(tmp_path / "spare")
    second.rename(first)
    (tmp_path / "spare").rename(second)
    table.write_text("path,lat,lon\na.png,12,20\nb.png,13,20\n")
    captured_logs()
    top_matches = [result.matches[0] for result in build_index().search_all([render_view(0), render_view(1)])]
    assert [(match.path, match.latitude) for match in top_matches] == [(str(second), 13), (str(first), 12)]
    assert "0 to add" in captured_logs()


def test_directory_update_preserves_external_table_fields(build_index, tmp_path):
    save_image(tmp_path / "images/a.png", render_view(0))
    (tmp_path / "list.csv").write_text("path,lat,lon\nimages/a.png,10,20\n")
    build_index("list.csv")
    assert get_field_values(build_index(), "latitude") == [10]


def test_faces_track_their_table_rows(build_face_index, tmp_path):
    save_image(
        tmp_path / "people/group.png",
        np.hstack([render_view(place_index) for place_index in range(3)]).repeat(2, axis=0),
    )

    def build_index(**x_offsets):
        points = {
            name: (np.array(FACE_LANDMARKS) + np.array([x, 0])).ravel() for name, x in x_offsets.items()
        }
        rows = [f"group.png,{name},{','.join(map(str, landmarks))}" for name, landmarks in points.items()]
        header = "path,person," + ",".join(f"x{n},y{n}" for n in range(1, 6))
        (tmp_path / "people/faces.csv").write_text("\n".join([header, *rows]))
        index = build_face_index()
        vectors = index.store.descriptors.take(index.store.get_entry_ids())
        return {
            record["person"]: descriptor.tolist()
            for record, descriptor in zip(index.store.iter_records(), vectors, strict=True)
        }

    initial = build_index(ada=0, bob=128)
    assert build_index(bob=128) == {"bob": initial["bob"]}
    assert build_index(robert=128, eve=256).keys() == {"robert", "eve"}
    assert build_index(robert=0)["robert"] == pytest.approx(initial["ada"], abs=1e-5)


def test_subdirectory_update_preserves_labels_and_pooling(build_face_index, tmp_path):
    write_people(tmp_path / "people")
    build_face_index()
    save_image(tmp_path / "people/p1/new.png", render_view(1, 3))
    assert get_field_values(build_face_index("people/p1"), "person") == ["p0"] * 2 + ["p1"] * 3 + ["p2"] * 2
    index = build_face_index()
    index.calibrate(false_accept_rate=0.3)
    index.save(tmp_path / "index")
    assert build_face_index(sets=True).calibration is None
    for source in ("people", "people/p1"):
        assert get_field_values(build_face_index(source), "person") == ["p0", "p1", "p2"]
