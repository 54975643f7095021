"""Concurrent readers and writers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_vlad import Index, Item, KerasVladError
from keras_vlad.index.extraction.extractor import EntryFeatures
from tests.references import l2_normalize
from tests.runtime.stored import PLACE_MODEL

VECTORS = l2_normalize(np.random.default_rng(0).normal(size=(400, 32))).astype(np.float32)


def create_gallery(count):
    index = Index(dim=32)
    for entry_id in range(count):
        item = Item(f"/images/image-{entry_id}.jpg", 51 + entry_id / 977, 0.0, person=f"person-{entry_id}-")
        index.add(EntryFeatures(VECTORS[entry_id], b"local-%d-" % entry_id), item)
    return index


def test_concurrent_add_search_and_save(tmp_path):
    index = Index(dim=32)

    def add_and_search(entry_id):
        index.add(VECTORS[entry_id], str(entry_id))
        if entry_id % 50 == 0:
            index.save(tmp_path)
        return index.search(VECTORS[entry_id], top=1).matches[0].path

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(add_and_search, range(400))) == [*map(str, range(400))]
    finally:
        sys.setswitchinterval(interval)
    assert len(index) == 400


def test_readers_see_only_complete_commits(tmp_path):
    writer = Index(dim=32)
    writer.add(VECTORS[:8], [*map(str, range(8))])
    writer.save(tmp_path)

    def write_updates():
        for iteration in range(40):
            writer.remove(str(iteration % 8))
            writer.add(VECTORS[iteration % 8], str(iteration % 8))
            writer.save(tmp_path)

    with ThreadPoolExecutor(1) as thread:
        reader, write_future = Index.open(tmp_path), thread.submit(write_updates)
        while not write_future.done():
            for index in (reader, Index.open(tmp_path)):
                assert [result.matches[0].path for result in index.search_all(VECTORS[:8])] == [*"01234567"]
        write_future.result()
    writer.remove("3")
    writer.save(tmp_path)
    assert len(reader) == 7


def test_conflicting_save_is_rejected_without_data_loss(tmp_path):
    create_gallery(3).save(tmp_path)
    first, second = Index.open(tmp_path), Index.open(tmp_path)
    first.add(VECTORS[10], "first")
    second.add(VECTORS[11], "second")
    first.save(tmp_path)
    with pytest.raises(KerasVladError, match="has changed"):
        second.save(tmp_path)
    assert Index.open(tmp_path).search(VECTORS[10]).matches[0].path == "first"
    assert second.search(VECTORS[11]).matches[0].path == "second"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_searches_and_exits():
    script = f"""
import os, sys, numpy, keras_vlad
index = keras_vlad.Index(keras_vlad.Encoder({str(PLACE_MODEL)!r}, threads=2))
frame = numpy.random.default_rng(0).integers(255, size=(48, 64, 3), dtype="uint8")
index.add(frame, "frame")
if not os.fork():
    path = index.search(frame).matches[0].path
    del index
    sys.exit(path != "frame")
sys.exit(os.wait()[1])
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
