import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.data import objects
from keras_vlad.data.benchmarks.objects import is_object_benchmark
from keras_vlad.media.image_loading import load_image


def test_oxford_and_paris_lists(write_images):
    directory = write_images(*(f"paris/louvre/{name}.jpg" for name in "abcd"))
    (directory / "gt").mkdir()
    for kind, text in {
        "query": "oxc1_a 1.0 2.0 5.0 4.0",
        "good": "a\r\nc\r\n",
        "ok": "d",
        "junk": "b",
    }.items():
        (directory / f"gt/louvre_1_{kind}.txt").write_text(text)
    assert is_object_benchmark(directory)
    result = objects(directory)
    assert (result.positives[0].tolist(), result.ignored[0].tolist()) == ([0, 2, 3], [1])
    shapes = [
        load_image(objects(directory, margin=margin).queries[0]).shape[:2] for margin in (0, 1, float("inf"))
    ]
    assert shapes == [(2, 4), (4, 6), (8, 8)]
    (directory / "paris/louvre/c.jpg").unlink()
    with pytest.raises(InputError, match="missing, such as c"):
        objects(directory)


def test_real_oxford_lists(real_data, tmp_path):
    lists = real_data / "formats/oxford5k_gt"
    for file in lists.iterdir():
        for line in file.read_text().splitlines():
            (tmp_path / f"{line.split()[0]}.jpg").touch()
    result = objects(lists, images=tmp_path)
    assert (len(result.queries), len(result.positives[0])) == (55, 78)
    assert result.queries[0].box == (136.5, 34.1, 648.5, 955.7)


def test_holidays(write_images):
    directory = write_images(*(f"jpg/{n}.jpg" for n in (100000, 100001, 100002, 100100, 100101)))
    assert is_object_benchmark(directory)
    result = objects(directory)
    assert [query.stem for query in result.queries] == ["100000", "100100"]
    assert [indices.tolist() for indices in result.positives + result.ignored] == [[1, 2], [4], [0], [3]]


def test_numbered_sequence_is_not_holidays(write_images):
    assert not is_object_benchmark(write_images(*(f"{n}.jpg" for n in range(100000, 100060))))
