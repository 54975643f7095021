import numpy as np
import pytest

from keras_vlad import Index
from keras_vlad.core.errors import InputError
from keras_vlad.index.pairs import write_pairs
from tests.streets import render_view, save_image, write_street


def read_pairs(path):
    return [tuple(line.split(" ")) for line in path.read_text().splitlines()]


def test_pairs_are_nearest_neighbors(cli, model, tmp_path):
    names = [f"{place}/{step}.png" for place in range(3) for step in range(3)]
    image_paths = [
        save_image(tmp_path / "images" / name, render_view(int(name[0]), int(name[2]))) for name in names
    ]
    Index.build(model, tmp_path / "images", tmp_path / "index")
    result = cli("pairs", tmp_path / "index", "--out", tmp_path / "pairs.txt", "--top", 2)
    descriptors = model.embed(image_paths)
    ranked = np.argsort(-descriptors @ descriptors.T, axis=1)[:, 1:3]
    expected = [
        (name, names[match]) for name, matches in zip(names, ranked, strict=True) for match in matches
    ]
    assert read_pairs(tmp_path / "pairs.txt") == expected
    assert "3 connected components" in result.stderr


def test_gps_neighbors_connect_components(model, tmp_path, captured_logs):
    for step in (0, 1):
        write_street(tmp_path / "images", range(4), step)
    index = Index.build(model, tmp_path / "images", tmp_path / "index")
    write_pairs(index, tmp_path / "pairs.txt", top=1, gps=5)
    pairs = read_pairs(tmp_path / "pairs.txt")
    assert len(pairs) == len(set(pairs)) == 8 * 5 and "connected components" not in captured_logs()


@pytest.mark.parametrize("indexed", ["images/db", "images"])
def test_queries_pair_only_with_database(model, tmp_path, indexed):
    for place in range(4):
        save_image(tmp_path / f"images/db/{place}.png", render_view(place))
        save_image(tmp_path / f"images/query/{place}.png", render_view(place, 1))
    index = Index.build(model, tmp_path / indexed, tmp_path / "index")
    write_pairs(index, tmp_path / "pairs.txt", queries=tmp_path / "images/query", top=1)
    assert read_pairs(tmp_path / "pairs.txt") == [(f"query/{n}.png", f"db/{n}.png") for n in range(4)]


def test_spatial_pairs_by_default_and_with_top_zero(build_index, image_paths, tmp_path, captured_logs):
    image_paths[0] = image_paths[0].rename(image_paths[0].with_suffix(".webp"))
    for options in ({"top": 4}, {"top": 0, "gps": 2}):
        write_pairs(build_index(), tmp_path / "pairs.txt", **options)
        matches = {
            match for query, match in read_pairs(tmp_path / "pairs.txt") if query == image_paths[5].name
        }
        assert matches >= {image_paths[4].name, image_paths[6].name}
    assert len(matches) == 2 and f"skip 1 of these images, such as {image_paths[0].name}" in captured_logs()


def test_turns_match_rotated_images(model, tmp_path):
    for place in range(6):
        save_image(tmp_path / f"images/{place}a.png", render_view(place))
        save_image(tmp_path / f"images/{place}b.png", np.rot90(render_view(place, 1), 1 + place % 3))
    index = Index.build(model, tmp_path / "images", tmp_path / "index")
    correct_counts = []
    for turns in (False, True):
        write_pairs(index, tmp_path / "pairs.txt", top=1, turns=turns)
        correct_counts.append(
            sum(query[0] == match[0] for query, match in read_pairs(tmp_path / "pairs.txt"))
        )
    assert correct_counts[0] < 8 and correct_counts[1] == 12


@pytest.mark.parametrize("name", ["a b.png", "#1.png"])
def test_unrepresentable_name_is_rejected(model, image_paths, tmp_path, name):
    save_image(tmp_path / "images" / name, render_view(0))
    with pytest.raises(InputError, match=name):
        write_pairs(Index.build(model, tmp_path / "images", tmp_path / "index"), tmp_path / "pairs.txt")
    assert not (tmp_path / "pairs.txt").exists()
