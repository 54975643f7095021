import itertools
import os
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vlad.core.errors import InputError
from keras_vlad.index.search.compression import compress_store
from keras_vlad.index.search.knn import search_knn
from keras_vlad.index.storage.manifest import acquire_write_lock
from keras_vlad.index.storage.store import Store
from tests.references import l2_normalize


def make_random_vectors(count, dim=8, seed=0):
    return l2_normalize(np.random.default_rng(seed).normal(size=(count, dim))).astype(np.float32)


def create_store(vectors, dtype="float32"):
    store = Store(vectors.shape[1], dtype)
    store.add(vectors, [{"number": entry_id} for entry_id in range(len(vectors))])
    return store


def get_record_numbers(store, entry_ids):
    return [
        [record["number"] for record in store.iter_records(result_ids[result_ids >= 0])]
        for result_ids in entry_ids
    ]


@given(
    st.lists(st.sampled_from(["add", "drop", "save", "reopen", "compact"]), max_size=12), st.integers(0, 99)
)
def test_search_matches_brute_force_after_any_history(steps, seed):
    rng, vectors, queries = (
        np.random.default_rng(seed),
        make_random_vectors(600),
        make_random_vectors(4, seed=1),
    )
    vectors[::7] = 0
    store, live_numbers, added_count = Store(8), set(), 0
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_vlad.index.storage.columns._BLOCK_BYTES", 1000)
        for step in steps:
            if step == "add":
                new_numbers = range(added_count, added_count := added_count + int(rng.integers(50)))
                store.add(vectors[new_numbers], [{"number": number, "text": "ü\n"} for number in new_numbers])
                live_numbers |= set(new_numbers)
            elif step == "drop":
                entry_ids = rng.permutation(store.get_entry_ids())[: rng.integers(60)]
                live_numbers -= set(*get_record_numbers(store, [entry_ids]))
                store.drop(entry_ids)
            else:
                (store.save if step == "compact" else store.commit)(Path(scratch))
                store = Store.open(Path(scratch)) if step == "reopen" else store
        visible = np.array([number for number in sorted(live_numbers) if number % 7], int)
        expected = visible[np.argsort(-queries @ vectors[visible].T, axis=1)[:, :5]]
        assert get_record_numbers(store, search_knn(store, queries, 5)[1]) == expected.tolist()
        assert len(store) == len(live_numbers)


def test_candidate_filter_increases_search_depth():
    vectors = make_random_vectors(2000)
    _, entry_ids = search_knn(
        create_store(vectors),
        vectors[:9],
        2,
        candidate_filter=lambda query, entry_ids: entry_ids % 500 == query,
    )
    for query, result_ids in enumerate(entry_ids):
        assert (
            result_ids.tolist()
            == sorted(range(query, 2000, 500), key=lambda entry_id: -vectors[entry_id] @ vectors[query])[:2]
        )


def test_zero_query_matches_nothing():
    assert (search_knn(create_store(make_random_vectors(9)), np.zeros((1, 8), np.float32), 3)[1] == -1).all()


def test_search_of_saved_store_has_bounded_memory(tmp_path):
    vectors = make_random_vectors(60_000, 256)
    create_store(vectors, "float16").save(tmp_path)
    tracemalloc.start()
    scores, entry_ids = search_knn(Store.open(tmp_path), vectors[:200], 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert entry_ids[:, 0].tolist() == list(range(200)) and scores.min() > 0.999
    assert peak < 4 * 200 * 60_000


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_save_is_atomic_under_write_failures(tmp_path, monkeypatch, function_name):
    vectors, original_function = make_random_vectors(30), getattr(os, function_name)
    for limit in itertools.count():
        directory, calls = tmp_path / str(limit), itertools.count()
        store = create_store(vectors[:20])
        store.save(directory)
        store.drop(range(5))
        store.add(vectors[20:], [{"number": number} for number in range(20, 30)])

        def fail_after_limit(*arguments, limit=limit, calls=calls):
            if next(calls) >= limit:
                raise OSError(28, "No space left on device")
            return original_function(*arguments)

        try:
            with monkeypatch.context() as patch, acquire_write_lock(directory):
                patch.setattr(os, function_name, fail_after_limit)
                store.save(directory)
            break
        except InputError as error:
            assert "No space left" in str(error)
        opened = Store.open(directory)
        stored_numbers = [record["number"] for record in opened.iter_records()]
        assert stored_numbers in (list(range(20)), list(range(5, 30)))
        np.testing.assert_array_equal(
            opened.descriptors.take(opened.get_entry_ids()), vectors[stored_numbers]
        )
    assert limit >= 1


def test_stale_snapshot_cannot_overwrite_newer_commit(tmp_path):
    vectors = make_random_vectors(20)
    writer = create_store(vectors)
    writer.save(tmp_path)
    reader = Store.open(tmp_path)
    writer.drop(range(10))
    writer.save(tmp_path)
    assert get_record_numbers(reader, search_knn(reader, vectors[[15]], 1)[1]) == [[15]]
    assert sum(path.stat().st_size for path in tmp_path.glob("vectors-*")) == vectors[10:].nbytes
    with pytest.raises(InputError, match="has changed"):
        reader.save(tmp_path)


@pytest.mark.parametrize("pattern", ["index.json", "vectors-*", "records-*", "ends-*", "compressed-*"])
def test_truncated_file_error_names_the_file(tmp_path, pattern):
    store = create_store(make_random_vectors(300))
    compress_store(store)
    store.save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=path.name):
        Store.open(tmp_path)


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "index.json").write_text('{"format": 4}')
    with pytest.raises(InputError, match="Upgrade"):
        Store.open(tmp_path)


@pytest.mark.parametrize("dim", [33, 400])
def test_compressed_search_returns_exact_top_hit_and_score(tmp_path, dim):
    vectors = l2_normalize(
        make_random_vectors(100, dim).repeat(20, axis=0) + make_random_vectors(2000, dim, seed=1)
    )
    queries = l2_normalize(vectors[::10] + make_random_vectors(200, dim, seed=2))
    store = create_store(vectors[:1900])
    assert compress_store(store) > 0.95
    store.add(vectors[1900:], [{"number": number} for number in range(1900, 2000)])  # Not yet encoded.
    store.drop(range(300))
    for change in (store.commit, store.save):
        change(tmp_path)
        opened = Store.open(tmp_path)
        scores, entry_ids = search_knn(opened, queries[30:], 10)
        result_ids, exact_scores = np.array(get_record_numbers(opened, entry_ids)), queries[30:] @ vectors.T
        assert opened.compressed and result_ids.min() >= 300
        assert np.mean(result_ids[:, 0] == exact_scores.argmax(axis=1)) > 0.95
        np.testing.assert_allclose(scores, np.take_along_axis(exact_scores, result_ids, axis=1), atol=1e-5)
