"""A removal persists across updates until it is undone."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from keras_vlad import Index, Item, KerasVladError
from keras_vlad.workflows.remove import remove_entries, restore_entries
from tests.runtime.stored import FACE_MODEL
from tests.streets import render_view, save_image

NAME = "Zoë Smith"


def get_values(index, key="person"):
    return sorted(record[key] for record in index.store.iter_records())


def get_names(index):
    return sorted(Path(path).name for path in get_values(index, "path"))


@pytest.fixture
def build_gallery(tmp_path):
    """Indexes two images each of Bob and `NAME`."""
    for number, name in enumerate(["Bob", NAME]):
        for step in range(2):
            save_image(tmp_path / f"people/{name}/{step}.png", render_view(number, step))
    return lambda **options: Index.build(
        FACE_MODEL, tmp_path / "people", tmp_path / "index", cropped=True, **options
    )


@pytest.fixture
def images(tmp_path):
    names = ["a.png", "b.png", "private/c.png", "private/d.png"]
    return [
        save_image(tmp_path / "images" / name, render_view(place_index))
        for place_index, name in enumerate(names)
    ]


@pytest.mark.parametrize("sets_after", [False, True])
@pytest.mark.parametrize("sets_before", [False, True])
@pytest.mark.parametrize("new_name", [NAME, unicodedata.normalize("NFD", NAME), "Mrs Smith"])
def test_person_stays_excluded_until_restored(
    build_gallery, tmp_path, captured_logs, new_name, sets_before, sets_after
):
    build_gallery(sets=sets_before)
    remove_entries(tmp_path / "index", person=NAME)
    directory = (tmp_path / "people" / NAME).rename(tmp_path / "people" / new_name)
    save_image(directory / "new.png", render_view(1, 3))
    assert set(get_values(build_gallery(sets=sets_after))) == {"Bob"}
    assert "Excluded 3 removed files" in captured_logs()
    for step in range(2):
        (directory / f"{step}.png").unlink()
    assert set(get_values(build_gallery())) == {"Bob"}
    assert not any(b"Smith" in path.read_bytes() for path in (tmp_path / "index").iterdir())
    restore_entries(tmp_path / "index", person=NAME)
    assert set(get_values(build_gallery())) == {"Bob", new_name}


def test_removed_image_is_excluded_from_its_set(build_gallery, tmp_path):
    build_gallery()
    remove_entries(tmp_path / "index", [tmp_path / "people/Bob/0.png"])
    for _ in range(2):
        actual = build_gallery(sets=True).store
    (tmp_path / "people/Bob/0.png").unlink()
    expected = Index.build(FACE_MODEL, tmp_path / "people", tmp_path / "fresh", cropped=True, sets=True).store
    np.testing.assert_allclose(
        actual.descriptors.take(actual.get_entry_ids()), expected.descriptors.read(), atol=1e-6
    )


def test_shared_image_stays_with_remaining_person(build_gallery, tmp_path):
    shutil.copy(tmp_path / f"people/{NAME}/0.png", tmp_path / "people/Bob/both.png")
    build_gallery()
    remove_entries(tmp_path / "index", person=NAME)
    (tmp_path / "people/Bob").rename(tmp_path / "people/Robert")
    assert get_values(build_gallery()) == ["Robert"] * 3


def test_explicit_add_overrides_exclusion_for_one_image(build_gallery, tmp_path):
    index, image = build_gallery(), tmp_path / f"people/{NAME}/0.png"
    index.remove(person=NAME)
    index.add(image, Item(str(image), person=NAME))
    index.save(tmp_path / "index")
    for _ in range(2):
        assert get_values(build_gallery()) == ["Bob", "Bob", NAME]


@pytest.mark.parametrize("moved", [["images"], ["index"], ["images", "index"]])
def test_excluded_paths_are_relocated(model, build_index, images, tmp_path, moved):
    build_index()
    remove_entries(tmp_path / "index", [images[0], images[2].parent])
    (tmp_path / "far").mkdir()
    paths = {name: tmp_path / name for name in ("images", "index")}
    paths |= {name: paths[name].rename(tmp_path / "far" / name) for name in moved}
    save_image(paths["images"] / "a.png", render_view(10))
    save_image(paths["images"] / "private/new.png", render_view(11))
    assert get_names(Index.build(model, *paths.values())) == ["b.png"]
    restore_entries(paths["index"], [paths["images"] / "private"])
    assert get_names(Index.build(model, *paths.values())) == ["b.png", "c.png", "d.png", "new.png"]


@pytest.mark.parametrize("is_renamed_first", [False, True])
def test_renamed_file_stays_excluded(build_index, images, tmp_path, is_renamed_first):
    build_index()
    steps = [
        lambda: remove_entries(tmp_path / "index", [images[0]]),
        lambda: images[0].rename(images[0].with_name("z.png")),
    ]
    for step in reversed(steps) if is_renamed_first else steps:
        step()
    assert get_names(build_index()) == ["b.png", "c.png", "d.png"]
    restore_entries(tmp_path / "index", [images[0] if is_renamed_first else images[0].with_name("z.png")])
    assert get_names(build_index()) == ["b.png", "c.png", "d.png", "z.png"]


def test_same_name_in_another_source_is_indexed(build_index, images, tmp_path):
    build_index()
    remove_entries(tmp_path / "index", [tmp_path / "images"])
    assert len(build_index()) == 0
    other = save_image(tmp_path / "other/a.png", render_view(20))
    assert get_values(build_index("other"), "path") == [str(other)]


def test_failed_restore_changes_nothing(build_index, images, tmp_path):
    index = build_index()
    index.remove([images[0], images[2].parent])
    for arguments, message in [
        ({"paths": [images[0], images[1]]}, "was not removed"),
        ({"paths": [images[0], images[2]]}, "in the removed directory"),
        ({"paths": images[0], "person": "Ada"}, "No removed person"),
    ]:
        with pytest.raises(KerasVladError, match=message):
            index.restore(**arguments)
    index.save(tmp_path / "index")
    assert get_names(build_index()) == ["b.png"]


def test_cli_undo_restores_entries_and_format_version(cli, build_index, images, tmp_path):
    def get_version():
        return json.loads((tmp_path / "index/index.json").read_bytes())["format"]

    build_index()
    assert get_version() == 2
    remove_entries(tmp_path / "index", [images[0], images[2].parent])
    assert get_version() == 3
    cli("remove", "index", "--undo", "images", cwd=tmp_path)
    assert (get_version(), len(build_index())) == (2, 4)
