from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vlad.data import Places
from keras_vlad.specs.presets import PAPER_RECIPE
from keras_vlad.specs.recipes import PlaceRecipe
from keras_vlad.training.places.mining import TupleMiner


def make_street(meters, queries=1, **fields):
    """Returns places along a line. The first `queries` images are the queries."""
    count, unknown = len(meters), np.full(len(meters), np.nan)
    places = Places(
        photos=[Path(f"{row}.jpg") for row in range(count)],
        positions=np.c_[meters, np.zeros((count, 2))],
        lat_lon=np.c_[unknown, unknown],
        headings=unknown,
        dates=unknown,
        labels=np.full(count, ""),
        database=np.arange(queries, count),
        queries=np.arange(queries),
    )
    return replace(places, **{name: np.array(value, float) for name, value in fields.items()})


@given(seed=st.integers(0, 999))
def test_mined_tuples_match_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    meters, similarity = rng.uniform(0, 120, 40), rng.uniform(0.5, 1, (40, 40))
    miner = TupleMiner(make_street(meters, queries=10), PAPER_RECIPE.with_overrides(negatives=3))
    actual = miner.mine_tuples(np.arange(len(miner.queries)), lambda q, c: similarity[q][:, c], 0.1, rng)
    expected = []
    for query in range(10):
        offsets, squared = np.abs(meters - meters[query]), 2 - 2 * similarity[query]
        ranked = sorted(range(10, 40), key=squared.__getitem__)
        if positives := [index for index in ranked if 1 < offsets[index] <= 10]:
            negatives = [
                index
                for index in ranked
                if offsets[index] > 25 and squared[index] < squared[positives[0]] + 0.1
            ]
            expected.append([query, positives[0], *negatives[:3]] if negatives else [])
    assert [list(indices) for indices in actual] == expected


def test_mining_scores_bounded_sample_and_caches_hard_negatives():
    miner, scored = TupleMiner(make_street(np.r_[0, 5, np.arange(20000) + 100.0]), PAPER_RECIPE), []

    def score_pairs(queries, candidates):
        scored.append(candidates)
        return candidates[None] / 1e5

    first = miner.mine_tuples(np.array([0]), score_pairs, 0.1, np.random.default_rng(0))[0]
    miner.mine_tuples(np.array([0]), score_pairs, 0.1, np.random.default_rng(1))
    assert max(map(len, scored)) <= 1011
    assert set(first[2:]) <= set(scored[1])


def test_dates_headings_and_radii_filter_positives():
    nan = np.nan
    places = make_street(
        [0, 2, 2, 2, 2, 15, 99], dates=[1, 1, 2, nan, 2, 2, 2], headings=[350, 0, 20, nan, 170, 0, 0]
    )

    def find_positives(**settings):
        return list(TupleMiner(places, PlaceRecipe(**settings)).positives[0])

    assert find_positives() == [2, 3]
    assert find_positives(other_date=False) == [1, 2, 3]
    assert find_positives(max_turn=180) == [2, 3, 4]
    assert find_positives(positive_radius=20) == [2, 3, 5]


def test_trusted_headings_allow_any_positive_within_20_meters():
    def sample_positives(headings, **settings):
        miner = TupleMiner(make_street([0, 2, 8, 18, 18, 99], headings=headings), PlaceRecipe(**settings))
        rng, score_pairs = np.random.default_rng(0), lambda _, candidates: candidates[None] / 10
        return {miner.mine_tuples(np.array([0]), score_pairs, np.inf, rng)[0][1] for _ in range(30)}

    headings = [0, 0, 0, 0, 180, 0]
    assert sample_positives(headings) == {1, 2, 3}
    assert sample_positives(headings, negative_radius=15) == {1, 2}
    assert sample_positives(headings, trust_headings=False) == sample_positives([np.nan] * 6) == {2}


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        (make_street([0, 60, 200]), "median of 60 m"),
        (make_street([0, 2, 200], dates=[1, 1, 1]), "own date"),
        (make_street([0, 2, 200], headings=[0, 180, 0]), "degrees away"),
        (make_street([0, 2, 20]), "No query has a negative"),
    ],
)
def test_unusable_data_is_rejected_with_cause(places, cause):
    with pytest.raises(ValueError, match=cause):
        TupleMiner(places, PlaceRecipe()).check_queries()


def test_queries_without_positive_are_counted():
    assert (
        TupleMiner(make_street([0, 500, 2, 200], queries=2), PlaceRecipe())
        .check_queries()
        .startswith("1 of 2 ")
    )


@pytest.mark.parametrize("share_tuples", [False, True])
def test_batch_keeps_tuples_on_one_replica_and_masks_padding(share_tuples):
    miner = TupleMiner(
        make_street([0, 100, 200, 2, 102, 202], queries=3), PlaceRecipe(share_tuples=share_tuples)
    )
    batch = miner.build_batch([np.array(ids) for ids in ([0, 3, 4], [1, 4, 5], [2, 5, 3])], 2, lambda n: n)
    assert batch.items.reshape(2, -1)[:, :3].tolist() == [[0, 3, 4], [1, 4, 5]]
    assert batch.items[3:6].tolist() == [2, 5, 3]
    assert not batch.targets[9:].any() and not batch.targets[:, 9:].any()
    assert batch.targets[0, :9].tolist() == (
        [0, 1, -1, -1, -1, 1, -1, -1, -1] if share_tuples else [0, 1, -1] + [0] * 6
    )
