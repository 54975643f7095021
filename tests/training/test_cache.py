import shutil

import numpy as np

from keras_vlad.training.cache import FeatureCache


def test_cache_spills_to_disk_and_reserves_free_space(monkeypatch, captured_logs):
    arrays = [np.random.default_rng(i).random((i + 1, 25), np.float32) for i in range(5)]
    cache = FeatureCache(max_bytes=350)
    for key, item in enumerate(arrays):
        cache.add(key, item)
    assert list(cache.in_memory) == [0, 1]
    assert all(np.array_equal(cache[key], arrays[key]) for key in (4, 0, 2, 3, 1))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    cache.add("more", arrays[4])
    assert "more" not in cache
    assert "nearly full" in captured_logs()
