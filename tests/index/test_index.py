import numpy as np
import pytest

from keras_vlad import Index, Item
from keras_vlad.core.errors import ImageError, InputError
from tests.references import l2_normalize
from tests.streets import render_view


def test_exclude_last_and_add_after_save(model, tmp_path):
    index = Index(model)
    assert index.search(render_view(0)).matches == ()
    for place_index in range(8):
        index.add(render_view(place_index))
    assert index.search(render_view(7)).matches[0].row == 7
    earlier_result = index.search(render_view(7), top=9, exclude_last=3)
    assert earlier_result.verdict == "unknown" and sorted(match.row for match in earlier_result.rejected) == [
        0,
        1,
        2,
        3,
        4,
    ]
    assert index.search(render_view(7), exclude_last=50).matches == ()
    index.save(tmp_path / "map")

    index = Index.open(tmp_path / "map")
    assert index.add(model.embed([render_view(8)])[0], "eighth") == range(8, 9)
    index.save(tmp_path / "map")
    index.save(tmp_path / "copy")
    for directory in ("map", "copy"):
        result = Index.open(tmp_path / directory).search(render_view(8)[..., 0].copy(), top=9)  # Grayscale.
        assert len(result.matches) == 9 and result.verdict is None and "verdict" not in result.to_json()
        assert Index.open(tmp_path / directory).search(render_view(8)).matches[0].path == "eighth"
    with pytest.raises(InputError, match="holds another index"):
        Index(model).save(tmp_path / "map")


def test_scores_are_cosines_for_any_input_norm():
    vectors = np.random.default_rng(0).normal(size=(50, 8))
    index = Index(dim=8)
    index.add(vectors * np.logspace(-8, 8, 50)[:, None])
    scores = [match.score for match in index.search(vectors[0].tolist(), top=50).matches]
    np.testing.assert_allclose(
        scores, np.sort(l2_normalize(vectors) @ l2_normalize(vectors[0]))[::-1], atol=1e-6
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.add(np.ones(3)), "vectors of 4 values"),
        (lambda index: index.add(np.array([[1, 0, 0, 0], [np.nan] * 4])), "NaN"),
        (lambda index: index.add(np.eye(4), ["one"]), "one entry for each"),
        (lambda index: index.add(render_view(0)), "no model"),
        (lambda index: index.add(np.ones(4), Item(latitude=3)), "in pairs"),
        (lambda index: index.search(np.eye(4)), "search_all"),
        (lambda index: index.search(np.ones(4), top=0), "at least 1"),
        (lambda index: index.calibrate(false_accept_rate=5), "between 0 and 1"),
        (lambda index: index.calibrate(), "index is empty"),
        (lambda index: index.compress(), "needs 256 vectors"),
    ],
)
def test_invalid_input_raises_and_adds_nothing(call, message):
    index = Index(dim=4)
    with pytest.raises(InputError, match=message):
        call(index)
    assert len(index) == 0


def test_image_in_unit_range_is_rejected(model):
    with pytest.raises(ImageError, match="255"):
        Index(model).add(render_view(0) / 255)
