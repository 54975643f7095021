import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from keras_vlad.core.errors import InputError
from keras_vlad.data.item import Item
from keras_vlad.data.place_loader import build_places


@given(st.integers(0, 999), st.booleans())
def test_split_is_geographically_disjoint(seed, has_query_split):
    rng = np.random.default_rng(seed)
    points = np.repeat(rng.normal((51, 179.9), rng.uniform(0.001, 0.01, 2), (150, 2)), 2, axis=0)
    roles = ["database", "query"] if has_query_split else [None, None]
    dataset = build_places(
        [Item(f"{index}.jpg", *point, role=roles[index % 2]) for index, point in enumerate(points)]
    )
    train, val = dataset.split(seed)
    assert cdist(train.positions, val.positions).min() > 50
    assert 60 <= len(val) <= 64 and len(train) > 180
    assert val.photos == dataset.split(seed)[1].photos
    assert val.is_unsplit != has_query_split and val.get_ground_truth().has_positive().all()


def test_split_rejects_single_location():
    with pytest.raises(InputError, match="Cannot split 9 images"):
        build_places([Item(f"{index}.jpg", easting=index, northing=0) for index in range(9)]).split()


def test_drop_indices_keeps_fields_aligned():
    roles = enumerate(["database"] * 3 + ["query"] * 2)
    items = [Item(str(index), easting=index, northing=0, heading=index, role=role) for index, role in roles]
    dataset = build_places(items).drop_indices([1, 3])
    assert [int(image.name) for image in dataset.photos] == list(dataset.headings) == [0, 2, 4]
    assert (dataset.database.tolist(), dataset.queries.tolist()) == ([0, 1], [2])
