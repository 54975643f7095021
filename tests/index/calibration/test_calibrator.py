import numpy as np
import pytest

from keras_vlad import Index, Item
from keras_vlad.core.errors import InputError
from tests.streets import render_view, save_image


@pytest.mark.parametrize(
    "make_item",
    [
        lambda i: Item(easting=100 * i, northing=0),
        lambda i: Item(latitude=i / 1000, longitude=0),
        lambda i: Item(person=f"person {i}"),
        lambda i: Item(place=f"room {i}"),
        lambda i: Item(f"frame{10 * i}.jpg"),
    ],
)
@pytest.mark.parametrize("impostor_count", [0, 1000])
def test_false_accept_rate_matches_target(make_item, impostor_count):
    rng = np.random.default_rng(0)
    prototypes = rng.normal(size=(4000, 32))

    def sample_descriptors(indices):
        return prototypes[indices] + 0.5 * rng.normal(size=(len(indices), 32))

    index, known, calibration_ids = Index(dim=32), range(1000), range(1000 + impostor_count)
    index.add(sample_descriptors(known), [*map(make_item, known)])
    calibration = index.calibrate(
        sample_descriptors(calibration_ids), [*map(make_item, calibration_ids)], false_accept_rate=0.05
    )
    is_accepted = [
        result.verdict == "match" for result in index.search_all(sample_descriptors(range(2000, 4000)), top=1)
    ]
    results = index.search_all(sample_descriptors(known), top=1)
    is_correct = [[match.row for match in result.matches] == [row] for row, result in enumerate(results)]
    assert np.mean(is_accepted) == pytest.approx(0.05, abs=0.02)
    assert calibration.true_accept_rate == pytest.approx(np.mean(is_correct), abs=0.03)
    assert not index.caution
    index.add(sample_descriptors(range(1000, 2000)))
    assert "Calibrate it again" in index.caution


def test_single_sequence_calibrates_on_its_entries(model, tmp_path):
    for frame in range(30):
        save_image(tmp_path / f"sequence/{frame}.png", render_view(frame // 3, frame % 3))
    index = Index.build(model, tmp_path / "sequence", tmp_path / "index")
    assert index.calibrate(false_accept_rate=0.05).true_accept_rate > 0.8
    assert [index.search(render_view(place, 1)).verdict for place in (4, 44)] == ["match", "unknown"]
    with pytest.raises(InputError, match="are in the index"):
        index.calibrate(tmp_path / "sequence")


def observe_route(route, positions, noise=0.3, seed=1):
    """Returns noisy descriptors of the given positions along `route`."""
    return route[positions] + noise * np.random.default_rng(seed).normal(
        size=(len(positions), route.shape[1])
    )


@pytest.fixture
def route():
    """The descriptors of 600 positions, correlated with their neighbors."""
    steps = np.random.default_rng(0).normal(size=(602, 128))
    return (steps[:-2] + steps[1:-1] + steps[2:]) / np.sqrt(3)


def compute_accept_rate(index, queries):
    return np.mean([result.verdict == "match" for result in index.search_all(queries, top=1)])


@pytest.mark.parametrize(
    "revisited", [np.arange(100), np.arange(100)[::-1], np.tile(np.arange(0, 100, 2), 2)]
)
def test_revisits_are_not_impostors(route, revisited):
    index = Index(dim=128)
    index.add(observe_route(route, np.r_[np.arange(200), revisited]))
    index.calibrate(false_accept_rate=0.05)
    assert compute_accept_rate(index, observe_route(route, np.arange(200), noise=1, seed=2)) > 0.95
    assert compute_accept_rate(index, observe_route(route, np.arange(300, 600))) < 0.12


@pytest.mark.parametrize("positions", [np.arange(40, 200), np.arange(0, 200, 2), np.arange(200).repeat(5)])
def test_unaligned_sequences_give_equal_threshold(route, positions, captured_logs):
    index = Index(dim=128)
    index.add(observe_route(route, np.arange(200)))
    aligned = index.calibrate(observe_route(route, np.arange(200), seed=2), false_accept_rate=0.05)
    assert aligned.true_accept_rate > 0.95 and "not aligned" not in captured_logs()
    unaligned = index.calibrate(observe_route(route, positions, seed=2), false_accept_rate=0.05)
    assert (
        unaligned.threshold == pytest.approx(aligned.threshold, abs=0.03) and "not aligned" in captured_logs()
    )


def test_few_subjects_raise_threshold(captured_logs):
    rates = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        places, names = rng.normal(size=(507, 32)), np.arange(7).repeat(20)
        entries = [Item(place=f"room {name}") for name in names]
        index = Index(dim=32)
        index.add(observe_route(places, names, noise=0.1), entries)
        index.calibrate(observe_route(places, names, noise=0.1, seed=2), entries, false_accept_rate=0.05)
        rates.append(compute_accept_rate(index, places[7:]))
    assert np.mean(rates) < 0.1 and "only 7 different places" in captured_logs()


def test_blank_and_duplicate_queries_are_ignored(model):
    index, places = Index(model), [Item(easting=100 * place, northing=0) for place in range(34)]
    black = np.zeros_like(render_view(0))
    index.add([*map(render_view, range(30)), black], places[:31])
    queries = [render_view(place, 2) for place in range(30)]
    clean = index.calibrate(queries, places[:30], false_accept_rate=0.1)
    contaminated = index.calibrate(
        [*queries, black, black, render_view(0), render_view(1)], places, false_accept_rate=0.1
    )
    assert contaminated.threshold == pytest.approx(clean.threshold) and contaminated.true_accept_rate > 0.9
    for verify in (True, False):
        verdicts = [index.search(render_view(place, 1), verify=verify).verdict for place in (3, 77)]
        assert verdicts == ["match", "unknown"]
