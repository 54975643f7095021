import shutil

import numpy as np
import pytest
from PIL import Image

from keras_vlad import data
from keras_vlad.data.deduplication import find_duplicate_groups, remove_duplicates
from tests import streets


@pytest.mark.parametrize(
    ("name", "scale"), [("copy.png", 1), ("copy.jpg", 1), ("copy.webp", 1), ("big.jpg", 2)]
)
def test_detects_reencoded_copy_but_not_shifted_view(tmp_path, name, scale):
    images = [*streets.write_street(tmp_path, range(5)), *streets.write_street(tmp_path, range(5), step=1)]
    Image.open(images[3]).resize((128 * scale, 96 * scale)).save(tmp_path / name, quality=60)
    (tmp_path / "broken.jpg").write_text("broken")
    groups = find_duplicate_groups(
        [tmp_path / "broken.jpg", *images, tmp_path / name, tmp_path / "broken.jpg"]
    )
    assert groups.tolist() == [*range(11), 4, 12]


def test_dark_images_and_gradual_fade_are_distinct():
    dark = [streets.render_view(place) // 40 for place in range(4)]
    assert find_duplicate_groups([*dark, dark[1], 0 * dark[0], 0 * dark[0]]).tolist() == [0, 1, 2, 3, 1, 5, 5]
    fade = [
        (streets.render_view(0) * (1 - t) + streets.render_view(1) * t).astype(np.uint8)
        for t in np.linspace(0, 1, 99)
    ]
    assert len(set(find_duplicate_groups(fade))) > 10


def test_removes_backup_directory(tmp_path, captured_logs):
    images = [
        *streets.write_street(tmp_path / "a", range(4)),
        *streets.write_street(tmp_path / "a", range(4), step=2),
    ]
    shutil.copytree(tmp_path / "a", tmp_path / "backup")
    assert sorted(image.name for image in remove_duplicates(data.places(tmp_path)).photos) == sorted(
        image.name for image in images
    )
    assert "8 of 16 images are duplicates" in captured_logs()


def test_duplicate_queries_are_removed_unless_they_are_the_only_positives(tmp_path, captured_logs):
    streets.write_street(tmp_path / "database", range(4))
    streets.write_street(tmp_path / "queries", range(2))
    assert len(remove_duplicates(data.places(tmp_path))) == 6
    assert "only measure duplicate retrieval" in captured_logs()
    streets.write_street(tmp_path / "queries", range(2, 4), step=2)
    deduplicated = remove_duplicates(data.places(tmp_path))
    assert (len(deduplicated.database), len(deduplicated.queries)) == (4, 2)


def test_removes_equal_vectors():
    vectors = np.random.default_rng(0).normal(size=(4, 3))[[0, 1, 1, 2, 3, 0]]
    deduplicated = remove_duplicates(data.identities(vectors, list("aaabbc")))
    assert deduplicated.labels.tolist() == [0, 0, 1, 1] and deduplicated.names == ["a", "b"]


def test_published_splits_keep_every_query(real_data):
    for name in ("london/val", "gardens_point"):
        places = data.places(real_data / name)
        assert len(remove_duplicates(places)) == len(places)
